"""Operations on masks, which are uint8 [H, W] of 0 and 1."""

import cv2
import numpy as np


def spread(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    """The gap between each pixel's highest and lowest channel: 0 for any grey."""
    return cv2.max(cv2.max(red, green), blue) - cv2.min(cv2.min(red, green), blue)


def morph(image: np.ndarray, operation: int, width_um: float, mpp: float, *, square: bool = False) -> np.ndarray:
    """Apply a morphological operation with a disc, or with a square, which is much quicker when wide."""
    side_px = int(width_um / mpp + 0.01) | 1
    shape = cv2.MORPH_RECT if square else cv2.MORPH_ELLIPSE
    return cv2.morphologyEx(image, operation, cv2.getStructuringElement(shape, (side_px, side_px)))


def keep_parts(mask: np.ndarray, marked: np.ndarray, *, min_share: float = 0, min_px: float = 0) -> np.ndarray:
    """Keep the connected parts of a mask in which enough pixels are marked."""
    count, labels = cv2.connectedComponents(mask)
    inside = mask.view(bool)
    parts = labels[inside]
    hits = np.bincount(parts[marked.view(bool)[inside]], minlength=count)
    keep = hits >= np.maximum(min_px, min_share * np.bincount(parts, minlength=count))
    kept = np.zeros_like(mask)
    kept[inside] = keep[parts]
    return kept
