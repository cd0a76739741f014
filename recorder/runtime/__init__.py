"""The means to run inside another program without disturbing it."""
