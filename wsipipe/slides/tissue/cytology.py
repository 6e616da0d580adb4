"""Finds single cells scattered over the glass, as on a smear, which are too small and far apart to count as tissue."""

import cv2
import numpy as np

from wsipipe.slides.tissue.masks import morph, spread

_MIN_CHROMA = 14  # noise and dust on the glass stay below it
_MIN_CELLS_PER_MM2 = 4
_NEIGHBOURHOOD_UM = 1500
_MIN_CELLS = 60
_MIN_SHARE_OF_STAIN = 0.05
# A cell in the corner of a 128 µm patch then still makes half of that patch tissue.
_CELL_RADIUS_UM = 120


def find_scattered_cells(balanced: np.ndarray, stained: np.ndarray, solid: np.ndarray, mpp: float) -> np.ndarray:
    """A mask of the areas around the cells. It is empty where they are mere crumbs beside a section.

    `balanced` is RGB with white glass. `stained` and `solid` are masks of all stain, and of the tissue found so far.
    """
    vivid = stained & (spread(*cv2.split(balanced)) >= _MIN_CHROMA)
    loose = vivid & (1 - solid)
    if np.count_nonzero(loose) <= _MIN_SHARE_OF_STAIN * np.count_nonzero(stained):
        return np.zeros_like(solid)
    centres = np.zeros(solid.shape, np.float32)
    columns, rows = np.rint(cv2.connectedComponentsWithStats(loose)[3][1:]).astype(int).T
    centres[rows, columns] = 1
    window_px = int(_NEIGHBOURHOOD_UM / mpp) | 1
    cells_per_mm2 = cv2.blur(centres, (window_px, window_px), borderType=cv2.BORDER_CONSTANT) * 1e6 / mpp**2
    cells = loose & (cells_per_mm2 >= _MIN_CELLS_PER_MM2)
    if centres[cells.view(bool)].sum() < _MIN_CELLS:
        return np.zeros_like(solid)
    return morph(cells, cv2.MORPH_DILATE, 2 * _CELL_RADIUS_UM, mpp)
