"""One module for each source of facts inside the training process."""
