"""Cox regression on a few terms, with strata, Efron's rule for ties and standard errors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MOST_STEPS = 50
# A term that separates the patients has no finite coefficient, and creeps past this many SDs.
_ENDLESS_ERROR = 100
_RIDGE = 1e-9  # keeps the information invertible when terms are collinear or endless


class CoxFit(NamedTuple):
    """Each is [terms], and NaN for a term that the data cannot estimate."""

    coefficients: np.ndarray
    standard_errors: np.ndarray


class _Likelihood:
    def __init__(self, terms: np.ndarray, time: np.ndarray, event: np.ndarray) -> None:
        self._terms, self._event = terms, event
        moments, self._moment = np.unique(time, return_inverse=True)
        self._moment_count, self._moment_of_event = len(moments), np.sort(self._moment[event])
        # Of d events at one time, the k-th sees a risk set from which k/d of each of them has gone.
        earlier_ties = np.arange(event.sum()) - np.searchsorted(self._moment_of_event, self._moment_of_event)
        self._gone = earlier_ties / np.bincount(self._moment_of_event)[self._moment_of_event]

    def _at_risk(self, values: np.ndarray) -> np.ndarray:
        """[events, K]: the sum of values [rows, K] over each event's risk set."""
        leaving, dying = np.zeros((2, self._moment_count, values.shape[1]))
        np.add.at(leaving, self._moment, values)
        np.add.at(dying, self._moment[self._event], values[self._event])
        remaining = leaving[::-1].cumsum(0)[::-1]
        return remaining[self._moment_of_event] - self._gone[:, None] * dying[self._moment_of_event]

    def at(self, coefficients: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The log partial likelihood, its gradient, and the information matrix."""
        terms, event, risk = self._terms, self._event, self._terms @ coefficients
        risk -= risk.max()
        hazard = np.exp(risk)
        totals = self._at_risk(hazard[:, None])[:, 0] + np.finfo(float).tiny
        means = self._at_risk(hazard[:, None] * terms) / totals[:, None]
        exposure = np.bincount(self._moment_of_event, 1 / totals, self._moment_count).cumsum()
        spared = np.bincount(self._moment_of_event, self._gone / totals, self._moment_count)
        expected = hazard * (exposure[self._moment] - event * spared[self._moment])
        information = terms.T @ (expected[:, None] * terms) - means.T @ means + _RIDGE * np.eye(terms.shape[1])
        return risk[event].sum() - np.log(totals).sum(), terms.T @ (event - expected), information


def fit_cox(terms: np.ndarray, time: np.ndarray, event: np.ndarray, strata: Sequence[np.ndarray]) -> CoxFit:
    """`terms` is [rows, terms], and `event` a mask with some event. Rows are compared only within their stratum."""
    spread = np.where(terms.std(0) > 0, terms.std(0), 1)
    scaled = (terms - terms.mean(0)) / spread
    likelihoods = [_Likelihood(scaled[rows], time[rows], event[rows]) for rows in strata if event[rows].any()]

    def likelihood_at(coefficients: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        values, gradients, informations = zip(*(one.at(coefficients) for one in likelihoods), strict=True)
        return sum(values), np.sum(gradients, 0), np.sum(informations, 0)

    coefficients = np.zeros(terms.shape[1])
    value, gradient, information = likelihood_at(coefficients)
    for _ in range(_MOST_STEPS):
        step = np.linalg.solve(information, gradient)
        if not gradient @ step > 1e-12:
            break
        while not (tried := likelihood_at(coefficients + step))[0] >= value - 1e-9:
            step /= 2
        coefficients, (value, gradient, information) = coefficients + step, tried
    errors = np.sqrt(np.abs(np.diag(np.linalg.inv(information))))
    if_estimable = np.where(errors < _ENDLESS_ERROR, 1, np.nan)
    return CoxFit(if_estimable * coefficients / spread, if_estimable * errors / spread)
