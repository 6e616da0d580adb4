"""Untuned logistic, ridge and Cox regression on each bag's mean features."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.preprocessing import StandardScaler

from wsipipe.results import Task

_LOGISTIC_C = 0.03
_COX_RIDGE = 100
_RIDGES = np.logspace(-1, 5, 13)  # a number's best ridge varies too widely for one value


class LinearFit(NamedTuple):
    """Outputs are `(features - mean) @ weight.T + bias`: logits that weigh the classes equally, a value or a risk."""

    mean: np.ndarray  # [D]
    weight: np.ndarray  # [outputs, D]
    bias: np.ndarray  # [outputs]

    def outputs(self, means: np.ndarray) -> np.ndarray:
        """[bags, D] to [bags, outputs]."""
        return (means - self.mean) @ self.weight.T + self.bias


def fit_linear(means: np.ndarray, targets: np.ndarray, task: Task) -> LinearFit:
    """`targets` are class indices [bags], values [bags], or times and events [bags, 2]. Every class must occur."""
    scaler = StandardScaler()
    weight, bias = fit_centred(scaler.fit_transform(means.astype(float)), targets, task)
    return LinearFit(scaler.mean_, weight / scaler.scale_, bias)


def fit_centred(
    terms: np.ndarray, targets: np.ndarray, task: Task, penalty: float | None = None, counts: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The weight [outputs, D] and bias [outputs] of ridge regression, in which each row `counts` so much.

    The default `penalty` suits many features.
    """
    if task == "survival":
        counts = np.ones(len(terms)) if counts is None else counts
        return _cox(terms, targets[:, 0], targets[:, 1], counts, penalty or _COX_RIDGE)[None], np.zeros(1)
    if task == "regression":
        ridge = RidgeCV([penalty] if penalty else _RIDGES).fit(terms, targets[:, None], counts)
        return ridge.coef_.reshape(1, -1), np.ravel(ridge.intercept_)
    logistic = LogisticRegression(C=1 / penalty if penalty else _LOGISTIC_C, class_weight="balanced", max_iter=2000)
    weight, bias = logistic.fit(terms, targets, counts).coef_, logistic.intercept_
    if len(weight) == 1:  # of two classes, it gives the log-odds of the second
        return np.vstack([-weight, weight]) / 2, np.hstack([-bias, bias]) / 2
    return weight, bias


def _cox(features: np.ndarray, time: np.ndarray, event: np.ndarray, counts: np.ndarray, penalty: float) -> np.ndarray:
    """The weights [D] of ridge Cox regression, with Breslow's rule for ties."""
    _, moment = np.unique(time, return_inverse=True)
    event = event * counts
    events_at = np.bincount(moment, event)

    def loss(weight: np.ndarray) -> tuple[float, np.ndarray]:
        risk = features @ weight
        risk -= risk.max()
        hazard = counts * np.exp(risk)
        at_risk = np.bincount(moment, hazard)[::-1].cumsum()[::-1] + np.finfo(float).tiny
        expected_events = hazard * (events_at / at_risk).cumsum()[moment]
        value = events_at @ np.log(at_risk) - event @ risk + penalty * weight @ weight / 2
        return value, features.T @ (expected_events - event) + penalty * weight

    return minimize(loss, np.zeros(features.shape[1]), jac=True, method="L-BFGS-B").x
