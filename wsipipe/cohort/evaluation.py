"""Scores held-out predictions, and compares two models' predictions."""

from collections.abc import Sequence

import numpy as np

from wsipipe.cohort.bootstrap import RESAMPLES, defined, estimate, resample
from wsipipe.cohort.details import describe
from wsipipe.cohort.metrics import metrics, statistics
from wsipipe.cohort.predictions import Predictions, by_patient, by_repeat
from wsipipe.results import MAIN_METRIC, Cohort, Comparison, Evaluation, HeldOut, Level, Part, Task


def evaluate(cohort: Cohort, held_out: Sequence[HeldOut]) -> Evaluation:
    """Pool each repeat's folds and average the repeats. Intervals come from resampling patients."""
    task = cohort.target.task
    repeats = by_repeat(cohort, held_out)
    patients, mixed = zip(*(by_patient(cohort, rows) for rows in repeats), strict=True)
    by_bag = _level(task, repeats)
    one_bag_each = len(patients[0]) == len(repeats[0])
    folds = [
        (repeat, int(fold), rows[rows.fold == fold])
        for repeat, rows in enumerate(repeats)
        for fold in np.unique(rows.fold)
    ]
    return Evaluation(
        target=cohort.target,
        by_slide=None if cohort.pooled else by_bag,
        by_patient=by_bag if one_bag_each else _level(task, patients) if len(patients[0]) else None,
        mixed_patients=mixed[0],
        by_fold=[Part(repeat, fold, len(rows), metrics(task, [rows])) for repeat, fold, rows in folds],
        by_repeat=[Part(repeat, None, len(rows), metrics(task, [rows])) for repeat, rows in enumerate(repeats)],
        resamples=RESAMPLES,
        details=describe(cohort, repeats[0]),
    )


def _level(task: Task, repeats: Sequence[Predictions]) -> Level:
    results = resample(statistics(task, repeats), repeats[0].group)
    return Level(len(repeats[0]), {name: estimate(values) for name, values in results.items()})


def compare(
    cohort: Cohort, held_out: Sequence[HeldOut], other_name: str, other_held_out: Sequence[HeldOut]
) -> Comparison | None:
    """A paired bootstrap of the main metric. None unless both were tested on the same folds.

    The caller checks that both models have the same `Target`.
    """
    if _tested(held_out) != _tested(other_held_out):
        return None
    task = cohort.target.task
    metric = MAIN_METRIC[task]
    # `resample` is seeded, so both models meet the same patients in each resample.
    ours, theirs = (
        resample(statistics(task, repeats), repeats[0].group)[metric]
        for repeats in (by_repeat(cohort, held_out), by_repeat(cohort, other_held_out))
    )
    with np.errstate(invalid="ignore"):
        differences = ours - theirs
    difference = estimate(differences)
    resampled = differences[1:][np.isfinite(differences[1:])]
    tail = (min((resampled <= 1e-12).sum(), (resampled >= -1e-12).sum()) + 1) / (len(resampled) + 1)
    p_value = None if difference.low is None else min(1.0, 2 * float(tail))
    return Comparison(other_name, metric, defined(ours[0]), defined(theirs[0]), difference, p_value)


def _tested(held_out: Sequence[HeldOut]) -> set[tuple[int, int, str]]:
    return {(part.repeat, part.fold, name) for part in held_out for name in part.bag_names}
