"""What counts as tumour: which outlines in a folder of annotations, and which classes of a model."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from shapely import Geometry

from wsipipe.diagnoses import is_tumour, is_tumour_free, positivity
from wsipipe.errors import SlideError
from wsipipe.results import LabelledBag, Target
from wsipipe.slides.slide import Slide
from wsipipe.slides.tissue.annotations import read_annotations, read_unplaced
from wsipipe.slides.tissue.classes import is_unknown
from wsipipe.slides.tissue.lesions import tumour_area, tumour_outlines
from wsipipe.steps.annotation_files import AnnotationFolder


class Outlines:
    """A folder of annotations, read as outlines of tumour."""

    def __init__(self, files: AnnotationFolder) -> None:
        self.files = files
        self._found: dict[tuple[Path, bool], bool] = {}

    @cached_property
    def names_tumour(self) -> bool:
        """Whether a class in any file does. If none does, areas of any other class or of none stand for tumour."""
        paths = (path for paths in self.files.by_slide.values() for path in paths)
        return any(self._has_tumour(path, with_unnamed=False) for path in paths)

    def ignored_classes(self) -> list[str]:
        """The classes that mean nothing here, and so do not count as tumour beside one that does."""
        labels = set()
        for path in (path for paths in self.files.by_slide.values() for path in paths if self.names_tumour):
            with suppress(SlideError):
                labels |= {area.label or "(no class)" for area in read_unplaced(path) if is_unknown(area.label)}
        return sorted(labels)

    def has_tumour(self, name: str) -> bool:
        """Whether the slide has outlines of tumour, whatever its label."""
        paths = self.files.by_slide.get(name, [])
        return any(self._has_tumour(path, with_unnamed=not self.names_tumour) for path in paths)

    def tumour_of(self, name: str, slide: Slide, *, is_labelled_free: bool) -> Geometry:
        """It may be empty. Only a class that names a tumour overrules a label that denies one."""
        path = self.files.file_of(name)
        areas = read_annotations(path, slide.bounds_px[:2], slide.px_from_nm, may_be_blank=True) if path else []
        return tumour_area(areas, with_unnamed=not (self.names_tumour or is_labelled_free))

    def _has_tumour(self, path: Path, *, with_unnamed: bool) -> bool:
        if (path, with_unnamed) not in self._found:
            areas = []
            with suppress(SlideError):  # it fails by name when its slide is judged
                areas = read_unplaced(path)
            self._found[path, with_unnamed] = bool(tumour_outlines(areas, with_unnamed=with_unnamed))
        return self._found[path, with_unnamed]


class TumourClasses(NamedTuple):
    """A model's classes that mean tumour, and those that mean none. A class may be in neither list."""

    tumour: list[int]
    free: list[int]

    @property
    def columns(self) -> list[int]:
        """Of the evidence for tumour. A model without classes has one column."""
        return self.tumour or [0]

    def is_labelled_free(self, labelled: LabelledBag | None) -> bool:
        """Whether the slide's label says that it has no tumour."""
        return labelled is not None and labelled.value in self.free

    def may_be_free(self, labelled: LabelledBag | None, *, has_file: bool) -> bool:
        """Whether a slide without an outline of tumour counts as having none, as CAMELYON's normal slides do."""
        if labelled and labelled.value in self.tumour:
            return False
        is_unlabelled = bool(self.tumour) and not labelled
        return has_file or is_unlabelled or self.is_labelled_free(labelled)


def tumour_classes(target: Target, outlined_shares: Callable[[], Sequence[float]]) -> TumourClasses:
    """The names decide where they can, and else the share of each class's slides that have outlines of tumour."""
    names, every = target.classes, set(range(len(target.classes)))
    named = {index for index in every if is_tumour(names[index])}
    free = {index for index in every if is_tumour_free(names[index])}
    others = every - free
    if not others:
        return TumourClasses(sorted(every)[-1:], sorted(free))
    if named == others or (free and not named):
        return TumourClasses(sorted(others), sorted(free))

    shares = outlined_shares()
    # A few stray outlines do not make a class one of tumour.
    tumour = named | {index for index in others if shares[index] > max(shares[other] for other in others) / 2}
    lowest = {index for index in others if names[index] == "0" or positivity(names[index])[1] < 0}
    if target.task == "ordinal" and not free:
        lowest = {0}
        tumour |= every - lowest
    if not tumour:
        tumour = others - lowest or others
        tumour = {max(tumour)} if len(names) == 2 else tumour
    free |= {index for index in others - tumour if index in lowest or (len(names) == 2 and not shares[index])}
    return TumourClasses(sorted(tumour), sorted(free))
