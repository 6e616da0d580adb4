"""The errors that wsipipe raises on purpose. Each message names the file, the cause and the fix."""

from wsipipe.names import as_text


class WsipipeError(Exception):
    """The command cannot run."""

    def __str__(self) -> str:
        return as_text(super().__str__())


class UsageError(WsipipeError):
    """A setting is unknown or out of range."""


class TooFewPatientsError(WsipipeError):
    """One target cannot be learnt from this cohort. Others may be."""


class DamagedModelError(WsipipeError):
    """A file of a model is missing or damaged."""


class SlideError(WsipipeError):
    """One slide cannot be processed. A batch records it and carries on."""


class ReadError(SlideError):
    """A file could not be read just now. That may pass, so its slide stays in the cohort and is tried again."""
