"""A plane is one pyramid level, reduced by a power of two, that is read in runs of neighbouring tiles."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from wsipipe.slides.formats.levels import DamagedRegionError, Level, RegionReader, Rgb

_MIN_BLOCK_PX = 240
_REGION_PX = 4096  # OpenSlide splits wider reads and rounds each piece's origin


class Run(NamedTuple):
    """Neighbouring tiles of one row, decoded."""

    pixels: np.ndarray  # [tile height, tiles, tile width, 3]
    damaged: np.ndarray  # [tiles], painted as background
    unscanned: np.ndarray  # [tiles], wholly or partly painted as background


class Plane:
    """All sizes are in the plane's own, reduced pixels."""

    def __init__(self, level: Level, reduction: int, tile_px: tuple[int, int], run_px: int, background: Rgb) -> None:
        self.reduction, self.background = reduction, background
        self.downsample = level.downsample * reduction
        # A last pixel that is partly outside the image would blend in the tile's padding, which may be black.
        self.width_px, self.height_px = max(1, level.width_px // reduction), max(1, level.height_px // reduction)
        self.tile_width_px, self.tile_height_px = (side // reduction for side in tile_px)
        self.max_run_tiles = max(1, run_px // max(tile_px))

    def read_run(self, row: int, column: int, count: int) -> Run:
        """Read `count` tiles of one tile row. Safe to call from many threads."""
        raise NotImplementedError

    def _blank_run(self, count: int) -> Run:
        pixels = np.empty((self.tile_height_px, count, self.tile_width_px, 3), np.uint8)
        pixels[:] = np.full((self.tile_width_px, 3), self.background, np.uint8)
        return Run(pixels, np.zeros(count, bool), np.zeros(count, bool))


class RegionPlane(Plane):
    """The general path: large regions from any reader, reduced by averaging as the JPEG decoder does."""

    def __init__(self, level: Level, reduction: int, read_region: RegionReader, background: Rgb) -> None:
        def whole_tiles_px(stored_px: int) -> int:
            return math.ceil(math.ceil(_MIN_BLOCK_PX / stored_px) * stored_px / reduction) * reduction

        self._block_px = whole_tiles_px(level.tile_width_px), whole_tiles_px(level.tile_height_px)
        self._read_region = read_region
        super().__init__(level, reduction, self._block_px, _REGION_PX, background)

    def read_run(self, row: int, column: int, count: int) -> Run:
        """Read `count` tiles of one row as one region or, if that is damaged, one by one."""
        try:
            return self._read(row, column, count)
        except DamagedRegionError:
            run = self._blank_run(count)
        for i in range(count):
            try:
                run.pixels[:, i : i + 1], _, run.unscanned[i : i + 1] = self._read(row, column + i, 1)
            except DamagedRegionError:
                run.damaged[i] = True
        return run

    def _read(self, row: int, column: int, count: int) -> Run:
        width, height = self._block_px
        pixels = self._read_region(column * width, row * height, count * width, height)
        if self.reduction > 1:
            pixels = cv2.resize(pixels, (count * self.tile_width_px, self.tile_height_px), interpolation=cv2.INTER_AREA)
        unscanned = np.zeros(pixels.shape[1], bool)
        if pixels.shape[2] == 4:
            # What lies past the image's edge is transparent too, but is no gap in the scan.
            rows, columns = (
                self.height_px - 1 - row * self.tile_height_px,
                self.width_px - 1 - column * self.tile_width_px,
            )
            unscanned[:columns] = pixels[:rows, :columns, 3].min(axis=0, initial=255) < 255
        tiles = onto_background(pixels, self.background).reshape(self.tile_height_px, count, self.tile_width_px, 3)
        return Run(tiles, np.zeros(count, bool), unscanned.reshape(count, -1).max(axis=1))


def onto_background(pixels: np.ndarray, background: Rgb) -> np.ndarray:
    """Return a reader's region as RGB."""
    if pixels.shape[2] == 3:
        return pixels
    rgb, alpha = cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGB), cv2.extractChannel(pixels, 3)
    if alpha.min() == 255:
        return rgb
    return cv2.add(rgb, cv2.merge([cv2.convertScaleAbs(255 - alpha, alpha=value / 255) for value in background]))
