"""The errors that wsipipe raises on purpose. Each message names the file, the cause and the fix."""


class WsipipeError(Exception):
    """The command cannot run."""


class UsageError(WsipipeError):
    """A setting is unknown or out of range."""


class SlideError(WsipipeError):
    """One slide cannot be processed. A batch records it and carries on."""
