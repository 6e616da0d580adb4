"""Shows log records: progress as bars on a terminal, and as plain lines elsewhere."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from wsipipe.progress import Progress

_PLAIN_LINE_EVERY_S = 10
_BAR_AFTER_S = 0.3


class _Display(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._on_terminal = sys.stderr.isatty()
        self._bars: Any = None
        self._current: Progress | None = None
        self._last_line_s = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        progress = getattr(record, "progress", None)
        if not isinstance(progress, Progress):
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            click.echo(prefix + self.format(record), file=sys.stderr)
            return
        if self._current is not progress:
            self.clear()
            self._current, self._last_line_s = progress, time.monotonic() - _PLAIN_LINE_EVERY_S
        if progress.elapsed_s < _BAR_AFTER_S:
            return
        if self._on_terminal and not progress.finished:
            self._draw(progress)
        elif progress.finished or time.monotonic() - self._last_line_s >= _PLAIN_LINE_EVERY_S:
            self.clear()
            self._last_line_s = time.monotonic()
            click.echo(record.getMessage(), file=sys.stderr)

    def _draw(self, progress: Progress) -> None:
        if self._bars is None:
            from rich import console
            from rich import progress as bars

            columns = ("{task.description}", bars.BarColumn(30), "{task.fields[figures]}")
            self._bars = bars.Progress(*columns, console=console.Console(stderr=True), transient=True)
            self._bars.add_task(progress.title, total=progress.total, figures="")
            self._bars.start()
        self._bars.update(self._bars.task_ids[0], completed=progress.done, figures=progress.describe())

    def clear(self) -> None:
        if self._bars:
            self._bars.stop()
            self._bars = None


@contextmanager
def showing_logs(verbose: bool) -> Iterator[None]:
    """Show wsipipe's log on standard error for the length of the block."""
    logger, display = logging.getLogger("wsipipe"), _Display()
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    logger.addHandler(display)
    try:
        yield
    finally:
        display.clear()
        logger.removeHandler(display)
