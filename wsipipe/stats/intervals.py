"""A figure's mean over folds, with a 95% interval that covers the luck of the patients and of the folds."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from wsipipe.results import Estimate, Task
from wsipipe.stats.metrics import scored_classes
from wsipipe.stats.scored_rows import ScoredRows

TAIL = 0.025
# Folds train on each other's test patients, so a fluke of the cohort counts twice. With nothing real to learn, a
# cross-validated figure has this many times the usual variance.
CROSS_VALIDATED_VARIANCE = 2
_LEAST_DEGREES_OF_FREEDOM = 3  # Student's t for two folds is 12.7, which would make every interval 0 to 1


class Scale(NamedTuple):
    """A figure's range, and the share of patients that may behave unlike all who were tested."""

    lowest: float
    highest: float
    unseen_share: float
    # The ends of an interval, where the figure can leave that range, as R² can
    limits: tuple[float, float] | None = None


def unseen_share(groups: np.ndarray) -> float:
    """The largest share of patients that a sample of these could miss altogether (Clopper and Pearson, 1934)."""
    return 1 - TAIL ** (1 / max(1, len(np.unique(groups))))


def scale_of(task: Task, metric: str, rows: ScoredRows) -> Scale:
    """The range of this metric, and the share of patients that the rows it rests on could have missed."""
    everyone = unseen_share(rows.group)
    if task == "survival":
        return Scale(0, 1, unseen_share(rows.group[rows.event]))
    if metric in ("mae", "rmse"):
        return Scale(0, float(np.ptp([rows.value, rows.scores[:, 0]])), everyone)
    if task == "regression" or metric == "quadratic_kappa":
        return Scale(-1, 1, everyone, (-math.inf, 1) if metric == "r2" else None)
    if metric in ("accuracy", "brier", "ece"):
        return Scale(0, 2 if metric == "brier" and rows.scores.shape[1] > 2 else 1, everyone)
    members = [rows.value == index for index in scored_classes(rows)]
    inside = np.array([unseen_share(rows.group[member]) for member in members])
    outside = np.array([unseen_share(rows.group[~member]) for member in members])
    by_class = {"sensitivity": inside, "specificity": outside}.get(metric, np.maximum(inside, outside))
    return Scale(0, 1, float(by_class.mean()))


def chance_of(metric: str, rows: ScoredRows) -> float | None:
    """The metric's value when the scores say nothing, if it has a fixed one."""
    if metric == "balanced_accuracy":
        return 1 / rows.scores.shape[1]
    return {"auc": 0.5, "c_index": 0.5, "pearson": 0.0, "spearman": 0.0, "quadratic_kappa": 0.0}.get(metric)


def fold_mean(by_fold: np.ndarray, repeat_count: int, scale: Scale, chance: float | None = None) -> Estimate:
    """`by_fold` is [1 + resamples, folds of all repeats], as `resample` gives it. Undefined folds are left out."""
    by_fold = by_fold[:, np.isfinite(by_fold[0])]
    fold_count = by_fold.shape[1]
    if not fold_count:
        return Estimate(None)
    mean = float(by_fold[0].mean())
    sd = float(by_fold[0].std(ddof=1)) if fold_count > 1 else None
    resampled = by_fold[1:].mean(1)
    resampled = resampled[np.isfinite(resampled)]
    if not len(resampled) or scale.lowest == scale.highest:
        return Estimate(mean, sd=sd, folds=fold_count)

    # Measured from the resamples' own middle, since resampling inflates some figures, such as the calibration error.
    low, middle, high = np.quantile(resampled, [TAIL, 0.5, 1 - TAIL])
    between_folds = _beyond_sampling(sd or 0, fold_count / repeat_count, float(resampled.var()))
    below = max(math.hypot(middle - low, between_folds), scale.unseen_share * (mean - scale.lowest))
    above = max(math.hypot(high - middle, between_folds), scale.unseen_share * (scale.highest - mean))
    lowest, highest = scale.limits or (scale.lowest, scale.highest)
    low, high = max(mean - below, lowest), min(mean + above, highest)
    if chance is not None and abs(mean - chance) < distance_to_clear_chance(by_fold, repeat_count):
        low, high = min(low, chance), max(high, chance)
    return Estimate(mean, min(low, mean), max(high, mean), sd, fold_count)


def distance_to_clear_chance(by_fold: np.ndarray, repeat_count: int) -> float:
    """How far from chance a cross-validated figure must lie."""
    by_fold = by_fold[:, np.isfinite(by_fold[0])]
    if by_fold.shape[1] <= repeat_count:
        return 0
    resampled = by_fold[1:].mean(1)
    low, high = np.nanquantile(resampled, [TAIL, 1 - TAIL])
    between_folds = _beyond_sampling(by_fold[0].std(ddof=1), by_fold.shape[1] / repeat_count, np.nanvar(resampled))
    return math.hypot(math.sqrt(CROSS_VALIDATED_VARIANCE) * (high - low) / 2, between_folds)


def _beyond_sampling(sd: float, folds_in_repeat: float, sampling_variance: float) -> float:
    """Half an interval for the differences between folds that their patients do not explain, as when sites differ."""
    if folds_in_repeat < 2:
        return 0
    excess_variance = max(0, sd**2 / folds_in_repeat - sampling_variance)
    degrees_of_freedom = max(folds_in_repeat - 1, _LEAST_DEGREES_OF_FREEDOM)
    return float(stdtrit(degrees_of_freedom, 1 - TAIL)) * math.sqrt(excess_variance)
