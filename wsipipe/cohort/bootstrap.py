"""Resamples patients. A resample is a row of weights, so that one array operation scores hundreds of them."""

from collections.abc import Callable

import numpy as np

from wsipipe.results import Estimate

RESAMPLES = 1000
_WEIGHTS_AT_ONCE = 200_000  # small enough to stay in the processor's cache

Statistics = Callable[[np.ndarray], dict[str, np.ndarray]]


def resample(statistics: Statistics, groups: np.ndarray, resamples: int = RESAMPLES) -> dict[str, np.ndarray]:
    """Apply `statistics` to weights [resamples, rows]. Entry 0 of each result is the sample itself."""
    groups = np.unique(groups, return_inverse=True)[1]
    count = groups.max() + 1
    rng = np.random.default_rng(0)
    step = max(1, _WEIGHTS_AT_ONCE // len(groups))
    with np.errstate(divide="ignore", invalid="ignore"):
        results = [statistics(np.ones((1, len(groups))))]
        for start in range(0, resamples, step):
            size = min(step, resamples - start)
            drawn = rng.integers(count, size=(size, count)) + np.arange(size)[:, None] * count
            times_drawn = np.bincount(drawn.ravel(), minlength=size * count).reshape(size, count)
            results.append(statistics(times_drawn.astype(float).take(groups, axis=1)))
    return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


def defined(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def estimate(values: np.ndarray) -> Estimate:
    """The percentile interval of a result of `resample`, if most resamples define it."""
    finite = values[1:][np.isfinite(values[1:])]
    if not np.isfinite(values[0]) or 2 * len(finite) < len(values):
        return Estimate(defined(values[0]))
    return Estimate(float(values[0]), *np.quantile(finite, [0.025, 0.975]).tolist())
