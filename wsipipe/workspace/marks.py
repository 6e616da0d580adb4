"""What people have said of slides' predictions.

A mark is a file that never changes. An edit is a new mark, which deletes only those that its author saw. So two tabs,
or two viewers, need no lock: if both mark one slide, both marks stay.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from wsipipe.workspace.files import Stored, read_json, stems, write_json
from wsipipe.workspace.layout import Workspace

LONGEST_NOTE = 10_000

MarkId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
Opinion = Literal["agreed", "disagreed", "unsure", ""]


class Mark(Stored, frozen=True):
    """With what the model had said, in words, since a later model of its name may say otherwise."""

    id: MarkId
    slide_id: str
    opinion: Opinion
    note: str
    time: str  # ISO 8601, in UTC
    model: str
    model_key: str
    prediction: str
    label: str


class Marks:
    """A workspace's marks. Each file is read once."""

    def __init__(self, workspace: Workspace) -> None:
        self._folder = workspace.marks_folder
        self._known: dict[str, Mark | None] = {}

    def path(self, mark: Mark) -> Path:
        """Where it is kept."""
        return self._folder / f"{mark.id}.json"

    def read(self) -> list[Mark]:
        """All that there are now, the oldest first."""
        known = self._known
        self._known = now = {
            name: known.get(name) or read_json(self._folder / f"{name}.json", Mark)
            for name in stems(self._folder, ".json")
        }
        return sorted(filter(None, now.values()), key=lambda mark: mark.time)

    def save(self, mark: Mark, replaces: Iterable[str]) -> None:
        """Store it, unless it is empty, and then delete the marks of its slide that it replaces."""
        if (mark.opinion or mark.note) and not self.path(mark).exists():
            write_json(self.path(mark), mark)
        replaced = set(replaces) - {mark.id}
        for earlier in self.read():
            if earlier.id in replaced and earlier.slide_id == mark.slide_id:
                self.path(earlier).unlink(missing_ok=True)
