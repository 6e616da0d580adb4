"""Tests of a model's main metric: against another model's on the same patients, and against chance."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from wsipipe.results import MAIN_METRIC, Cohort, Comparison, Estimate, HeldOut
from wsipipe.stats.bootstrap import resample
from wsipipe.stats.intervals import TAIL, Scale, chance_of, distance_to_clear_chance, fold_mean, scale_of
from wsipipe.stats.metrics import statistics_by_fold
from wsipipe.stats.scored_rows import by_patient, by_repeat


class Contender:
    """One model's metric in every fold and resample. Resamples are seeded, so models of one cohort share them."""

    def __init__(
        self,
        name: str,
        cohort: Cohort,
        held_out: Sequence[HeldOut],
        metric: str | None = None,
        *,
        by_patients: bool = False,
    ) -> None:
        task, repeats = cohort.target.task, by_repeat(cohort, held_out)
        if by_patients:
            repeats = [by_patient(cohort, rows)[0] for rows in repeats]
        self.name, self.metric = name, metric or MAIN_METRIC[task]
        self._tested, self._repeat_count = tested_bags(held_out), len(repeats)
        self._by_fold = resample(statistics_by_fold(task, repeats, self.metric), repeats[0].group)[self.metric]
        self._scale, self._chance = scale_of(task, self.metric, repeats[0]), chance_of(self.metric, repeats[0])
        self.estimate = fold_mean(self._by_fold, self._repeat_count, self._scale, self._chance)

    def has_folds_of(self, other: "Contender") -> bool:
        """Whether both tested the same bags together, however their folds are numbered."""
        return set(self._tested) == set(other._tested) and len(self._tested) == len(other._tested)

    def minus(self, other: "Contender") -> Comparison:
        """The mean difference, fold by fold. Where the folds differ, only the patients are paired."""
        with np.errstate(invalid="ignore"):
            if self._tested == other._tested:
                differences, repeat_count = self._by_fold - other._by_fold, self._repeat_count
            elif self.has_folds_of(other):
                counterparts = [other._tested.index(bags) for bags in self._tested]
                differences, repeat_count = self._by_fold - other._by_fold[:, counterparts], self._repeat_count
            else:
                differences, repeat_count = self._mean_of_folds() - other._mean_of_folds(), 1
        difference = fold_mean(differences, repeat_count, Scale(-1, 1, self._scale.unseen_share, (-np.inf, np.inf)))
        values = self.estimate.value, other.estimate.value
        return Comparison(other.name, self.metric, *values, difference, _p_value(difference))

    def _mean_of_folds(self) -> np.ndarray:
        is_defined = np.isfinite(self._by_fold[0])
        return self._by_fold[:, is_defined].sum(1, keepdims=True) / is_defined.sum()

    def p_against_chance(self) -> float | None:
        """Two-sided, and below 0.05 exactly when the interval leaves out chance."""
        if self._chance is None:
            return None
        plain = fold_mean(self._by_fold, self._repeat_count, self._scale)
        return _p_value(plain, self._chance, distance_to_clear_chance(self._by_fold, self._repeat_count))


def _p_value(estimate: Estimate, null: float = 0, least_reach: float = 0) -> float | None:
    """Two-sided, from the side of the interval that faces `null`."""
    if estimate.value is None or estimate.low is None or estimate.high is None:
        return None
    reach = max(abs(estimate.value - (estimate.low if estimate.value > null else estimate.high)), least_reach)
    return math.erfc(-NormalDist().inv_cdf(TAIL) * abs(estimate.value - null) / reach / math.sqrt(2))


def tested_bags(held_out: Sequence[HeldOut]) -> list[frozenset[str]]:
    """The bags of each fold, in order."""
    return [frozenset(part.bag_names) for part in sorted(held_out, key=lambda part: (part.repeat, part.fold))]


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Corrected for their number (Holm, 1979). An undefined one does not count."""
    ascending = sorted((p_value, index) for index, p_value in enumerate(p_values) if p_value is not None)
    corrected: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p_value, index) in enumerate(ascending):
        corrected[index] = highest = max(highest, min(1.0, (len(ascending) - rank) * p_value))
    return corrected
