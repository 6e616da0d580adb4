"""Chooses the patches that an atlas shows, and cuts them from their slides."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from wsipipe.steps.atlas.tally import SlideTally
from wsipipe.steps.inference.placement import patches_on
from wsipipe.views.atlas.contents import Patch
from wsipipe.views.thumbnails import PATCH_PX, jpeg
from wsipipe.workspace.arrays import read_arrays
from wsipipe.workspace.batch import for_each_slide
from wsipipe.workspace.freshness import KnownSlide, examined
from wsipipe.workspace.outcome import Outcome

_EXAMPLES = 6
_FEWEST_EXTREMES, _MOST_EXTREMES, _EXTREMES_IN_ALL = 2, 8, 120


class _Wanted(NamedTuple):
    slide_id: str
    tally: SlideTally
    patches: list[Patch]


class Gallery:
    """No row has two patches of one patient. Where some slides are at hand, only they give patches."""

    def __init__(self, tallies: Sequence[SlideTally], slides: Mapping[str, KnownSlide]) -> None:
        self._tallies = [tally for tally in tallies if tally.slide_id in slides] or list(tallies)
        self._slides, self._rng = slides, np.random.default_rng(0)
        self._counts = np.array([tally.counts for tally in self._tallies])
        self._chosen: dict[int, list[Patch]] = defaultdict(list)

    def _of_other_patients(self, best_first: Iterable[int], count: int) -> list[int]:
        firsts: dict[int, int] = {}
        for index in best_first:
            firsts.setdefault(self._tallies[index].bag.group, index)
        return list(islice(firsts.values(), count))

    def _choose(self, index: int, row: int, evidence: float | None = None) -> Patch:
        patch = Patch(self._tallies[index].slide_id, int(row), evidence)
        self._chosen[index].append(patch)
        return patch

    def examples(self, pattern: int) -> list[Patch]:
        """Drawn at random from the pattern's patches, so that they show its range and not its best."""
        counts = self._counts[:, pattern]
        having = np.flatnonzero(counts)
        drawn = having[np.argsort(self._rng.exponential(size=len(having)) / counts[having])]
        chosen = self._of_other_patients(drawn.tolist(), _EXAMPLES)
        return [self._choose(index, self._tallies[index].example_rows[pattern]) for index in chosen]

    def extremes(self, output: int, outputs_shown: int, *, against: bool) -> list[Patch]:
        """The held-out patches with the most evidence for an output, or against it."""
        at, sign = (int(against), output), 1 if against else -1
        responses = {index: tally.response for index, tally in enumerate(self._tallies) if tally.response}
        best_first = sorted(responses, key=lambda index: sign * responses[index].extreme_evidence[at])
        count = max(_FEWEST_EXTREMES, min(_MOST_EXTREMES, _EXTREMES_IN_ALL // (2 * outputs_shown)))
        return [
            self._choose(index, responses[index].extreme_rows[at], float(responses[index].extreme_evidence[at]))
            for index in self._of_other_patients(best_first, count)
        ]

    def fill_in(self, threads: int, outcome: Outcome) -> None:
        """Give the chosen patches their places, and their pictures where there is a slide."""
        wanted = [_Wanted(self._tallies[at].slide_id, self._tallies[at], of) for at, of in self._chosen.items()]
        list(for_each_slide("Cutting patches", wanted, self._fill_in, outcome, threads))

    def _fill_in(self, wanted: _Wanted) -> None:
        file, rows = wanted.tally.file, [patch.row for patch in wanted.patches]
        if (known := self._slides.get(wanted.slide_id)) is None:
            stored = read_arrays(file.path, "coords", header=file.header)
            for patch in wanted.patches if stored else ():
                patch.corner_px = stored["coords"][patch.row].tolist()
            return
        with known.open() as slide:
            coords, patch_px = patches_on(known.record, slide, file)
            pictures = slide.read_patches(coords[rows], patch_px, PATCH_PX, threads=1)
        for patch, pixels in zip(wanted.patches, pictures, strict=True):
            patch.corner_px, patch.jpeg = coords[patch.row].tolist(), jpeg(pixels)


def find_scanners(slides: Iterable[KnownSlide], threads: int, outcome: Outcome) -> dict[str, tuple[str, str]]:
    """By slide id: its scanner's make, alone and with the resolution."""

    def describe(known: KnownSlide) -> tuple[str, str]:
        # The slides of imported features have never been opened.
        record = known.record if known.record.facts else examined(known.record, known.open())
        assert record.facts
        make, mpp = record.facts.scanner, record.resolution[0]
        return make, f"{make} at {mpp:.2g} µm/px" if mpp else make

    found = for_each_slide("Checking", list(slides), describe, outcome, threads)
    return {known.slide_id: scanner for known, scanner in found}
