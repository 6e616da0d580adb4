"""A pyramid level, and how its pixels are asked for."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Rgb = tuple[int, int, int]
WHITE: Rgb = (255, 255, 255)
# (x, y, width, height) in a level's own pixels -> [height, width, 3] RGB or [height, width, 4] premultiplied BGRA
RegionReader = Callable[[int, int, int, int], np.ndarray]


class DamagedRegionError(Exception):
    """Stored pixels cannot be decoded."""


@dataclass(frozen=True)
class Level:
    """One resolution of a pyramid. Each of its pixels covers `downsample` level-0 pixels a side."""

    width_px: int
    height_px: int
    downsample: float
    tile_width_px: int
    tile_height_px: int
