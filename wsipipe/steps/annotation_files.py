"""Pairs slides with the files in a folder of regions or annotations."""

from collections import defaultdict
from pathlib import Path

from wsipipe.errors import SlideError
from wsipipe.names import slide_id_of
from wsipipe.settings import PathLike
from wsipipe.steps.context import existing

_ANNOTATION_SUFFIXES = (".geojson", ".json", ".xml")


class AnnotationFolder:
    """Files named after their slides, with or without the slide's extension."""

    def __init__(self, folder: PathLike, flag: str) -> None:
        self.path = existing(folder, flag, folder=True)
        self.by_slide: dict[str, list[Path]] = defaultdict(list)
        for path in sorted(self.path.rglob("*")):
            if path.suffix.lower() in _ANNOTATION_SUFFIXES and not path.name.startswith("."):
                self.by_slide[slide_id_of(path.stem)].append(path)

    def file_of(self, slide_id: str) -> Path | None:
        """None if the slide has no file. Two files are a SlideError."""
        paths = self.by_slide.get(slide_id, [])
        if len(paths) > 1:
            raise SlideError(f"{slide_id} has two annotation files, {paths[0]} and {paths[1]}. Keep one.")
        return paths[0] if paths else None
