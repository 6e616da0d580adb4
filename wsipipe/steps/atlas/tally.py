"""What an atlas keeps of each slide. Its size does not depend on the slide's."""

import zlib
from typing import NamedTuple

import numpy as np

from wsipipe.results import LabelledBag, Maps
from wsipipe.workspace.features import FeatureFile


class Response(NamedTuple):
    """What the folds that held a slide out made of it."""

    evidence_sums: np.ndarray  # [patterns, outputs]
    attention_shares: np.ndarray  # [patterns]
    attended_place: np.ndarray  # [width]: the attention-weighted mean of its patches
    # [2, outputs]: the patches that speak most for and most against each output
    extreme_rows: np.ndarray
    extreme_evidence: np.ndarray


class SlideTally(NamedTuple):
    """A slide's patches, by pattern."""

    slide_id: str
    bag: LabelledBag
    file: FeatureFile
    counts: np.ndarray  # [patterns]
    example_rows: np.ndarray  # [patterns]: a random patch of each that it has
    mean_place: np.ndarray  # [width]
    response: Response | None

    def renumbered(self, order: np.ndarray) -> "SlideTally":
        """With only the patterns in `order`, numbered by their places in it."""
        response = self.response and self.response._replace(
            evidence_sums=self.response.evidence_sums[order], attention_shares=self.response.attention_shares[order]
        )
        return self._replace(counts=self.counts[order], example_rows=self.example_rows[order], response=response)


def tally_slide(
    slide_id: str,
    bag: LabelledBag,
    file: FeatureFile,
    patterns: np.ndarray,
    pattern_count: int,
    places: np.ndarray,
    maps: Maps | None,
) -> SlideTally:
    """From each patch's pattern [N] and place [N, width]."""
    shuffled = np.random.default_rng(zlib.crc32(slide_id.encode())).permutation(len(patterns))
    example_rows = np.zeros(pattern_count, np.int64)
    example_rows[patterns[shuffled]] = shuffled  # the last of each pattern stays
    counts = np.bincount(patterns, minlength=pattern_count)
    response = maps and _response(patterns, pattern_count, places, maps)
    return SlideTally(slide_id, bag, file, counts, example_rows, places.mean(0), response)


def _response(patterns: np.ndarray, pattern_count: int, places: np.ndarray, maps: Maps) -> Response:
    weights = maps.attention_shares()
    extreme_rows = np.stack([maps.evidence.argmax(0), maps.evidence.argmin(0)])
    return Response(
        evidence_sums=np.stack([np.bincount(patterns, column, pattern_count) for column in maps.evidence.T], 1),
        attention_shares=np.bincount(patterns, weights, pattern_count),
        # Without BLAS, whose threads would fight torch's for the cores
        attended_place=np.einsum("n,nw->w", weights.astype(places.dtype), places),
        extreme_rows=extreme_rows,
        extreme_evidence=np.take_along_axis(maps.evidence, extreme_rows, 0),
    )
