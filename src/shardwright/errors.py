"""The errors that a user can cause."""


class Error(Exception):
    """Base of every error that a user can cause. The message names the cause and the way out."""


class GraphBreak(Error):
    """A call cannot be captured, though plain Python may run it. Nothing has been changed, so it can run that way."""
