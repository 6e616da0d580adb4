"""Flags slides whose mean features lie far from those of the training slides."""

from collections.abc import Mapping, Sequence

import numpy as np

FALSE_ALARM_RATE = 0.01
_MAX_COMPONENTS = 16
_MAX_SLIDES = 2000
_FOLDS = 10


def fit_novelty(mean_features: np.ndarray, groups: Sequence[int]) -> dict[str, np.ndarray]:
    """A reference for `novelty`, as float32 arrays, from [slides, features] and each slide's `LabelledBag.group`.

    The threshold comes from distances of held-out patients, since a slide is always close to a fit that saw it.
    With fewer than two patients nothing is flagged.
    """
    kept = np.random.default_rng(0).permutation(len(mean_features))[:_MAX_SLIDES]
    features = np.asarray(mean_features)[kept].astype(np.float64)
    patients = np.unique(np.asarray(groups)[kept], return_inverse=True)[1]
    threshold = _threshold(features, patients) if patients.any() else np.inf
    reference = _fit(features) | {"threshold": np.array([threshold])}
    return {name: np.ascontiguousarray(array, dtype=np.float32) for name, array in reference.items()}


def _threshold(features: np.ndarray, patients: np.ndarray) -> float:
    from scipy.special import stdtrit  # applying a reference must not pay for this import

    distances = np.empty(len(features))
    for fold in np.unique(patients % _FOLDS):
        held_out = patients % _FOLDS == fold
        distances[held_out] = _distance(features[held_out], _fit(features[~held_out]))
    # Few patients cannot show their 99th percentile, so a log-normal prediction bound stands in for it.
    count = patients.max() + 1
    logs = np.log(np.maximum(distances, 1e-6))
    bound = np.exp(logs.mean() + stdtrit(count - 1, 1 - FALSE_ALARM_RATE) * logs.std(ddof=1) * np.sqrt(1 + 1 / count))
    percentile = np.quantile(distances, 1 - FALSE_ALARM_RATE, method="weibull")
    return float(percentile if count * FALSE_ALARM_RATE >= 2 else max(bound, percentile))


def novelty(mean_features: np.ndarray, reference: Mapping[str, np.ndarray]) -> np.ndarray:
    """[..., features] -> [...]. Above 1, the slide is unlike the training set."""
    return _distance(np.asarray(mean_features, dtype=np.float64), reference) / max(reference["threshold"][0], 1e-6)


def _fit(features: np.ndarray) -> dict[str, np.ndarray]:
    """Probabilistic PCA: a variance along each main axis, and one for all other directions."""
    from sklearn.utils.extmath import randomized_svd

    slides, width = features.shape
    centred = features - features.mean(0)
    count = min(_MAX_COMPONENTS, slides // 5, width // 2)
    axes = randomized_svd(centred, count, n_iter=2, random_state=0)[2] if count else np.empty((0, width))
    along = (centred @ axes.T).var(0)
    rest = max((centred.var(0).sum() - along.sum()) / (width - count), 1e-12)
    return {"mean": features.mean(0), "axes": axes, "variances": np.append(np.maximum(along, rest), rest)}


def _distance(features: np.ndarray, fit: Mapping[str, np.ndarray]) -> np.ndarray:
    centred = features - fit["mean"]
    along = centred @ fit["axes"].T
    rest = ((centred - along @ fit["axes"]) ** 2).sum(-1)
    return np.sqrt((along**2 / fit["variances"][:-1]).sum(-1) + rest / fit["variances"][-1])
