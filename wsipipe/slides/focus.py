"""Tell out-of-focus patches from sharp ones."""

import cv2
import numpy as np

# At 0.5 um per pixel, focused tissue scores about 4 to 10, and 2.4 after a Gaussian blur of 1 um.
MIN_SHARPNESS = 3.0

_REFERENCE_MPP = 0.5
_FINE_UM, _COARSE_UM = 0.4, 1.5


def sharpness(patches: np.ndarray, mpp: float) -> np.ndarray:
    """Score uint8 [N, S, S, 3] patches: fine detail over coarse detail, so that contrast cancels out."""
    return np.array([_detail_ratio(patch, mpp) for patch in patches], np.float32)


def _detail_ratio(patch: np.ndarray, mpp: float) -> float:
    grey: np.ndarray = cv2.cvtColor(patch, cv2.COLOR_RGB2GRAY).astype(np.float32)
    if mpp < _REFERENCE_MPP:
        side_px = max(1, round(len(grey) * mpp / _REFERENCE_MPP))
        grey, mpp = cv2.resize(grey, (side_px, side_px), interpolation=cv2.INTER_AREA), _REFERENCE_MPP
    fine, coarse = (
        cv2.norm(cv2.Laplacian(cv2.GaussianBlur(grey, (0, 0), sigma_um / mpp), cv2.CV_32F))
        for sigma_um in (_FINE_UM, _COARSE_UM)
    )
    return fine / max(coarse, 1.0)
