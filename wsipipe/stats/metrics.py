"""Metrics under many weightings at once: each takes weights [K, rows] and gives K values, NaN where undefined."""

from collections.abc import Callable, Sequence

import numpy as np

from wsipipe.results import Task, decide
from wsipipe.stats.bootstrap import Statistics
from wsipipe.stats.scored_rows import ScoredRows
from wsipipe.stats.survival import concordance

CALIBRATION_BINS = 10


def statistics_by_fold(task: Task, repeats: Sequence[ScoredRows], needed: str | None = None) -> Statistics:
    """The task's metrics as a function of the weights, or at least the one `needed`: [K, folds of all repeats]."""
    statistics = _kappa if needed == "quadratic_kappa" else _STATISTICS[task]
    folds = [(members, statistics(rows[members])) for rows in repeats for members in rows.fold_members()]

    def compute(weights: np.ndarray) -> dict[str, np.ndarray]:
        results = [of_fold(weights.take(members, axis=1)) for members, of_fold in folds]
        return {name: np.stack([result[name] for result in results], axis=1) for name in results[0]}

    return compute


def metrics(task: Task, repeats: Sequence[ScoredRows]) -> dict[str, float | None]:
    """Each metric's mean over the folds that define it."""
    with np.errstate(divide="ignore", invalid="ignore"):
        results = statistics_by_fold(task, repeats)(np.ones((1, len(repeats[0]))))
    finite = {name: by_fold[np.isfinite(by_fold)] for name, by_fold in results.items()}
    return {name: float(values.mean()) if len(values) else None for name, values in finite.items()}


