"""Features are stored as float16. This says which cannot be."""

import numpy as np

FLOAT16_MAX = float(np.finfo(np.float16).max)
# Below this, even values that are a sixteenth of the largest lose digits.
_LEAST_PEAK = 16 * float(np.finfo(np.float16).smallest_normal)

RESCALE = "Check the encoder's weights, or scale its output to about 1 in its forward method."


def peak_of(features: np.ndarray) -> float:
    """The largest magnitude, or NaN if any value is."""
    return max(float(features.max()), -float(features.min()))


def is_too_small(peak: float) -> bool:
    """Whether float16 would round features with this largest magnitude away."""
    return 0 < peak < _LEAST_PEAK


def float16_problem(peak: float) -> str | None:
    """What is wrong with features that have this largest magnitude, as the object of a sentence."""
    if not np.isfinite(peak):
        return "features that are not finite numbers"
    if peak > FLOAT16_MAX or is_too_small(peak):
        fate = "rounded away" if is_too_small(peak) else "not finite"
        return f"features up to {peak:.3g}, which float16 cannot hold: once stored, they are {fate}"
    return None
