"""Finds the patches of other slides whose features are most like a given patch's."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from wsipipe.errors import SlideError, WsipipeError
from wsipipe.results import counted
from wsipipe.viewer.slides import Slides
from wsipipe.viewer.tissue_patterns import TissuePatterns
from wsipipe.workspace.bag_files import BagFiles
from wsipipe.workspace.features import FeatureFile

# So that a click is answered in about a second, however large the cohort
_MOST_VALUES, _MOST_SLIDES = 2**26, 300
_MATCHES = 8


class Candidate(NamedTuple):
    """The ascending rows of a slide's features that are worth comparing."""

    slide_id: str
    file: FeatureFile
    rows: np.ndarray


class Match(NamedTuple):
    """`likeness` is the cosine between the features."""

    slide_id: str
    row: int
    likeness: float


class AlikePatches:
    """Compares with every patch of a small cohort. Of a large one it takes the same pattern, or an even sample."""

    def __init__(self, slides: Slides, patterns: TissuePatterns | None) -> None:
        self._slides, self._patterns = slides, patterns

    def at(self, slide_id: str, point: tuple[float, float]) -> dict[str, Any] | None:
        """The patch at a point of the page, and the best match of each of a few other slides. None off the tissue."""
        grid, patterns = self._slides.grid(slide_id), self._patterns
        on_canvas = np.add(point, self._slides.open(slide_id).bounds_px[:2])
        distances = np.abs(on_canvas - (grid.coords + grid.patch_px / 2)).max(1)
        if distances[row := int(distances.argmin())] > grid.patch_px / 2:
            return None
        shuffled = np.random.default_rng(0).permutation(list(self._slides.records)).tolist()
        candidates, scope, title = self._whole_slides(shuffled, slide_id), "", ""
        if patterns:
            pattern = int(patterns.of(slide_id, grid.file)[row])
            title = f"Pattern {pattern}: {patterns.titles[pattern]}"
            values = sum(len(candidate.rows) for candidate in candidates) * grid.file.header.width
            is_large = len(candidates) == _MOST_SLIDES or values > _MOST_VALUES
            if is_large and (of_pattern := self._of_pattern(patterns, pattern, slide_id)):
                candidates, scope = of_pattern, " of its pattern"
        matches, compared = most_alike(BagFiles([[grid.file]]).read(0, np.array([row]))[0], candidates)
        shown = []
        for match in matches:
            with suppress(WsipipeError):  # a slide that does not open has nothing to show
                shown.append(self._describe(match.slide_id, match.row) | {"likeness": match.likeness})
        among = f"{compared:,} patches{scope} in {counted(len(candidates), 'other slide')}"
        return {"patch": self._describe(slide_id, row), "pattern": title, "among": among, "matches": shown}

    def _describe(self, slide_id: str, row: int) -> dict[str, Any]:
        grid = self._slides.grid(slide_id)
        return {"slide": slide_id, "row": row, "box": self._slides.box(slide_id, grid.coords[row], grid.patch_px)}

    def _whole_slides(self, slide_ids: Iterable[str], own_id: str) -> list[Candidate]:
        """The first that are another scan, and have features to compare."""
        records = self._slides.records
        others = (
            one for one in slide_ids if one in records and records[one].fingerprint != records[own_id].fingerprint
        )
        files = ((one, self._slides.file(one, like=own_id)) for one in others)
        found = (Candidate(one, file, np.arange(file.header.patch_count)) for one, file in files if file)
        return list(islice(found, _MOST_SLIDES))

    def _of_pattern(self, patterns: TissuePatterns, pattern: int, own_id: str) -> list[Candidate]:
        return [
            candidate._replace(rows=np.flatnonzero(stored == pattern))
            for candidate in self._whole_slides(patterns.slides_with(pattern), own_id)
            if (stored := patterns.stored(candidate.slide_id, candidate.file)) is not None
        ]


def most_alike(patch: np.ndarray, candidates: Iterable[Candidate]) -> tuple[list[Match], int]:
    """The best patch of each of the best slides, and how many patches were compared with `patch` [D]."""
    listed, matches, compared = list(candidates), [], 0
    most_rows = _rows_for_each([len(candidate.rows) for candidate in listed], _MOST_VALUES // len(patch))
    for slide_id, file, all_rows in listed:
        rows = all_rows[np.linspace(0, len(all_rows) - 1, min(most_rows, len(all_rows))).astype(int)]
        with suppress(SlideError, OSError):  # it says what is wrong with it when it is opened
            features = BagFiles([[file]]).read(0, None if len(rows) == file.header.patch_count else rows)
            cosines = _cosines(features.astype(np.float32), patch.astype(np.float32))
            matches.append(Match(slide_id, int(rows[cosines.argmax()]), float(cosines.max())))
            compared += len(rows)
    return sorted(matches, key=lambda match: -match.likeness)[:_MATCHES], compared


def _cosines(features: np.ndarray, patch: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("nd,nd->n", features, features)) * np.linalg.norm(patch)
    return np.einsum("nd,d->n", features, patch) / lengths.clip(1e-12)


def _rows_for_each(sizes: list[int], total: int) -> int:
    """The cap on a slide's rows at which all together have `total`. What small slides leave goes to the large."""
    for done, size in enumerate(sorted(sizes)):
        if size > (even_share := total // (len(sizes) - done)):
            return max(1, even_share)
        total -= size
    return max(sizes, default=1)
