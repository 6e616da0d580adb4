"""Makes sure that SIGTERM and Ctrl+C end a run: cleanly if they can, and after a few seconds in any case."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

MESSAGE = "Stopped. Finished work is kept: run the same command to resume."
_GRACE_S = 5


class Terminated(KeyboardInterrupt):
    """SIGTERM, which a scheduler sends at a job's time limit."""


def _raise_terminated(*_: object) -> NoReturn:
    raise Terminated


def _exit_after_signal(signals: int) -> None:
    """A thread can be stuck in a read or in a library. Files are written whole or not at all, so none is spoilt."""
    while received := os.read(signals, 1):
        if received[0] in (signal.SIGTERM, signal.SIGINT):
            time.sleep(_GRACE_S)
            os.write(2, f"{MESSAGE}\n".encode())
            os._exit(128 + received[0])
    os.close(signals)


@contextmanager
def stoppable() -> Iterator[None]:
    """Within the block, SIGTERM raises Terminated, and either signal ends the process even if it is stuck."""
    # Python writes each signal's number to this pipe at once, even while the main thread cannot run its handler.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    threading.Thread(target=_exit_after_signal, args=(reader,), daemon=True).start()
    earlier_writer, earlier_handler = signal.set_wakeup_fd(writer), signal.signal(signal.SIGTERM, _raise_terminated)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
        signal.set_wakeup_fd(earlier_writer)
        os.close(writer)
