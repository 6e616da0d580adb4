"""Reads many square windows of a plane in parallel, decoding each stored tile once."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from wsipipe.resources import run_ahead
from wsipipe.slides.reading.planes import Plane, Run

_BLOCK_BYTES = 6_000_000

Finish = Callable[[np.ndarray], np.ndarray]


class Block(NamedTuple):
    """Neighbouring windows of one row."""

    indices: np.ndarray  # [n], into the origins that were asked for
    pixels: np.ndarray  # [n, side, side, 3] uint8
    damaged: np.ndarray  # [n]
    unscanned: np.ndarray  # [n]
    cpu_s: float


class _SharedRun:
    """A run of tiles, decoded by the first block that needs it and freed with the last."""

    def __init__(self, plane: Plane, row: int, column: int, count: int) -> None:
        self.row, self.column, self.count = row, column, count
        self._plane, self._lock = plane, threading.Lock()
        self.decoded: Run | None = None

    def decode(self, *, wait: bool) -> None:
        """Without `wait`, leave it to a thread that is already at it."""
        if self._lock.acquire(blocking=wait):
            try:
                if self.decoded is None:
                    self.decoded = self._plane.read_run(self.row, self.column, self.count)
            finally:
                self._lock.release()


def _runs_of_row(plane: Plane, row: int, first_columns: np.ndarray, end_columns: np.ndarray) -> list[_SharedRun]:
    """Cover the union of the column ranges with runs."""
    length = end_columns.max() + 1
    wanted = np.cumsum(np.bincount(first_columns, minlength=length) - np.bincount(end_columns, minlength=length)) > 0
    edges = np.flatnonzero(np.diff(wanted, prepend=False)).reshape(-1, 2).tolist()
    limit = plane.max_run_tiles
    return [_SharedRun(plane, row, c, min(limit, end - c)) for start, end in edges for c in range(start, end, limit)]


def _cut(
    plane: Plane, runs: list[_SharedRun], indices: np.ndarray, xs: np.ndarray, y: int, side: int, finish: Finish | None
) -> Block:
    started_s = time.thread_time()
    tile_width, tile_height = plane.tile_width_px, plane.tile_height_px
    first_column, end_column = int(xs[0]) // tile_width, -(-(int(xs[-1]) + side) // tile_width)
    band = np.empty((side, end_column - first_column, tile_width, 3), np.uint8)
    flags = np.zeros((2, band.shape[1]), bool)
    for shared in runs:  # waiting for a neighbour before doing our own would put all threads in one queue
        shared.decode(wait=False)
    for shared in runs:
        shared.decode(wait=True)
        run, top = shared.decoded, shared.row * tile_height
        assert run
        y0, y1 = max(y, top), min(y + side, top + tile_height)
        c0, c1 = max(first_column, shared.column), min(end_column, shared.column + shared.count)
        here, there = slice(c0 - first_column, c1 - first_column), slice(c0 - shared.column, c1 - shared.column)
        band[y0 - y : y1 - y, here] = run.pixels[y0 - top : y1 - top, there]
        flags[:, here] |= (run.damaged[there], run.unscanned[there])
    left = first_column * tile_width
    flat = band.reshape(side, -1, 3)
    above, below, before, after = (max(0, edge) for edge in (-y, plane.height_px - y, -left, plane.width_px - left))
    for outside in (flat[:above], flat[below:], flat[:, :before], flat[:, after:]):
        if outside.size:
            outside[:] = np.full(outside.shape[1:], plane.background, np.uint8)
    starts, steps = (xs - left) * 3, set(np.diff(xs).tolist()) or {1}
    # Evenly spaced windows, which are the usual kind, need no copy.
    chosen = slice(starts[0], starts[-1] + 1, 3 * min(steps)) if len(steps) == 1 and min(steps) else starts
    windows = sliding_window_view(flat.reshape(side, -1), (side, side * 3))[0, chosen]
    pixels = windows.reshape(len(xs), side, side, 3)
    before_column = np.zeros((2, band.shape[1] + 1), int)
    np.cumsum(flags, axis=1, out=before_column[:, 1:])
    first_tiles, last_tiles = (xs - left) // tile_width, (xs - left + side - 1) // tile_width
    damaged, unscanned = before_column[:, last_tiles + 1] > before_column[:, first_tiles]
    pixels = finish(pixels) if finish else pixels
    return Block(indices, pixels, damaged, unscanned, time.thread_time() - started_s)


def plan_blocks(
    plane: Plane, origins_px: np.ndarray, side_px: int, finish: Finish | None = None
) -> Iterator[Callable[[], Block]]:
    """Yield one read a block, top to bottom as files are stored. Origins are (x, y) in the plane's pixels.

    Only tiles that a later window still needs are held: about one row, unless windows overlap.
    `finish` maps each block's pixels, in the read's thread.
    """
    if not len(origins_px):
        return
    order = np.lexsort(origins_px.T)
    xs, ys = np.ascontiguousarray(origins_px[order].T)
    tile_width, tile_height = plane.tile_width_px, plane.tile_height_px
    first_columns = np.clip(xs, 0, plane.width_px) // tile_width
    end_columns = -(-np.clip(xs + side_px, 0, plane.width_px) // tile_width)
    per_block = max(1, _BLOCK_BYTES // (3 * side_px**2))
    rows: dict[int, list[_SharedRun]] = {}
    start = 0
    while start < len(xs):
        y = int(ys[start])
        row_end = min(int(np.searchsorted(ys, y, "right")), start + per_block)
        end = start + int(np.searchsorted(xs[start:row_end], xs[start] + per_block * side_px))
        tile_rows = range(max(0, y) // tile_height, -(-min(y + side_px, plane.height_px) // tile_height))
        rows = {row: runs for row, runs in rows.items() if row >= tile_rows.start}
        for row in tile_rows:
            if row not in rows:
                over = slice(*np.searchsorted(ys, (row * tile_height - side_px + 1, (row + 1) * tile_height)))
                rows[row] = _runs_of_row(plane, row, first_columns[over], end_columns[over])
        first, last = int(xs[start]) // tile_width, (int(xs[end - 1]) + side_px - 1) // tile_width
        below = ys[np.searchsorted(ys, y, "right") :][:1].tolist() or [plane.height_px + tile_height]
        for row in range(tile_rows.start, min(tile_rows.stop, below[0] // tile_height)):  # no later window needs these
            rows[row] = [run for run in rows[row] if run.column + run.count > first]
        needed = [
            run for row in tile_rows for run in rows[row] if run.column <= last and run.column + run.count > first
        ]
        yield partial(_cut, plane, needed, order[start:end], xs[start:end], y, side_px, finish)
        start = end


def read_blocks(reads: Iterator[Callable[[], Block]], threads: int) -> Iterator[Block]:
    """Run the reads a bounded way ahead of the caller, and yield their blocks in order."""
    if threads == 1:
        yield from (read() for read in reads)
        return
    with ThreadPoolExecutor(threads) as pool:
        for future in run_ahead((pool.submit(read) for read in reads), 2 * threads):
            yield future.result()
