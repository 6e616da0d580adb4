"""A reduced picture of any area of a slide, built window by window in bounded memory."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from wsipipe.slides.reading.windows import read_blocks
from wsipipe.slides.slide import Slide, resizer

_FINEST_TISSUE_MPP = 8.0
_MAX_TISSUE_PX = 3_500_000
_WINDOW_PX = 256
_MAX_READ_PX = 1024
_SIGN_PX = (32, 96)

Bounds = tuple[int, int, int, int]  # x, y, width and height in level-0 pixels


@dataclass(frozen=True)
class Overview:
    """A reduced picture. Pixel (0, 0) starts at `origin_px`, and each covers `downsample` level-0 pixels a side."""

    pixels: np.ndarray  # [H, W, 3] uint8
    scanned: np.ndarray  # [H, W] bool
    origin_px: tuple[int, int]
    downsample: float
    lost: np.ndarray  # [H, W] bool: tiles that are damaged at every level

    @property
    def damaged_share(self) -> float:
        """Of the picture."""
        return float(self.lost.mean())


def read_overview(slide: Slide, bounds_px: Bounds, downsample: float, threads: int) -> Overview:
    """Read an area at a whole multiple of a stored scale, near `downsample`."""
    x, y, width, height = bounds_px
    planes = slide.planes(downsample)
    plane = next(planes)
    factor = max(1, round(downsample / plane.downsample))
    downsample = plane.downsample * factor
    width, height = (max(1, math.ceil(side / downsample - 1e-6)) for side in (width, height))
    window = max(1, min(_WINDOW_PX, _MAX_READ_PX // factor, max(width, height)))
    rows, columns = math.ceil(height / window), math.ceil(width / window)
    pixels = np.empty((rows, window, columns, window, 3), np.uint8)
    scanned = np.ones(pixels.shape[:4], np.uint8)
    cells = np.indices((rows, columns)).reshape(2, -1).T
    while True:
        origins = np.rint((cells[:, ::-1] * window * downsample + (x, y)) / plane.downsample).astype(np.int64)
        reads = slide.plan_windows(plane, origins, round(window * downsample / plane.downsample), resizer(window))
        damaged = np.zeros(len(cells), bool)
        for block in read_blocks(reads, threads):
            damaged[block.indices] = block.damaged
            painted = block.damaged | block.unscanned
            for (row, column), picture, has_gaps in zip(cells[block.indices], block.pixels, painted, strict=True):
                pixels[row, :, column] = picture
                scanned[row, :, column] = (
                    cv2.inRange(picture, plane.background, plane.background) == 0 if has_gaps else 1
                )
        cells = cells[damaged]
        # A damaged overview tile would hide the tissue of many patches, so look again one level down.
        if not len(cells) or (finer := next(planes, None)) is None:
            break
        plane = finer
    scanned_area = scanned.reshape(rows * window, -1)[:height, :width].astype(bool)
    lost = np.zeros(scanned.shape, bool)
    lost[cells[:, 0], :, cells[:, 1]] = scanned[cells[:, 0], :, cells[:, 1]] == 0
    picture = np.ascontiguousarray(pixels.reshape(rows * window, -1, 3)[:height, :width])
    return Overview(picture, scanned_area, (x, y), downsample, lost.reshape(rows * window, -1)[:height, :width])


def read_tissue_overview(slide: Slide, mpp: float, threads: int) -> Overview:
    """The scanned area at the scale at which tissue is found. `mpp` is that of level 0."""
    downsample = max(_FINEST_TISSUE_MPP / mpp, math.sqrt(math.prod(slide.bounds_px[2:]) / _MAX_TISSUE_PX))
    return read_overview(slide, slide.bounds_px, downsample, threads)


def _damage_sign() -> np.ndarray:
    sign = np.full((*_SIGN_PX, 3), (255, 200, 0), np.uint8)
    return cv2.putText(sign, "damaged", (8, 21), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (0, 0, 0), 1, cv2.LINE_AA)


def read_region(slide: Slide, bounds_px: Bounds, downsample: float, threads: int) -> np.ndarray:
    """An area to look at, at exactly `downsample`. Damaged tiles are signed, or they would pass for glass."""
    overview = read_overview(slide, bounds_px, downsample, threads)
    if overview.damaged_share:
        rows, columns = np.nonzero(overview.lost)
        overview.pixels[rows, columns] = _damage_sign()[rows % _SIGN_PX[0], columns % _SIGN_PX[1]]
    size = [max(1, math.ceil(side / downsample - 1e-6)) for side in bounds_px[2:]]
    if (scale := overview.downsample / downsample) == 1:
        return overview.pixels
    shift = (scale - 1) / 2  # OpenCV maps pixel centres
    matrix = np.array([[scale, 0, shift], [0, scale, shift]])
    return cv2.warpAffine(overview.pixels, matrix, size, flags=cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
