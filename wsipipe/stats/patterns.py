"""Statistics of a cohort's tissue patterns."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from wsipipe.results import Estimate

LEAST_PATIENTS = 3
ODDS_OF_A_FLAG = 4


def sum_by(groups: Sequence[object], values: np.ndarray) -> tuple[list[object], np.ndarray]:
    """The groups in order of first use, and the sum of the rows of `values` in each."""
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    sums = np.zeros((len(numbers), *values.shape[1:]))
    np.add.at(sums, [numbers[group] for group in groups], values)
    return list(numbers), sums


def mean_over_patches(sums: np.ndarray, counts: np.ndarray) -> Estimate:
    """From each patient's sum and number of patches. The interval is the jackknife's, leaving out each patient."""
    sums, counts = sums[counts > 0], counts[counts > 0]
    if not (patients := len(counts)):
        return Estimate(None)
    mean = float(sums.sum() / counts.sum())
    if patients < LEAST_PATIENTS:
        return Estimate(mean)
    without_each = (sums.sum() - sums) / (counts.sum() - counts)
    margin = float(stdtrit(patients - 1, 0.975) * np.sqrt((patients - 1) * without_each.var()))
    return Estimate(mean, mean - margin, mean + margin)


def main_source(of_pattern: np.ndarray, of_all: np.ndarray) -> int | None:
    """The source that gives most of a pattern's patches, unless its part of all the tissue explains that."""
    source = int(of_pattern.argmax())
    share, expected = of_pattern[source] / max(1, of_pattern.sum()), of_all[source] / max(1, of_all.sum())
    is_beyond_its_size = expected < 1 and share * (1 - expected) >= ODDS_OF_A_FLAG * expected * (1 - share)
    return source if share > 0.5 and is_beyond_its_size else None


def plane_of(points: np.ndarray) -> np.ndarray:
    """[N, 2]: the first two principal components of points [N, width], scaled alike to lie within 0 to 1."""
    offsets = points - np.median(points, 0)
    lengths = np.linalg.norm(offsets, axis=1, keepdims=True).clip(1e-12)
    offsets *= np.minimum(1, np.quantile(lengths, 0.9) / lengths)  # or one odd slide would take up the whole map
    centred = np.pad(offsets - offsets.mean(0), ((0, 0), (0, 1)))  # there may be only one dimension
    plane = centred @ np.linalg.eigh(centred.T @ centred)[1][:, :-3:-1]
    return 0.5 + (plane - (plane.min(0) + plane.max(0)) / 2) / max(np.ptp(plane, axis=0).max(), 1e-12)
