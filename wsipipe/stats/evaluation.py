"""Scores held-out predictions.

Each fold's model has a prior and a scale of its own, so scores are only ever ranked within a fold.
"""

from collections.abc import Sequence

from wsipipe.results import (
    MAIN_METRIC,
    METRIC_TITLES,
    Cohort,
    Evaluation,
    FoldMetrics,
    HeldOut,
    MetricSet,
    Task,
)
from wsipipe.stats.bootstrap import RESAMPLES, resample
from wsipipe.stats.curves import describe
from wsipipe.stats.intervals import chance_of, fold_mean, scale_of
from wsipipe.stats.metrics import metrics, statistics_by_fold
from wsipipe.stats.scored_rows import ScoredRows, by_patient, by_repeat

_FOLDS_NAMED = 5


def evaluate(cohort: Cohort, held_out: Sequence[HeldOut]) -> Evaluation:
    """Every figure is a mean over the folds of all repeats."""
    task = cohort.target.task
    repeats = by_repeat(cohort, held_out)
    patients, mixed = zip(*(by_patient(cohort, rows) for rows in repeats), strict=True)
    by_bag = metric_set(task, repeats)
    of_patients = None
    if len(patients[0]) == len(repeats[0]):
        of_patients = by_bag
    elif len(patients[0]):
        of_patients = metric_set(task, patients)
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


def metric_set(task: Task, repeats: Sequence[ScoredRows]) -> MetricSet:
    """Every metric of these rows, with its interval."""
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
