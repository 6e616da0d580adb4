"""The per-slide results in one recipe's folder: which are fresh, which failed, and why."""

import os
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from msgspec.structs import replace

from wsipipe.errors import ReadError, SlideError
from wsipipe.names import file_name
from wsipipe.slides.fingerprint import unguarded_stamp, whole_hash
from wsipipe.workspace.arrays import INTACT_NOTES, H, intact_note, read_arrays, read_header, write_arrays
from wsipipe.workspace.batch import failure_reason
from wsipipe.workspace.files import Stored, read_json, remove, stems, write_json
from wsipipe.workspace.headers import GridHeader
from wsipipe.workspace.records import SlideRecord

if TYPE_CHECKING:
    import numpy as np

T = TypeVar("T")


class Failure(Stored, frozen=True):
    """Why a slide has no result for the input with this `key`."""

    key: str
    reason: str
    # True when the cause lay in the disk or the machine, and not in the slide
    may_pass: bool = False


class ResultFolder(Generic[H]):
    """A result is an HDF5 file, which vouches for its `companions`: the slide's files with these suffixes."""

    def __init__(self, folder: Path, header_type: type[H], companions: tuple[str, ...] = ()) -> None:
        self.folder, self._header_type, self._companions = folder, header_type, companions
        self._folder_name = os.fspath(folder)

    def path(self, slide_id: str, suffix: str = ".h5") -> Path:
        """The slide's arrays, or its file with another suffix."""
        return self.folder / file_name(slide_id, suffix)

    def header(self, slide_id: str, key: str | None = None) -> H | None:
        """None unless there is a result and, where `key` is given, it was made from that input."""
        return read_header(self.path(slide_id), self._header_type, key)

    def current(self, record: SlideRecord) -> H | None:
        """The header of a result that was made from the slide as it is recorded now."""
        return self.header(record.slide_id, record.key(self.folder))

    def fresh(self, record: SlideRecord) -> H | None:
        """The header of a result that is both current and undamaged."""
        header = self.current(record)
        return header if header and self.is_intact(record.slide_id, header) else None

    def is_intact(self, slide_id: str, header: H) -> bool:
        """Reads the files only if their sizes or dates have changed since they were last found whole."""
        try:
            stamps = self._stamps(slide_id)
            if not header.checksums or self._noted_stamps(slide_id) == stamps:
                return True
            array_names = [name for name in header.checksums if name not in self._companions]
            read_arrays(self.path(slide_id), *array_names, header=header)
            if not self._hash_companions(slide_id).items() <= header.checksums.items():
                return False
        except (FileNotFoundError, SlideError):
            return False
        _write_note(self.path(slide_id), stamps)
        return True

    def _stamps(self, slide_id: str) -> bytes:
        """Plain strings and calls, since an idle rerun comes here for every slide and Path objects take longer."""
        stamps = []
        for suffix in (".h5", *self._companions):
            status = os.stat(name := f"{self._folder_name}/{file_name(slide_id, suffix)}")  # noqa: PTH116
            is_folder = stat.S_ISDIR(status.st_mode)
            stamps.append(unguarded_stamp(Path(name))[:2] if is_folder else (status.st_size, status.st_mtime_ns))
        return repr(stamps).encode()

    def _noted_stamps(self, slide_id: str) -> bytes:
        try:
            with open(f"{self._folder_name}/{INTACT_NOTES}/{file_name(slide_id, '.h5')}", "rb", 0) as note:  # noqa: PTH123
                return note.read()
        except OSError:
            return b""

    def _hash_companions(self, slide_id: str) -> dict[str, str]:
        return {suffix: whole_hash(self.path(slide_id, suffix)) for suffix in self._companions}

    def write(self, slide_id: str, header: H, arrays: Mapping[str, "np.ndarray"]) -> None:
        """Write the companions first."""
        write_arrays(self.path(slide_id), replace(header, checksums=self._hash_companions(slide_id)), arrays)
        _write_note(self.path(slide_id), self._stamps(slide_id))
        remove(self.path(slide_id, ".failed"))

    def failure(self, record: SlideRecord) -> Failure | None:
        """The stored failure, unless the slide has changed since."""
        failure = read_json(self.path(record.slide_id, ".failed"), Failure)
        return failure if failure and failure.key == record.key(self.folder) else None

    def failures(self) -> dict[str, Failure]:
        """Every stored failure, whatever its input was."""
        found = {name: read_json(self.path(name, ".failed"), Failure) for name in stems(self.folder, ".failed")}
        return {slide_id: failure for slide_id, failure in found.items() if failure}

    def write_failure(self, slide: SlideRecord | str, error: Exception) -> str:
        """Store why a slide failed, and return the reason. An imported slide has only an id."""
        slide_id, key = (slide, "") if isinstance(slide, str) else (slide.slide_id, slide.key(self.folder))
        failure = Failure(key, failure_reason(slide_id, error), isinstance(error, ReadError | OSError | MemoryError))
        write_json(self.path(slide_id, ".failed"), failure)
        return failure.reason


def _write_note(path: Path, stamps: bytes) -> None:
    with suppress(OSError):  # in a read-only workspace the files are merely checked again
        intact_note(path).parent.mkdir(exist_ok=True)
        intact_note(path).write_bytes(stamps)


def grid_results(folder: Path) -> ResultFolder[GridHeader]:
    """Each grid of patches has a preview and an outline of the tissue beside its coordinates."""
    return ResultFolder(folder, GridHeader, companions=(".jpg", ".geojson"))


def rebuild(sources: Path, write: Callable[[], T]) -> T:
    """Write what is made from all the files in `sources`, again if another shard changed some meanwhile."""

    def snapshot() -> set[tuple[str, int]]:
        entries = os.scandir(sources) if sources.is_dir() else ()
        return {(entry.name, entry.inode()) for entry in entries if entry.name.endswith((".h5", ".json", ".failed"))}

    for _ in range(3):  # a shard that is still at work will rebuild it when it ends
        before = snapshot()
        written = write()
        if snapshot() == before:
            break
    return written
