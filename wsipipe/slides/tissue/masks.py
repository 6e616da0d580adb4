"""Operations on images and on masks, which are uint8 [H, W] of 0 and 1."""

import math

import cv2
import numpy as np

_SAMPLE_PIXELS = 60_000


def shrink(image: np.ndarray, step: int) -> np.ndarray:
    """The mean of each square of `step` pixels a side."""
    padded = cv2.copyMakeBorder(image, 0, -image.shape[0] % step, 0, -image.shape[1] % step, cv2.BORDER_REPLICATE)
    return cv2.resize(padded, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)


def enlarge(image: np.ndarray, step: int, shape: tuple[int, ...], method: int = cv2.INTER_NEAREST) -> np.ndarray:
    """Undo `shrink` for an image of this height and width."""
    return cv2.resize(image, None, fx=step, fy=step, interpolation=method)[: shape[0], : shape[1]]


def sample(image: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """An evenly spread sample of the valid pixels."""
    stride = math.ceil(math.sqrt(valid.size / _SAMPLE_PIXELS))
    return image[::stride, ::stride][valid[::stride, ::stride]]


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
