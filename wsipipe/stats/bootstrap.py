"""Resamples patients. A resample is a row of weights, so that one array operation scores hundreds of them."""

from collections.abc import Callable

import numpy as np

RESAMPLES = 1000
_WEIGHTS_AT_ONCE = 200_000  # small enough to stay in the processor's cache

Statistics = Callable[[np.ndarray], dict[str, np.ndarray]]


def resample(statistics: Statistics, groups: np.ndarray, resamples: int = RESAMPLES) -> dict[str, np.ndarray]:
    """Apply `statistics` to weights [resamples, rows]. Entry 0 of each result is the sample itself.

    This is the Bayesian bootstrap (Rubin, 1981). No weight is zero, so no resample leaves a small fold without a class.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    rng = np.random.default_rng(0)
    step = max(1, _WEIGHTS_AT_ONCE // len(groups))
    with np.errstate(divide="ignore", invalid="ignore"):
        results = [statistics(np.ones((1, len(groups))))]
        for start in range(0, resamples, step):
            weights = rng.standard_exponential((min(step, resamples - start), groups.max() + 1))
            results.append(statistics(weights.take(groups, axis=1)))
    return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


def defined(value: float) -> float | None:
    """None in place of NaN or infinity."""
    return float(value) if np.isfinite(value) else None
