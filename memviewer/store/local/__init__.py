"""Recordings and snapshots in files on this machine."""
