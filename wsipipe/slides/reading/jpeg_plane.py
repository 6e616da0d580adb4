"""The direct path: JPEG tiles read by offset and decoded at a reduced scale."""

import logging
import math
from collections.abc import Sequence

import numpy as np
import simplejpeg

from wsipipe.slides.formats.levels import DamagedRegionError, Level, RegionReader, Rgb
from wsipipe.slides.formats.tiff_file import TiffImage
from wsipipe.slides.reading.jpeg_stream import TileHeader
from wsipipe.slides.reading.planes import Plane, Run, onto_background

log = logging.getLogger(__name__)

_RUN_PX = 8192
_CHECKED_TILES = 3
_CHECK_MARGIN_PX = 2
# Above level 0 OpenSlide interpolates at a fraction of a pixel. Wrong colours or tiles differ by 30 or more.
_INTERPOLATION_ERROR = 8.0


class JpegPlane(Plane):
    """A level of JPEG tiles, which the decoder itself reduces by `reduction`."""

    def __init__(self, level: Level, reduction: int, image: TiffImage, background: Rgb) -> None:
        self._image = image
        self._tiles_across = math.ceil(image.width_px / image.tile_px[0])
        self._header: TileHeader | None = None
        super().__init__(level, reduction, image.tile_px, _RUN_PX, background)

    def read_run(self, row: int, column: int, count: int) -> Run:
        """Decode `count` tiles of one row together or, if that fails, one by one."""
        tiles = self._image.read_segments(row * self._tiles_across + column, count)
        try:
            return Run(self._decode(tiles).transpose(1, 0, 2, 3), np.zeros(count, bool), np.zeros(count, bool))
        except ValueError:
            run = self._blank_run(count)
        for i, tile in enumerate(tiles):
            run.unscanned[i] = not tile
            if tile:
                try:
                    run.pixels[:, i] = self._decode([tile])[0]
                except ValueError:
                    run.damaged[i] = True
        return run

    def _decode(self, tiles: Sequence[memoryview], into: np.ndarray | None = None) -> np.ndarray:
        """Return [tiles, height, width, 3], or raise ValueError if any tile is missing or damaged."""
        header = self._header_of(tiles[0])
        shape = (len(tiles), self.tile_height_px, self.tile_width_px, 3)
        if len(tiles) > 1 and not header.can_stack(tiles, self.reduction):
            pixels = np.empty(shape, np.uint8)
            for tile, slot in zip(tiles, pixels, strict=True):
                self._decode([tile], slot)
            return pixels
        return simplejpeg.decode_jpeg(
            header.stream(tiles),
            min_height=len(tiles) * self.tile_height_px,
            min_width=self.tile_width_px,
            fastdct=False,
            fastupsample=False,
            strict=True,
            buffer=into,
        ).reshape(shape)

    def _header_of(self, tile: memoryview) -> TileHeader:
        header = self._header
        if header is None or tile[: len(header.stored)].tobytes() != header.stored:
            header = TileHeader.parse(tile, self._image.jpeg_tables, self._image.rgb_coded)
            if header.size_px != self._image.tile_px:
                raise ValueError("the JPEG and the TIFF disagree on the tile size")
            self._header = header
        return header


def agrees_with_reference(level: Level, image: TiffImage, read_reference: RegionReader, background: Rgb) -> bool:
    """Compare the level's largest tiles, which hold tissue, with the general reader's pixels."""
    plane = JpegPlane(level, 1, image, background)
    tile_width, tile_height = image.tile_px
    exact = level.downsample == 1
    margin = 0 if exact else _CHECK_MARGIN_PX
    count = min(_CHECKED_TILES, len(image.byte_counts))
    compared = False
    for index in np.argpartition(image.byte_counts, -count)[-count:].tolist():
        row, column = divmod(index, plane._tiles_across)
        x, y = column * tile_width + margin, row * tile_height + margin
        width = min(tile_width - margin, level.width_px - x) - margin
        height = min(tile_height - margin, level.height_px - y) - margin
        if min(width, height) <= 0:
            continue
        try:
            expected = onto_background(read_reference(x, y, width, height), background)
        except DamagedRegionError:
            continue
        found = plane.read_run(row, column, 1).pixels[margin : margin + height, 0, margin : margin + width]
        if np.abs(found.astype(np.int16) - expected).mean() > (0 if exact else _INTERPOLATION_ERROR):
            return False
        compared = True
    if image.rgb_coded and plane._header and plane._header.has_jfif:
        log.warning("%s: the TIFF says RGB and its tiles say YCbCr. Check the preview's colours.", image.path)
    return compared
