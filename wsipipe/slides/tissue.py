"""Find tissue on a slide's overview."""

from dataclasses import dataclass

import cv2
import numpy as np

from wsipipe.slides.ink import find_ink

VERSION = 1


@dataclass(frozen=True)
class Tissue:
    mask: np.ndarray
    ink: np.ndarray
    doubt: float
    doubts: tuple[str, ...]


def find_tissue(
    overview: np.ndarray, mpp: float, scanned: np.ndarray | None = None, *, keep_ink: bool = False
) -> Tissue:
    red, green, blue = cv2.split(overview)
    stained = (cv2.subtract(cv2.max(cv2.max(red, green), blue), cv2.min(cv2.min(red, green), blue)) > 5).view(np.uint8)
    side = round(100 / mpp) | 1
    mask = cv2.morphologyEx(stained, cv2.MORPH_CLOSE, np.ones((side, side), np.uint8)) > 0
    ink = np.zeros_like(mask) if keep_ink else find_ink(overview, mpp)
    mask &= ~ink if scanned is None else ~ink & scanned
    doubts = () if mask.mean() > 0.01 else ("very little tissue",)
    return Tissue(mask, ink, float(len(doubts)), doubts)
