"""`Run`, and the tables behind it."""
