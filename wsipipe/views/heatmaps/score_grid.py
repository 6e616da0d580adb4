"""Patch scores on a grid of cells, and their colours. Everything that shows a heatmap starts here."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from wsipipe.views.exhibits.palette import PATTERN_COLOURS

TOP_PATCHES = 8
_MAX_CELLS_ACROSS_PATCH = 8
_MAX_CELLS = 16_000_000
_WEAKEST_EVIDENCE_SCALE = 1e-6

_STEPS = np.arange(256, dtype=np.uint8)
ATTENTION_COLOURS = cv2.applyColorMap(_STEPS[None], cv2.COLORMAP_VIRIDIS)[0, :, ::-1].copy()
# Blue, white, red: the ends and middle of ColorBrewer's RdBu, which colour-blind readers can tell apart
_DIVERGING = np.array([(33, 102, 172), (146, 197, 222), (247, 247, 247), (244, 165, 130), (178, 24, 43)])
EVIDENCE_COLOURS = np.stack([np.interp(_STEPS, np.linspace(0, 255, 5), ramp) for ramp in _DIVERGING.T], 1).astype(
    np.uint8
)


def ranks(values: np.ndarray) -> np.ndarray:
    """From 0 to 1. Ties share their middle rank, so equal scores get one colour."""
    # scipy.stats.rankdata would add 0.46 s of imports to a heatmap of 1.8 s.
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return ((counts.cumsum() - counts / 2) / len(values))[inverse]


def top_rows(coords: np.ndarray, patch_px: int, values: np.ndarray, count: int = TOP_PATCHES) -> list[int]:
    """The patches with the highest values, less any that mostly repeats a better one."""
    left, chosen = np.argsort(-values, stable=True), list[int]()
    while len(left) and len(chosen) < count:
        chosen.append(int(left[0]))
        left = left[np.abs(coords[left] - coords[left[0]]).max(1) > patch_px / 2]
    return chosen


def evidence_limit(evidence: np.ndarray) -> float:
    """The size at which the colours end. One outlier must not wash out the rest."""
    return max(float(np.quantile(np.abs(evidence), 0.99)), _WEAKEST_EVIDENCE_SCALE)


def colours(shares: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """RGBA for shares from 0 to 1. NaN is transparent."""
    steps = np.rint(np.nan_to_num(shares).clip(0, 1) * 255).astype(np.uint8)
    return np.concatenate([palette[steps], np.where(np.isnan(shares), 0, 255).astype(np.uint8)[..., None]], -1)


class ScoreGrid(NamedTuple):
    """Cell (0, 0) starts at `origin_px`, less than a cell from the slide's corner. Sizes are in level-0 pixels.

    Only the cells under patches are held, so memory follows the tissue and not the slide.
    """

    origin_px: tuple[int, int]
    cell_px: int
    shape: tuple[int, int]
    # Their flat indices in `shape`, ascending [C]
    cells: np.ndarray
    # The cells under each patch, as positions in `cells` [N, cells of a patch]
    covered: np.ndarray

    def mean(self, values: np.ndarray) -> np.ndarray:
        """float32 [C]: the mean of the patches over each cell."""
        totals = np.bincount(self.covered.ravel(), np.repeat(values, self.covered.shape[1]))
        return (totals / np.bincount(self.covered.ravel())).astype(np.float32)

    def attention_colours(self, attention: np.ndarray) -> np.ndarray:
        """RGBA [C, 4] by the rank of attention [N]."""
        return colours(self.mean(ranks(attention)), ATTENTION_COLOURS)

    def evidence_colours(self, evidence: np.ndarray) -> np.ndarray:
        """RGBA [C, 4] of evidence [N]: blue against, white at 0, red for."""
        return colours(self.mean(evidence) / (2 * evidence_limit(evidence)) + 0.5, EVIDENCE_COLOURS)

    def pattern_colours(self, patterns: np.ndarray, only: int | None = None) -> np.ndarray:
        """RGBA [C, 4] of patterns [N]. Where patches overlap, the lowest number shows. With `only`, no other does."""
        of_cell = np.full(len(self.cells), len(PATTERN_COLOURS))
        shown = slice(None) if only is None else patterns == only
        np.minimum.at(of_cell, self.covered[shown], patterns[shown, None])
        palette = [(*bytes.fromhex(colour[1:]), 255) for colour in PATTERN_COLOURS]
        return np.array([*palette, (0, 0, 0, 0)], np.uint8)[of_cell]

    def picture(self, cell_colours: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """RGBA [len(rows), len(columns), 4] from RGBA [C, 4]. `rows` and `columns` ascend without repeats."""
        cell_rows, cell_columns = np.divmod(self.cells, self.shape[1])
        shown = np.isin(cell_rows, rows) & np.isin(cell_columns, columns)
        pixels = np.zeros((len(rows), len(columns), 4), np.uint8)
        pixels[rows.searchsorted(cell_rows[shown]), columns.searchsorted(cell_columns[shown])] = cell_colours[shown]
        return pixels


def score_grid(coords: np.ndarray, patch_px: int, slide_px: tuple[int, int]) -> ScoreGrid:
    """Cells divide patches exactly where these lie on a lattice. Others, like CLAM's, are placed to an eighth."""
    corner = coords.min(0)
    cell_px = int(np.gcd.reduce((coords - corner).ravel(), initial=patch_px))
    cell_px = max(
        cell_px, math.ceil(patch_px / _MAX_CELLS_ACROSS_PATCH), math.ceil(math.sqrt(math.prod(slide_px) / _MAX_CELLS))
    )
    origin = corner % cell_px - cell_px * (corner < 0)
    first, across = np.rint((coords - origin) / cell_px).astype(np.int64).clip(0), max(1, round(patch_px / cell_px))
    columns, rows = np.maximum(-((origin - slide_px) // cell_px), first.max(0) + across).tolist()
    within = (np.arange(across)[:, None] * columns + np.arange(across)).ravel()
    cells, covered = np.unique((first @ (1, columns))[:, None] + within, return_inverse=True)
    return ScoreGrid(tuple(origin.tolist()), cell_px, (rows, columns), cells, covered.reshape(len(coords), -1))
