"""Curves and the worst errors, for the report."""

from collections.abc import Sequence

import numpy as np

from wsipipe.results import Cohort, Curve, Details, Mistake, decide
from wsipipe.stats.bootstrap import resample
from wsipipe.stats.hazards import kaplan_meier, log_rank_p, numbers_at_risk, risk_groups
from wsipipe.stats.intervals import unseen_share
from wsipipe.stats.metrics import Ranking, confidence_bins, scored_classes
from wsipipe.stats.scored_rows import ScoredRows, by_patient
from wsipipe.stats.survival import concordance

_MISTAKES = 12
_BAND_RESAMPLES = 200
_GRID = np.linspace(0, 1, 101)


def describe(cohort: Cohort, repeats: Sequence[ScoredRows]) -> Details:
    """The task's curves and worst errors, from each repeat's held-out rows."""
    if cohort.target.classes:
        return _classification(cohort, repeats)
    return (_regression if cohort.target.task == "regression" else _survival)(cohort, repeats[0].once_each())


def _worst(cohort: Cohort, rows: ScoredRows, sizes: np.ndarray, labels: list[str], calls: list[str]) -> list[Mistake]:
    worst = [row for row in np.argsort(-sizes, kind="stable")[:_MISTAKES] if sizes[row] > 0]
    bags = [cohort.bags[rows.bag[row]] for row in worst]
    return [
        Mistake(bag.name, bag.case_id, labels[row], calls[row], float(sizes[row]))
        for row, bag in zip(worst, bags, strict=True)
    ]


def _classification(cohort: Cohort, repeats: Sequence[ScoredRows]) -> Details:
    classes, rows = cohort.target.classes, repeats[0].once_each()
    labels, calls = rows.value.astype(int), decide(rows.scores, rows.class_shares, cohort.target.task)
    confusion = np.zeros((len(classes), len(classes)), dtype=int)
    np.add.at(confusion, (labels, calls), 1)
    curves = list(filter(None, (_class_curves(classes[index], index, repeats) for index in scored_classes(rows))))
    probability, right, bins = confidence_bins(rows)
    bins = np.unique(bins, return_inverse=True)[1]
    counts = np.bincount(bins)
    observed = np.bincount(bins, right) / counts
    sizes = (1 - rows.scores[np.arange(len(rows)), labels]) * (labels != calls)
    if cohort.target.task == "ordinal":  # the furthest off first, and of those the surest
        sizes += np.maximum(np.abs(labels - calls) - 1, 0)
    name = classes[1] if len(classes) == 2 else "likeliest class"
    return Details(
        mistakes=_worst(cohort, rows, sizes, [classes[at] for at in labels], [classes[at] for at in calls]),
        roc=[roc for roc, _ in curves],
        precision_recall=[precision for _, precision in curves],
        reliability=[
            Curve.thinned(name, np.bincount(bins, probability) / counts, observed, *_wilson(observed, counts))
        ],
        confusion=confusion.tolist(),
        mistake_count=int((labels != calls).sum()),
    )


def _wilson(share: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    pull = 1.96**2 / count
    half_width = np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return (share + pull / 2 - half_width) / (1 + pull), (share + pull / 2 + half_width) / (1 + pull)


def _class_curves(name: str, index: int, repeats: Sequence[ScoredRows]) -> tuple[Curve, Curve] | None:
    """ROC and precision, as means over the folds that have both this class and another."""
    folds = [
        (members, Ranking(rows.scores[members, index]), positive)
        for rows in repeats
        for members in rows.fold_members()
        if (positive := rows.value[members] == index).any() and not positive.all()
    ]

    def on_grid(weights: np.ndarray) -> dict[str, np.ndarray]:
        roc, precision = np.zeros((2, len(weights), len(_GRID)))
        for members, ranking, positive in folds:
            of_fold = weights.take(members, axis=1)
            all_hits, all_alarms = ranking.at_or_above(of_fold * positive), ranking.at_or_above(of_fold * ~positive)
            for at, (hits, alarms) in enumerate(zip(all_hits, all_alarms, strict=True)):
                recall = hits / hits[-1]
                roc[at] += np.interp(_GRID, alarms / alarms[-1], recall)
                reached = np.searchsorted(recall, np.maximum(_GRID, 1e-9))
                precision[at] += hits[reached] / (hits + alarms)[reached]
        return {"roc": roc / len(folds), "precision": precision / len(folds)}

    if not folds:
        return None
    unseen = unseen_share(repeats[0].group[repeats[0].value == index])
    roc, precision = (
        _with_band(curves, unseen) for curves in resample(on_grid, repeats[0].group, _BAND_RESAMPLES).values()
    )
    return Curve.thinned(name, np.append(0, _GRID), *np.pad(roc, ((0, 0), (1, 0)))), Curve.thinned(
        name, _GRID, *precision
    )


def _with_band(resampled: np.ndarray, unseen: float) -> np.ndarray:
    """[3, points]: the curve and the edges of its band, which allows for an `unseen` share of unlike patients."""
    curve, (low, high) = resampled[0], np.quantile(resampled, [0.025, 0.975], axis=0)
    return np.vstack([curve, np.minimum(low, curve * (1 - unseen)), np.maximum(high, curve + unseen * (1 - curve))])


def _regression(cohort: Cohort, rows: ScoredRows) -> Details:
    predicted = rows.scores[:, 0]
    labels, calls = [f"{value:g}" for value in rows.value], [f"{float(f'{value:.3g}'):g}" for value in predicted]
    return Details(
        mistakes=_worst(cohort, rows, np.abs(predicted - rows.value), labels, calls),
        scatter=[Curve.thinned(cohort.target.column, rows.value, predicted)],
    )


def _survival(cohort: Cohort, rows: ScoredRows) -> Details:
    patients = by_patient(cohort, rows)[0]
    if not len(patients):
        return Details()
    risk, sizes = patients.scores[:, 0], np.zeros(len(patients))
    for members in patients.fold_members():  # each fold's risks have a scale of their own
        event = patients.event[members]
        concordant, comparable = concordance(patients.value[members], event, risk[members])(np.ones((1, len(members))))
        sizes[members[event]] = (comparable - concordant)[0] / len(members)
    labels, calls = [f"event at {time:g}" for time in patients.value], [f"risk {value:.2f}" for value in risk]
    groups = risk_groups(patients)
    return Details(
        mistakes=_worst(cohort, patients, sizes, labels, calls),
        kaplan_meier=[kaplan_meier(name, group) for name, group in groups.items()],
        log_rank_p=log_rank_p(patients),
        at_risk=numbers_at_risk(groups),
    )
