"""Progress as log records. The command line draws them as bars; a program sees plain messages."""

import logging
import time
from datetime import timedelta

log = logging.getLogger("wsipipe.progress")

_REPORT_EVERY_S = 0.2


class Progress:
    """Counts finished work. Each record carries this object as its `progress` attribute."""

    def __init__(self, title: str, total: int, unit: str) -> None:
        self.title, self.total, self.unit = title, total, unit
        self.done = 0
        self._remark = ""
        self._started = self._reported = time.monotonic()
        self._report()

    @property
    def elapsed_s(self) -> float:
        """Since it was made."""
        return time.monotonic() - self._started

    @property
    def finished(self) -> bool:
        """Whether the total has been reached."""
        return self.done >= self.total

    def advance(self, count: int = 1) -> None:
        """Count finished work. It is reported at most a few times a second."""
        self.done += count
        if count and (self.finished or time.monotonic() - self._reported >= _REPORT_EVERY_S):
            self._report()

    def remark(self, text: str) -> None:
        """Say how a long piece of the work is going."""
        self._remark = f" ({text})"
        if time.monotonic() - self._reported >= _REPORT_EVERY_S:
            self._report()

    def describe(self) -> str:
        """The count, the rate and the time left."""
        counts = f"{self.done:,}/{self.total:,} {self.unit}{'' if self.finished else self._remark}"
        if not self.done:
            return counts
        rate = self.done / self.elapsed_s
        seconds, word = (self.elapsed_s, "taken") if self.finished else ((self.total - self.done) / rate, "left")
        return f"{counts}, {rate:,.{1 if rate >= 1 else 3}f}/s, {timedelta(seconds=round(seconds))} {word}"

    def _report(self) -> None:
        self._reported = time.monotonic()
        if self.total:
            log.info("%s: %s", self.title, self.describe(), extra={"progress": self})
