"""An evenly spread sample of a slide's patches, in square blocks, so that few stored tiles are decoded in vain."""

import math

import numpy as np

_FEWEST_BLOCKS = 25
_LARGEST_SIDE = 6  # in patches
_GRID_BITS = 21


def _along_a_z_curve(cells: np.ndarray) -> np.ndarray:
    """A number for each cell [N, 2]. Cells with near numbers lie near each other."""
    bits = np.arange(_GRID_BITS)
    interleaved = (cells[:, :, None] >> bits & 1) << (2 * bits + np.arange(2)[:, None])
    return interleaved.sum((1, 2))


def sample_in_blocks(coords: np.ndarray, stride_px: int, count: int) -> np.ndarray:
    """`count` of the grid's corners [N, 2], in their order. The same grid always gives the same ones.

    Each block is as likely as any other. All but one are whole.
    """
    if len(coords) <= count:
        return coords
    side = min(max(round(math.sqrt(count / _FEWEST_BLOCKS)), 1), _LARGEST_SIDE)
    cells = (coords - coords.min(0)) // (stride_px * side)
    _, block_of_patch, sizes = np.unique(_along_a_z_curve(cells), return_inverse=True, return_counts=True)
    rng = np.random.default_rng(len(coords))
    start, wanted = rng.random(), math.ceil(count / sizes.mean())
    while sizes[blocks := ((np.arange(wanted) + start) * len(sizes) / wanted).astype(int)].sum() < count:
        wanted += 1
    turn = np.full(len(sizes), len(sizes))
    turn[blocks] = rng.permutation(wanted)
    return coords[np.sort(np.argsort(turn[block_of_patch], kind="stable")[:count])]
