"""Find pen strokes and printed marks."""

import numpy as np


def find_ink(balanced: np.ndarray, mpp: float) -> np.ndarray:
    """Return the pixels of black, blue or green ink in an image whose glass is white."""
    red, green, blue = np.moveaxis(balanced.astype(np.int16), 2, 0)
    return (balanced.max(axis=2) < 55) | (blue - red > 90) | (green - np.maximum(red, blue - 20) > 20)
