"""The error for bad input."""


class Zero3Error(Exception):
    """Misuse, or no verdict. The message is one line that names the cause and the fix."""
