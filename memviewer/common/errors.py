"""The one error that the command line turns into a message."""


class MemviewerError(Exception):
    """Bad input or usage. The message is one line that names the cause."""
