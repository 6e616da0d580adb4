"""JPEG 2000 tiles read by offset, and decoded without their finest wavelet level."""

import math

import cv2
import imagecodecs
import numpy as np

from wsipipe.slides.formats.levels import Level
from wsipipe.slides.formats.tiff_file import TiffImage
from wsipipe.slides.reading.jpeg2000_stream import halved
from wsipipe.slides.reading.planes import Plane, RegionPlane, Run

_RUN_PX = 4096
_CHECKED_TILES = 3
_ROUNDING_ERROR = 6.0  # in grey levels. Wrong colours or tiles differ by 30 or more.
# A wavelet's samples are sharper than means of pixels, and lie on the first of those pixels instead of between them.
# These filters, by whether it is reversible, are least-squares fits to those means on H&E.
_TO_MEANS = {False: np.array([-0.1, 0.91, 0.19], np.float32), True: np.array([-0.02, 0.77, 0.25], np.float32)}


class Jpeg2000Plane(Plane):
    """Close to `exact`, which also reads any tile that cannot be reduced."""

    def __init__(self, level: Level, image: TiffImage, exact: RegionPlane, is_ycbcr: bool) -> None:
        self._image, self._exact, self._is_ycbcr = image, exact, is_ycbcr
        self._tiles_across = math.ceil(image.width_px / image.tile_px[0])
        super().__init__(level, exact.reduction, image.tile_px, _RUN_PX, exact.background)

    def read_run(self, row: int, column: int, count: int) -> Run:
        """Decode `count` tiles of one row, one by one."""
        run = self._blank_run(count)
        for i, tile in enumerate(self._image.read_segments(row * self._tiles_across + column, count)):
            try:
                run.pixels[:, i] = self.decode(tile)
            except (ValueError, RuntimeError):
                run.pixels[:, i : i + 1], run.damaged[i : i + 1], run.unscanned[i : i + 1] = self._exact.read_run(
                    row, column + i, 1
                )
        return run

    def decode(self, tile: memoryview) -> np.ndarray:
        """RGB [height, width, 3]. Raises ValueError or RuntimeError if the tile cannot be reduced."""
        (stream, is_reversible), (width, height) = halved(bytes(tile)), self._image.tile_px
        pixels = imagecodecs.jpeg2k_decode(stream, numthreads=1)
        if (pixels.shape, pixels.dtype) != ((height // 2, width // 2, 3), np.uint8):
            raise ValueError("the codestream and the TIFF disagree on the tile")
        if self._is_ycbcr:
            pixels = cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
        kernel = _TO_MEANS[is_reversible]
        pixels = cv2.sepFilter2D(pixels, -1, kernel, kernel, borderType=cv2.BORDER_REPLICATE)
        return cv2.resize(pixels, (self.tile_width_px, self.tile_height_px), interpolation=cv2.INTER_AREA)


def holds_ycbcr(level: Level, image: TiffImage, exact: RegionPlane) -> bool | None:
    """Whether the tiles decode to YCbCr, by which reading of the largest ones agrees with `exact`. None if neither."""
    if (exact.tile_width_px * exact.reduction, exact.tile_height_px * exact.reduction) != image.tile_px:
        return None
    across, errors = math.ceil(image.width_px / image.tile_px[0]), np.zeros(2)
    for index in np.argsort(-image.byte_counts)[:_CHECKED_TILES].tolist():
        row, column = divmod(index, across)
        inside = np.s_[: exact.height_px - row * exact.tile_height_px, : exact.width_px - column * exact.tile_width_px]
        expected, (tile,) = exact.read_run(row, column, 1).pixels[:, 0], image.read_segments(index, 1)
        try:
            readings = [Jpeg2000Plane(level, image, exact, is_ycbcr).decode(tile) for is_ycbcr in (False, True)]
        except (ValueError, RuntimeError):
            return None
        if expected[inside].size:
            errors = np.maximum(errors, [cv2.absdiff(found[inside], expected[inside]).mean() for found in readings])
    return bool(errors.argmin()) if errors.any() and errors.min() < _ROUNDING_ERROR else None
