"""Errors, units, colours and safe text, for every other folder."""
