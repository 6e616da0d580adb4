"""Pairs slides with the files in a folder of regions or annotations."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from wsipipe.errors import SlideError
from wsipipe.names import ANNOTATION_FORMATS, as_text, slide_id_of, without_archive_suffixes
from wsipipe.settings import PathLike
from wsipipe.steps.context import existing
from wsipipe.workspace.outcome import Outcome

_SUFFIXES = (".geojson", ".json", ".xml", ".ndpa")
# Of QuPath's projects, HALO, ImageJ, Visiopharm and ZEN
_OTHER_TOOLS_SUFFIXES = (".qpdata", ".annotations", ".roi", ".mld", ".cz")


class AnnotationFolder:
    """Files named after their slides, with or without the slide's extension."""

    def __init__(self, folder: PathLike, flag: str) -> None:
        self.path, self._flag = existing(folder, flag, folder=True), flag
        self.by_slide: dict[str, list[Path]] = defaultdict(list)
        # Annotations in a form that cannot be read, by slide, and then files that may be anything
        self.unreadable: dict[str, Path] = {}
        self._others: list[Path] = []
        for path in sorted(self.path.rglob("*")):
            if any(part.startswith(".") for part in path.relative_to(self.path).parts):
                continue
            unpacked = Path(without_archive_suffixes(path.name))
            if path.suffix.lower() in _SUFFIXES:
                self.by_slide[slide_id_of(path.stem)].append(path)
            elif unpacked.suffix.lower() in (*_SUFFIXES, *_OTHER_TOOLS_SUFFIXES):
                self.unreadable[slide_id_of(unpacked.stem)] = path
            else:
                self._others.append(path)

    def file_of(self, slide_id: str) -> Path | None:
        """None if the slide has no file. Two files are a SlideError, and so is one that cannot be read."""
        paths = self.by_slide.get(slide_id, [])
        if len(paths) > 1:
            raise SlideError(f"{slide_id} has two annotation files, {paths[0]} and {paths[1]}. Keep one.")
        if not paths and slide_id in self.unreadable:
            raise SlideError(
                f"{self.unreadable[slide_id]} holds annotations in a form that cannot be read. "
                f"Export them, uncompressed, as {ANNOTATION_FORMATS}, or move the file out of {self._flag}."
            )
        return paths[0] if paths else None

    def name_unread(self, slide_paths: Iterable[Path], outcome: Outcome) -> None:
        """Name the files that are of no use. In a folder that also holds the slides, most files are not meant to be."""
        folder = self.path.resolve()
        holds_slides = any(parent.resolve().is_relative_to(folder) for parent in {path.parent for path in slide_paths})
        unread = [*self.unreadable.values(), *(path for path in self._others if not holds_slides and path.is_file())]
        outcome.name_all(
            f"Files in {self._flag} that were not read, as they are not {ANNOTATION_FORMATS}",
            (as_text(path.relative_to(self.path)) for path in sorted(unread)),
        )
