class CannotRunError(Exception):
    """Bad input, or something missing. The command prints the message and exits with 2."""
