"""The patch grid, in true microns. No I/O."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from wsipipe.recipes import TilingRecipe

# Pixels may be this much coarser than asked for, so that a 0.253 µm scan is read at half scale for 0.5 µm.
DOWNSAMPLE_TOLERANCE = 1.1


class Footprint(NamedTuple):
    """A patch's side and the grid's step, in level-0 pixels. Both are multiples of `unit_px`."""

    size_px: int
    stride_px: int
    unit_px: int


def footprint(recipe: TilingRecipe, slide_mpp: float) -> Footprint:
    """Rounded to whole pixels of the scale at which patches are read, so that no read needs interpolation."""
    downsample = recipe.mpp / slide_mpp
    unit = 2 ** max(0, math.floor(math.log2(downsample * DOWNSAMPLE_TOLERANCE)))
    size, stride = (
        unit * max(1, round(side * downsample / unit)) for side in (recipe.size_px, recipe.size_px - recipe.overlap_px)
    )
    return Footprint(size, stride, unit)


def patches_on_tissue(
    mask: np.ndarray, origin_px: tuple[int, int], downsample: float, patch: Footprint, min_tissue: float
) -> np.ndarray:
    """Return int64 [N, 2] corners, row by row, of the patches that the mask covers to at least `min_tissue`.

    Mask pixel (0, 0) starts at `origin_px`, and each covers `downsample` level-0 pixels.
    """
    mask = mask.astype(np.uint8)
    summed = cv2.integral(mask)

    def edges(origin: int, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        corners = np.arange(origin - origin % patch.unit_px, origin + length * downsample, patch.stride_px, np.int64)
        starts = (corners - origin) / downsample
        return corners, starts.clip(0, length), (starts + patch.size_px / downsample).clip(0, length)

    def sum_between(table: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Differences along axis 0 of a running sum, interpolated so that partly covered pixels count in part."""

        def at(positions: np.ndarray) -> np.ndarray:
            whole = np.minimum(positions.astype(int), len(table) - 2)
            return table[whole] + (positions - whole)[:, None] * (table[whole + 1] - table[whole])

        return at(ends) - at(starts)

    xs, lefts, rights = edges(origin_px[0], mask.shape[1])
    ys, tops, bottoms = edges(origin_px[1], mask.shape[0])
    covered = sum_between(sum_between(summed, tops, bottoms).T, lefts, rights).T / (patch.size_px / downsample) ** 2
    rows, columns = np.nonzero(covered >= max(min_tissue - 1e-9, 1e-9))
    return np.column_stack([xs[columns], ys[rows]])
