"""Start the writer process, and pass options and requests to recorded processes. Standard library only."""
