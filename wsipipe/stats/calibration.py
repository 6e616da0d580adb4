"""Turns a model's logits into probabilities and decisions.

SciPy is imported on use, since a run with nothing to do must not wait for it.
"""

import numpy as np

from wsipipe.results import Calibration, Cohort, Fold

# Priors around "change nothing". They are narrow, because a validation set is small,
# and heavy-tailed (Student's t), so that a model that is far off is still corrected.
_LOG_SCALE_SD = 0.25
_SHIFT_SD = 0.15  # in units of the logits' typical size
_DEGREES_OF_FREEDOM = 3
_MOST_LOG_SCALE = 3
_ABOVE_TIES = 1e-9  # so that rounding cannot call a score positive that equals the threshold


def fit_calibration(
    val_logits: np.ndarray,
    cohort: Cohort,
    fold: Fold,
    unbalanced_train_logits: np.ndarray | None = None,
    scale_without_validation: float = 1.0,
) -> Calibration:
    """Fit a temperature and a shift to `val_logits` [len(fold.val), classes], then restore the classes' frequencies.

    Without validation bags, nothing is fitted, and the logits get the scale that is given.
    A model that did not weigh its classes equally has learnt those frequencies already, wholly or in part. Its logits
    for `fold.train` show how far, so that they are not counted twice.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    classes = val_logits.shape[1]
    known_labels = np.array([int(cohort.bags[index].value) for index in (*fold.train, *fold.val)])
    labels = known_labels[len(fold.train) :]
    shares = np.bincount(known_labels, minlength=classes) / len(known_labels)
    to_balanced = np.zeros(classes)
    if unbalanced_train_logits is not None:
        to_balanced = best_shift(np.vstack([unbalanced_train_logits, val_logits]), known_labels) - np.log(shares)
    if not fold.val:
        bias = scale_without_validation * to_balanced + np.log(shares)
        return Calibration(scale_without_validation, tuple(bias.tolist()), tuple(shares.tolist()))
    logits = val_logits + to_balanced
    logits -= logits.mean(1, keepdims=True)
    weights = 1 / np.bincount(labels)[labels]
    weights *= weights.sum() / (weights**2).sum()  # to the effective sample size
    size = float(np.sqrt((logits**2).mean()))

    def unpack(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scale = float(np.exp(parameters[0] * _LOG_SCALE_SD))
        return scale, scale * parameters[1:] * _SHIFT_SD * size

    def loss(parameters: np.ndarray) -> float:
        scale, bias = unpack(parameters)
        log_likelihood = log_softmax(scale * logits + bias, 1)[np.arange(len(labels)), labels]
        return float(_penalty(parameters) - weights @ log_likelihood)

    fit = minimize(loss, np.zeros(classes + 1), method="L-BFGS-B", bounds=[(-20, 20)] * (classes + 1))
    scale, bias = unpack(fit.x)
    return Calibration(scale, tuple((scale * to_balanced + bias + np.log(shares)).tolist()), tuple(shares.tolist()))


def _penalty(deviations: np.ndarray | float) -> float:
    """The priors' negative log, for parameters in units of their SD."""
    return float((_DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(np.square(deviations) / _DEGREES_OF_FREEDOM).sum())


def best_scale(logits: np.ndarray, labels: np.ndarray, shares: np.ndarray) -> float:
    """The factor under which held-out logits that weigh the classes equally best fit labels with these `shares`."""
    from scipy.optimize import minimize_scalar
    from scipy.special import log_softmax

    def loss(log_scale: float) -> float:
        log_likelihood = log_softmax(np.exp(log_scale) * logits + np.log(shares), 1)[np.arange(len(labels)), labels]
        return _penalty(log_scale / _LOG_SCALE_SD) - log_likelihood.sum()

    return float(np.exp(minimize_scalar(loss, bounds=(-_MOST_LOG_SCALE, _MOST_LOG_SCALE)).x))


def best_shift(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The shift [classes] under which the logits best fit the labels. It is near zero for a well-trained model."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    def loss(shift: np.ndarray) -> float:
        return float(shift @ shift / 2 - log_softmax(logits + shift, 1)[np.arange(len(labels)), labels].sum())

    return minimize(loss, np.zeros(logits.shape[1]), method="L-BFGS-B").x


def probabilities(logits: np.ndarray, calibration: Calibration) -> np.ndarray:
    """[..., classes] -> [..., classes]"""
    from scipy.special import softmax

    return softmax(calibration.scale * np.asarray(logits, dtype=float) + calibration.bias, -1)


def threshold_for(specificity: float, of_negatives: np.ndarray) -> float:
    """The probability that this share of new negatives should not exceed, going by these."""
    quantile = np.quantile(of_negatives, specificity, method="weibull")
    return float(np.clip(quantile * (1 + _ABOVE_TIES), _ABOVE_TIES, 1 - _ABOVE_TIES))
