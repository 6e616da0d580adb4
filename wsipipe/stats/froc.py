"""The share of lesions that are found, against the number of false detections on a slide."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wsipipe.results import Curve, Estimate
from wsipipe.stats.bootstrap import resample
from wsipipe.stats.intervals import Scale, fold_mean, unseen_share
from wsipipe.stats.metrics import Ranking

FALSE_PER_SLIDE = (0.25, 0.5, 1, 2, 4, 8)
_GRID = np.linspace(0, FALSE_PER_SLIDE[-1], 161)
_FALSE_KEPT_PER_SLIDE = 40  # far enough past the curve's end for any resample


class SlideDetections(NamedTuple):
    """The best score in each lesion, or -inf if it has no detection, and the scores of the false detections."""

    of_lesions: np.ndarray
    false: np.ndarray


class Froc(NamedTuple):
    """`score` is the mean of the `sensitivities`, which are at FALSE_PER_SLIDE. The curve ends at `lowest_score`."""

    score: Estimate
    sensitivities: list[Estimate]
    curve: Curve
    lowest_score: float


def local_maxima(corners: np.ndarray, patch_px: int, scores: np.ndarray) -> np.ndarray:
    """The patches that score above all that touch them, best first. Of equal ones, the earlier wins."""
    from scipy.spatial import KDTree  # slow to import

    order = np.argsort(-scores, kind="stable")
    touching = KDTree(corners[order]).query_pairs(1.05 * patch_px, p=np.inf, output_type="ndarray")
    return np.delete(order, touching.max(1))


def froc(slides: Sequence[SlideDetections]) -> Froc:
    """There must be a lesion. The intervals are over slides."""
    of_lesions, false = (np.concatenate(part) for part in zip(*slides, strict=True))
    slide_of_lesion, slide_of_false = (
        np.repeat(np.arange(len(slides)), list(map(len, part))) for part in zip(*slides, strict=True)
    )
    kept = np.argsort(-false)[: _FALSE_KEPT_PER_SLIDE * len(slides)]
    is_found = np.isfinite(of_lesions)
    ranking = Ranking(np.concatenate([of_lesions[is_found], false[kept]]))
    slide_of = np.concatenate([slide_of_lesion[is_found], slide_of_false[kept]])
    is_true = np.arange(len(slide_of)) < is_found.sum()

    def on_grid(weights: np.ndarray) -> dict[str, np.ndarray]:
        of_detections = weights[:, slide_of]
        found = ranking.at_or_above(of_detections * is_true) / weights[:, slide_of_lesion].sum(1, keepdims=True)
        per_slide = ranking.at_or_above(of_detections * ~is_true) / weights.sum(1, keepdims=True)
        return {"curve": np.array([np.interp(_GRID, *one) for one in zip(per_slide, found, strict=True)])}

    curves = resample(on_grid, np.arange(len(slides)))["curve"]
    at_rates, scale = (
        curves[:, np.searchsorted(_GRID, np.subtract(FALSE_PER_SLIDE, 1e-9))],
        Scale(0, 1, unseen_share(slide_of_lesion)),
    )
    past_the_end = false[kept][int(FALSE_PER_SLIDE[-1] * len(slides)) :]
    return Froc(
        score=fold_mean(at_rates.mean(1, keepdims=True), 1, scale),
        sensitivities=[fold_mean(column[:, None], 1, scale) for column in at_rates.T],
        curve=Curve.thinned("Evidence", _GRID, curves[0], *np.quantile(curves, [0.025, 0.975], axis=0)),
        lowest_score=float(past_the_end[0]) if len(past_the_end) else -np.inf,
    )
