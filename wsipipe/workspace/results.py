"""The per-slide results in one recipe's folder: which are fresh, which failed, and why."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Generic

from wsipipe.workspace.arrays import H, read_header, write_arrays
from wsipipe.workspace.files import Stored, read_json, remove, stems, write_json
from wsipipe.workspace.records import SlideRecord

if TYPE_CHECKING:
    import numpy as np


class _Failure(Stored, frozen=True):
    key: str
    reason: str


class ResultFolder(Generic[H]):
    def __init__(self, folder: Path, header_type: type[H]) -> None:
        self.folder, self._header_type = folder, header_type

    def path(self, slide_id: str, suffix: str = ".h5") -> Path:
        return self.folder / f"{slide_id}{suffix}"

    def fresh(self, record: SlideRecord) -> H | None:
        return read_header(self.path(record.slide_id), self._header_type, record.key(self.folder))

    def write(self, slide_id: str, header: H, arrays: Mapping[str, "np.ndarray"]) -> None:
        write_arrays(self.path(slide_id), header, arrays)
        remove(self.path(slide_id, ".failed"))

    def failure(self, record: SlideRecord) -> str | None:
        failure = read_json(self.path(record.slide_id, ".failed"), _Failure)
        return failure.reason if failure and failure.key == record.key(self.folder) else None

    def failures(self) -> dict[str, str]:
        """Every stored failure, whatever its input was."""
        found = {
            slide_id: read_json(self.path(slide_id, ".failed"), _Failure) for slide_id in stems(self.folder, ".failed")
        }
        return {slide_id: failure.reason for slide_id, failure in found.items() if failure}

    def write_failure(self, slide: SlideRecord | str, reason: str) -> None:
        """An imported slide has only an id."""
        slide_id, key = (slide, "") if isinstance(slide, str) else (slide.slide_id, slide.key(self.folder))
        write_json(self.path(slide_id, ".failed"), _Failure(key, reason))


def rebuild(sources: Path, write: Callable[[], None]) -> None:
    """Write what is made from all the files in `sources`, again if another shard changed some meanwhile."""

    def snapshot() -> set[tuple[str, int]]:
        entries = os.scandir(sources) if sources.is_dir() else ()
        return {(entry.name, entry.inode()) for entry in entries if entry.name.endswith((".h5", ".json", ".failed"))}

    for _ in range(3):  # a shard that is still at work will rebuild it when it ends
        before = snapshot()
        write()
        if snapshot() == before:
            return
