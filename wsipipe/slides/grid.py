"""The patch grid, in true microns. No I/O."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from wsipipe.recipes import TilingRecipe

# Pixels may be this much coarser than asked for, so that a 0.253 µm scan is read at half scale for 0.5 µm.
DOWNSAMPLE_TOLERANCE = 1.1
# Pathologists circle tumours, so a patch that shows ink would give the label away.
_MAX_INK = 0.02
_CELLS_IN_A_BAND = 1_000_000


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
    tissue: np.ndarray,
    ink: np.ndarray,
    origin_px: tuple[int, int],
    downsample: float,
    patch: Footprint,
    min_tissue: float,
    max_patches: float = math.inf,
) -> np.ndarray:
    """Return int64 [N, 2] corners, row by row, of patches with at least `min_tissue` of tissue and next to no ink.

    Mask pixel (0, 0) starts at `origin_px`, and each covers `downsample` level-0 pixels. The search stops soon after
    it has passed `max_patches`.
    """
    side = patch.size_px / downsample
    xs, ys = (
        np.arange(origin - origin % patch.unit_px, origin + length * downsample, patch.stride_px).astype(np.int64)
        for origin, length in zip(origin_px, tissue.shape[::-1], strict=True)
    )

    lefts, tops = (xs - origin_px[0]) / downsample, (ys - origin_px[1]) / downsample
    tissue_sums, ink_sums = (cv2.integral(mask.astype(np.uint8)) for mask in (tissue, ink))
    rows_in_band = max(1, _CELLS_IN_A_BAND // max(len(xs), tissue.shape[1]))
    bands, count = [np.empty((0, 2), np.int64)], 0
    for start in range(0, len(ys), rows_in_band):
        band = slice(start, start + rows_in_band)
        tissue_by_row = _window_sums(tissue_sums, tops[band], side)
        # Only columns that touch tissue are looked at, so the work follows the tissue and not the glass.
        near = np.flatnonzero(_window_sums(tissue_by_row.sum(0)[:, None], lefts, side) > 0)
        kept = _window_sums(tissue_by_row.T, lefts[near], side).T / side**2 >= max(min_tissue - 1e-9, 1e-6)
        if ink_sums[-1, -1]:
            kept &= _window_sums(_window_sums(ink_sums, tops[band], side).T, lefts[near], side).T / side**2 <= _MAX_INK
        rows, columns = np.nonzero(kept)
        bands.append(np.column_stack([xs[near[columns]], ys[band][rows]]))
        if (count := count + len(rows)) > max_patches:
            break
    return np.concatenate(bands)


def _window_sums(running: np.ndarray, starts: np.ndarray, length: float) -> np.ndarray:
    """Differences along axis 0 of a running sum, interpolated so that partly covered pixels count in part."""

    def at(positions: np.ndarray) -> np.ndarray:
        positions = positions.clip(0, len(running) - 1)
        whole = np.minimum(positions.astype(int), len(running) - 2)
        return running[whole] + (positions - whole)[:, None] * (running[whole + 1] - running[whole])

    return at(starts + length) - at(starts)
