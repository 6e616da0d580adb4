"""The ids that manifests gave to files, so that a file which is named later is still that slide."""

from functools import cached_property
from pathlib import Path

from wsipipe.recipes import digest
from wsipipe.workspace.files import Stored, read_json, write_json
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.records import path_hints

# In place of an id, for a file that a manifest lists several times, as it does a tissue microarray
SEVERAL_SLIDES = ""


class _GivenId(Stored, frozen=True):
    slide_id: str


class GivenIds:
    """A note for each path, so that one slide's id is found without reading every record."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._folder = workspace, workspace.root / "ids"

    @cached_property
    def _has_any(self) -> bool:
        return self._folder.is_dir()

    def _notes_of(self, hints: tuple[str, str]) -> list[Path]:
        """By the absolute path and the relative one, since either the workspace or both may be moved."""
        return [self._folder / f"{digest(hint)}.json" for hint in hints]

    def notes_that_give(self, hints: tuple[str, str], slide_id: str) -> list[Path]:
        """The notes that give this id to the file at these paths."""
        return [note for note in self._notes_of(hints) if read_json(note, _GivenId) == _GivenId(slide_id)]

    def of(self, path: Path) -> str | None:
        """None unless a manifest has listed this file."""
        notes = self._notes_of(path_hints(self._workspace, path)) if self._has_any else []
        return next((found.slide_id for note in notes if (found := read_json(note, _GivenId))), None)

    def remember(self, path: Path, slide_id: str) -> None:
        """Note that the file has this id. A file of several slides stays so, if a later manifest lists only one."""
        if self.of(path) == SEVERAL_SLIDES:
            return
        for note in self._notes_of(path_hints(self._workspace, path)):
            if read_json(note, _GivenId) != _GivenId(slide_id):
                write_json(note, _GivenId(slide_id))
