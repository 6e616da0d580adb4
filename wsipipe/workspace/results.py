"""The per-slide results in one recipe's folder: which are fresh, which failed, and why."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Generic

from wsipipe.workspace.arrays import H, read_header, write_arrays
from wsipipe.workspace.files import Stored, read_json, remove, write_bytes, write_json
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

    def write_failure(self, record: SlideRecord, reason: str) -> None:
        write_json(self.path(record.slide_id, ".failed"), _Failure(record.key(self.folder), reason))


def rebuild(path: Path, sources: Path, render: Callable[[], str]) -> None:
    """Write a table or page made from the files in `sources`, again if another shard added some meanwhile."""

    def snapshot() -> set[str]:
        return {entry.name for entry in sources.iterdir() if entry.suffix in (".h5", ".json", ".failed")}

    for _ in range(3):  # a shard that is still at work will rebuild it when it ends
        before = snapshot()
        write_bytes(path, render().encode())
        if snapshot() == before:
            return
