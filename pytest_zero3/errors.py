"""The error for bad input, and the errors that are no verdict on ZeRO."""

#: The names of the exceptions which mean that code could not be loaded at all.
IMPORT_ERRORS = frozenset({"ImportError", "ModuleNotFoundError", "SyntaxError", "IndentationError"})


class Zero3Error(Exception):
    """Misuse, or no verdict. The message is one line that names the cause and the fix."""