class Ranking:
    """Rows from the highest score to the lowest, sorted once for all weightings."""

    def __init__(self, scores: np.ndarray) -> None:
        self._order = np.argsort(-scores)
        _, self._distinct_rank, ties = np.unique(-scores, return_inverse=True, return_counts=True)
        self._ends = np.cumsum(ties) - 1

    def at_or_above(self, weights: np.ndarray) -> np.ndarray:
        """[K, 1 + distinct scores]: 0, then the weight at or above each score."""
        totals = np.zeros((len(weights), len(self._ends) + 1))
        totals[:, 1:] = weights.take(self._order, axis=1).cumsum(1).take(self._ends, axis=1)
        return totals

    def around(self, weights: np.ndarray, rows: np.ndarray | slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """Two of [K, rows]: the weight that scores above each of `rows`, without its ties and with them."""
        totals, rank = self.at_or_above(weights), self._distinct_rank[rows]
        return totals.take(rank, axis=1), totals.take(rank + 1, axis=1)

    def ranks(self, weights: np.ndarray) -> np.ndarray:
        """[K, rows]: the weight that scores above each row, counting ties by half."""
        return np.add(*self.around(weights)) / 2


def binary_auc(scores: np.ndarray, positive: np.ndarray) -> float | None:
    """Of scores [N] against a mask [N]. None unless both kinds occur."""
    from sklearn.metrics import roc_auc_score  # slow to import, and only annotations need it

    return float(roc_auc_score(positive, scores)) if positive.any() and not positive.all() else None


def scored_classes(rows: ScoredRows) -> list[int]:
    """The positive class of two, or else every class that occurs."""
    return [1] if rows.scores.shape[1] == 2 else np.unique(rows.value).astype(int).tolist()


def confidence_bins(rows: ScoredRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The probability of the positive class (of more than two: the likeliest), whether it is right, and its bin."""
    claimed = np.ones(len(rows), dtype=int) if rows.scores.shape[1] == 2 else rows.scores.argmax(1)
    probability = rows.scores[np.arange(len(rows)), claimed]
    bins = np.minimum((probability * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return probability, rows.value == claimed, bins


def _area_and_precision(
    scores: np.ndarray, is_positive: np.ndarray
) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """One class's AUC and average precision. Both are sums over its own rows alone."""
    positives = np.flatnonzero(is_positive)
    among_all, among_positives = Ranking(scores), Ranking(scores[positives])

    def compute(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own = weights.take(positives, axis=1)
        (above, calls), (positives_above, hits) = among_all.around(weights, positives), among_positives.around(own)
        negatives_above, total = (above - positives_above + calls - hits) / 2, own.sum(1)
        outranked = ((own * negatives_above).sum(1) / (total * (weights @ ~is_positive))).clip(0, 1)
        return 1 - outranked.round(12), (own * hits / calls).sum(1) / total

    return compute


def _classification(rows: ScoredRows, task: Task = "classification") -> Statistics:
    one_hot = np.eye(rows.scores.shape[1])
    truth, called = one_hot[rows.value.astype(int)], one_hot[decide(rows.scores, rows.class_shares, task)]
    scored, present = scored_classes(rows), np.flatnonzero(truth.any(0))
    curves = [_area_and_precision(rows.scores[:, index], rows.value == index) for index in scored]
    squared_error = ((rows.scores - truth) ** 2).sum(1) / (2 if len(one_hot) == 2 else 1)
    probability, right, bins = confidence_bins(rows)
    gaps = np.eye(CALIBRATION_BINS)[bins] * (probability - right)[:, None]

    def compute(weights: np.ndarray) -> dict[str, np.ndarray]:
        areas, precisions = zip(*(of_class(weights) for of_class in curves), strict=True)
        total, actual, predicted = weights.sum(1), weights @ truth, weights @ called
        correct = weights @ (truth * called)
        recall = correct / actual
        if_two_classes = 1 if len(present) > 1 else np.nan
        return {
            "auc": np.mean(areas, axis=0) * if_two_classes,
            "balanced_accuracy": recall[:, present].mean(1) * if_two_classes,
            "sensitivity": recall[:, scored].mean(1),
            "specificity": (1 - (predicted - correct) / (weights @ (1 - truth)))[:, scored].mean(1),
            "f1": (2 * correct / (actual + predicted))[:, scored].mean(1) * if_two_classes,
            "accuracy": correct.sum(1) / total,
            "average_precision": np.mean(precisions, axis=0) * if_two_classes,
            "brier": weights @ squared_error / total,
            "ece": np.abs(weights @ gaps).sum(1) / total,
        }

    return compute


def _ordinal(rows: ScoredRows) -> Statistics:
    kappa, of_classes = _kappa(rows), _classification(rows, "ordinal")
    return lambda weights: kappa(weights) | of_classes(weights)


def _kappa(rows: ScoredRows) -> Statistics:
    called = decide(rows.scores, rows.class_shares, "ordinal")
    if_two_classes = 1 if np.ptp(rows.value) else np.nan

    def compute(weights: np.ndarray) -> dict[str, np.ndarray]:
        shares = weights / weights.sum(1, keepdims=True)
        by_chance = shares @ rows.value**2 + shares @ called**2 - 2 * (shares @ rows.value) * (shares @ called)
        kappa = 1 - shares @ (rows.value - called) ** 2 / by_chance
        return {"quadratic_kappa": kappa * if_two_classes}

    return compute


def _centred(values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    deviations = values - (shares * values).sum(1, keepdims=True)
    return np.where(np.abs(deviations) > 1e-12 * np.abs(values), deviations, 0)  # a constant must have no variance


def _correlation(first: np.ndarray, second: np.ndarray, shares: np.ndarray) -> np.ndarray:
    first, second = _centred(first, shares), _centred(second, shares)
    return (shares * first * second).sum(1) / np.sqrt((shares * first**2).sum(1) * (shares * second**2).sum(1))


def _regression(rows: ScoredRows) -> Statistics:
    predicted = rows.scores[:, 0]
    errors = predicted - rows.value
    true_ranking, predicted_ranking = Ranking(rows.value), Ranking(predicted)

    def compute(weights: np.ndarray) -> dict[str, np.ndarray]:
        shares = weights / weights.sum(1, keepdims=True)
        mean_square = shares @ errors**2
        return {
            "r2": 1 - mean_square / (shares * _centred(rows.value, shares) ** 2).sum(1),
            "mae": shares @ np.abs(errors),
            "rmse": np.sqrt(mean_square),
            "pearson": _correlation(rows.value, predicted, shares),
            "spearman": _correlation(true_ranking.ranks(weights), predicted_ranking.ranks(weights), shares),
        }

    return compute


def _survival(rows: ScoredRows) -> Statistics:
    pairs = concordance(rows.value, rows.event, rows.scores[:, 0])

    def compute(weights: np.ndarray) -> dict[str, np.ndarray]:
        concordant, comparable = pairs(weights)
        of_events = weights[:, rows.event]
        return {"c_index": (of_events * concordant).sum(1) / (of_events * comparable).sum(1)}

    return compute


_STATISTICS: dict[Task, Callable[[ScoredRows], Statistics]] = {
    "classification": _classification,
    "ordinal": _ordinal,
    "regression": _regression,
    "survival": _survival,
}
