"""Scores held-out predictions, and compares two models' predictions.

Each fold's model has a prior and a scale of its own, so scores are only ever ranked within a fold.
"""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from wsipipe.results import (
    MAIN_METRIC,
    METRIC_TITLES,
    Cohort,
    Comparison,
    Estimate,
    Evaluation,
    FoldMetrics,
    HeldOut,
    MetricSet,
    Task,
)
from wsipipe.stats.bootstrap import RESAMPLES, resample
from wsipipe.stats.curves import describe
from wsipipe.stats.intervals import TAIL, Scale, chance_of, fold_mean, scale_of
from wsipipe.stats.metrics import metrics, statistics_by_fold
from wsipipe.stats.scored_rows import ScoredRows, by_patient, by_repeat

_FOLDS_NAMED = 5


def evaluate(cohort: Cohort, held_out: Sequence[HeldOut]) -> Evaluation:
    """Every figure is a mean over the folds of all repeats."""
    task = cohort.target.task
    repeats = by_repeat(cohort, held_out)
    patients, mixed = zip(*(by_patient(cohort, rows) for rows in repeats), strict=True)
    by_bag = _metric_set(task, repeats)
    of_patients = None
    if len(patients[0]) == len(repeats[0]):
        of_patients = by_bag
    elif len(patients[0]):
        of_patients = _metric_set(task, patients)
    folds = [(repeat, rows[members]) for repeat, rows in enumerate(repeats) for members in rows.fold_members()]
    by_fold = [FoldMetrics(repeat, int(rows.fold[0]), len(rows), metrics(task, [rows])) for repeat, rows in folds]
    return Evaluation(
        target=cohort.target,
        by_slide=None if cohort.pooled else by_bag,
        by_patient=of_patients,
        mixed_patients=mixed[0],
        by_fold=by_fold,
        by_repeat=[FoldMetrics(repeat, None, len(rows), metrics(task, [rows])) for repeat, rows in enumerate(repeats)],
        resamples=RESAMPLES,
        details=describe(cohort, repeats),
        notes=_incomplete_folds(cohort, by_fold, [rows for _, rows in folds]),
    )


def main_estimate(cohort: Cohort, held_out: Sequence[HeldOut]) -> Estimate:
    """The task's main metric by bag, without the rest of `evaluate`."""
    task = cohort.target.task
    return _metric_set(task, by_repeat(cohort, held_out)).metrics[MAIN_METRIC[task]]


def _metric_set(task: Task, repeats: Sequence[ScoredRows]) -> MetricSet:
    results = resample(statistics_by_fold(task, repeats), repeats[0].group)
    estimates = {
        metric: fold_mean(by_fold, len(repeats), scale_of(task, metric, repeats[0]), chance_of(metric, repeats[0]))
        for metric, by_fold in results.items()
    }
    return MetricSet(len(repeats[0].once_each()), estimates)


def _incomplete_folds(cohort: Cohort, parts: list[FoldMetrics], folds: list[ScoredRows]) -> list[str]:
    """Say which folds lack what the main metric needs, and what becomes of them."""
    metric, classes = MAIN_METRIC[cohort.target.task], cohort.target.classes
    title, notes = METRIC_TITLES[metric], []
    for part, rows in zip(parts, folds, strict=True):
        name = f"Fold {part.fold}" + (f" of repeat {part.repeat}" if parts[-1].repeat else "")
        absent = ", ".join(label for index, label in enumerate(classes) if index not in rows.value)
        lack = f"no slide of {absent}" if classes else "no two patients whose outcomes can be ordered"
        if part.metrics[metric] is None:
            notes.append(f"{name} tests {lack}, so it has no {title} and is left out of that mean.")
        elif absent:
            notes.append(f"{name} tests {lack}, so its {title} is over the other classes.")
    if len(notes) > _FOLDS_NAMED:
        notes[_FOLDS_NAMED:] = [f"So it is with {len(notes) - _FOLDS_NAMED} more. Fewer --folds would avoid it."]
    return notes if len(parts) > 1 else []


def compare(
    cohort: Cohort, held_out: Sequence[HeldOut], other_name: str, other_held_out: Sequence[HeldOut]
) -> Comparison | None:
    """The main metric's mean difference, fold by fold. None unless both were tested on the same folds.

    The caller checks that both models have the same `Target`.
    """
    if _tested(held_out) != _tested(other_held_out):
        return None
    task = cohort.target.task
    metric, repeats = MAIN_METRIC[task], by_repeat(cohort, held_out)
    # `resample` is seeded, so both models meet the same patients in each resample.
    ours, theirs = (
        resample(statistics_by_fold(task, rows), repeats[0].group)[metric]
        for rows in (repeats, by_repeat(cohort, other_held_out))
    )
    scale = scale_of(task, metric, repeats[0])
    with np.errstate(invalid="ignore"):
        differences = ours - theirs
    difference = fold_mean(differences, len(repeats), Scale(-1, 1, scale.unseen_share, (-np.inf, np.inf)))
    value, other_value = (fold_mean(by_fold, len(repeats), scale).value for by_fold in (ours, theirs))
    return Comparison(other_name, metric, value, other_value, difference, _p_value(difference))


def _p_value(difference: Estimate) -> float | None:
    """Two-sided, and below 0.05 exactly when the interval leaves out zero."""
    if difference.value is None or difference.low is None or difference.high is None:
        return None
    towards_zero = abs(difference.value - (difference.low if difference.value > 0 else difference.high))
    normal = NormalDist()
    return 2 * normal.cdf(normal.inv_cdf(TAIL) * abs(difference.value) / towards_zero)


def _tested(held_out: Sequence[HeldOut]) -> set[tuple[int, int, str]]:
    return {(part.repeat, part.fold, name) for part in held_out for name in part.bag_names}
