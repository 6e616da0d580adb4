"""Reading users' files, which may stall, vanish or be in any encoding."""

import os
import stat
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from wsipipe.errors import ReadError, SlideError, UsageError

T = TypeVar("T")

TIMEOUT_VARIABLE = "WSIPIPE_READ_TIMEOUT_S"
_DEFAULT_TIMEOUT_S = 120
_WIND_DOWN_S = 1
# What spreadsheets and annotation tools write. A sheet has too few words to choose among all that the library knows.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "mac-roman", "gb18030", "big5", "cp932", "cp949"),
)


class FrameSheet:
    """A pandas DataFrame that was given in place of a sheet's file, for the option `name`."""

    def __init__(self, frame: Any, name: str) -> None:
        self.frame, self._name = frame, name

    def __str__(self) -> str:
        return f"{self._name} DataFrame"


SheetSource = Path | FrameSheet


def is_data_frame(value: object) -> bool:
    """Whoever has a DataFrame has imported pandas, so this need not."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def decode_text(content: bytes) -> tuple[str, str]:
    """The text and its encoding. Raises UnicodeError for what is not text."""
    import chardet

    encoding = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=len(content) + 1)["encoding"]
    return content.decode(encoding or "undefined"), str(encoding)


def unreadable(path: Path, error: OSError) -> ReadError:
    """The error for a file that the system would not read."""
    return ReadError(f"{path} cannot be read ({error.strerror or error}). Check its path and permissions.")


def changed_while_read(path: Path) -> ReadError:
    """The error for a file that was being replaced."""
    return ReadError(f"{path} changed while it was being read. Once it is whole, run the command again.")


def regular_file_status(path: Path) -> os.stat_result:
    """Opening a pipe or a device would wait for ever."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise SlideError(f"{path} is not an ordinary file, but a pipe, a device or a folder. Put the file there.")
    return status


def _timeout_s() -> float:
    given = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT_S)
    if not (given.replace(".", "", 1).isdecimal() and 0 < float(given) < threading.TIMEOUT_MAX):
        raise UsageError(f"{TIMEOUT_VARIABLE} is {given!r}. Give a number of seconds, such as 600.")
    return float(given)


class _Reader:
    """A thread that Python does not wait for at its exit. They are reused, as starting one takes 0.1 ms."""

    def __init__(self) -> None:
        self.jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.results: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while True:
            try:
                self.results.put((self.jobs.get()(), None))
            except BaseException as error:
                self.results.put((None, error))


_idle_readers: list[_Reader] = []
os.register_at_fork(after_in_child=_idle_readers.clear)


class Watchdog:
    """Runs one file's reads in threads that can be given up on. After one stalls, the rest fail at once."""

    def __init__(self, path: Path) -> None:
        self._path, self._timeout_s, self._has_stalled = path, _timeout_s(), False

    def read(self, work: Callable[[], T]) -> T:
        """The result of `work`. A stall or an OSError becomes a ReadError."""
        if self._has_stalled:
            raise self._stall()
        try:
            reader = _idle_readers.pop()
        except IndexError:
            reader = _Reader()
        reader.jobs.put(work)
        try:
            result, error = reader.results.get(timeout=self._timeout_s)
        except Empty:
            self._has_stalled = True
            raise self._stall() from None
        except KeyboardInterrupt:
            with suppress(Empty):  # a decoder that is still at work when Python exits can crash it
                reader.results.get(timeout=_WIND_DOWN_S)
            raise
        _idle_readers.append(reader)
        if isinstance(error, OSError):
            raise unreadable(self._path, error) from error
        if error:
            raise error
        return result

    def _stall(self) -> ReadError:
        return ReadError(
            f"{self._path} gave no data for {self._timeout_s:g} s. Check its disk or mount; if that is only slow, "
            f"raise {TIMEOUT_VARIABLE}."
        )
