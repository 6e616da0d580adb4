"""Decodes any part of a TIFF's pages to RGB, with whichever codec tifffile has for them."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG

from wsipipe.errors import SlideError
from wsipipe.slides.formats.levels import DamagedRegionError
from wsipipe.slides.formats.source import CONVERT_HINT, flatten_alpha, not_brightfield
from wsipipe.slides.formats.tiff_file import TiffImage

MAX_COMPRESSED_SEGMENT_PX = 100_000_000
_RAW_BAND_ROWS = 256
_JPEG = (COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
# Under these codes and an RGB tag, Aperio and libvips mostly store YCbCr, and Bio-Formats stores RGB.
_AMBIGUOUS_JPEG_2000 = (COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.JPEG_2000_LOSSY)
_SUPPORTED_COLOURS = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.PALETTE)


class TiffPixels:
    """One pyramid level: a page in colour, or three pages of one channel each. Build it while the file is open."""

    def __init__(self, images: Sequence[TiffImage], channel_order: tuple[int, ...]) -> None:
        first, page = images[0], images[0].page
        _require_colour(first, len(images))
        self._images, self.size_px = images, (page.imagewidth, page.imagelength)
        self._is_raw = all(image.page.is_final and not image.page.is_tiled for image in images)
        self.block_px = (page.imagewidth, _RAW_BAND_ROWS) if self._is_raw else first.tile_px
        if not self._is_raw and math.prod(first.tile_px) > MAX_COMPRESSED_SEGMENT_PX:
            raise SlideError(
                f"{first.path} is compressed in pieces of over {MAX_COMPRESSED_SEGMENT_PX:,} px. {CONVERT_HINT}"
            )
        is_indexed = page.photometric == PHOTOMETRIC.PALETTE and len(images) == 1
        self._palette = _palette(first) if is_indexed else None
        self._channel_order = list(channel_order) if page.photometric == PHOTOMETRIC.MINISBLACK else None
        decodes_to_rgb = page.compression in _JPEG and page.planarconfig == PLANARCONFIG.CONTIG
        self._is_tagged_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and not decodes_to_rgb
        self.is_ycbcr = False
        for image in images:
            if self._is_tagged_ycbcr or page.planarconfig == PLANARCONFIG.SEPARATE:
                _decode_as_stored(image.page)
            _ = image.page.decode  # built on first use from the file, which is about to be closed

    def holds_ycbcr(self) -> bool:
        """Writers disagree on what the tags mean, so the pixels decide: a stain's chroma is flatter than its luma."""
        image = self._images[0]
        may_hold = self._is_tagged_ycbcr or image.page.compression in _AMBIGUOUS_JPEG_2000
        if not may_hold or image.page.samplesperpixel != 3 or "Bio-Formats" in image.page.software:
            return False
        if image.page.compression not in tifffile.TIFF.IMAGE_COMPRESSIONS:
            return True
        (width, height), (tile_width, tile_height) = self.size_px, image.tile_px
        across, down = math.ceil(width / tile_width), math.ceil(height / tile_height)
        for busiest in np.argsort(-image.byte_counts[: across * down])[:3].tolist():
            top, left = busiest // across * tile_height, busiest % across * tile_width
            try:
                stored = self._stored(
                    slice(top, min(top + tile_height, height)), slice(left, min(left + tile_width, width))
                )
            except DamagedRegionError:
                continue
            means, deviations = cv2.meanStdDev(np.ascontiguousarray(stored))
            return bool(abs(means[1, 0] - 128) < 35 and deviations[1, 0] < 0.7 * deviations[0, 0])
        return False

    def crop(self, rows: slice, columns: slice) -> np.ndarray:
        """uint8 RGB [rows, columns, 3], for slices that lie inside the level."""
        pixels = self._stored(rows, columns)
        if self._palette is not None:
            return self._palette[pixels[..., 0]]
        if self.is_ycbcr:
            return cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
        return pixels[..., self._channel_order] if self._channel_order else flatten_alpha(pixels)

    def _stored(self, rows: slice, columns: slice) -> np.ndarray:
        blank = (255, 128, 128) if self.is_ycbcr else (255,)
        parts = [
            _crop_raw_rows(image, rows, columns) if self._is_raw else _crop_segments(image, rows, columns, blank)
            for image in self._images
        ]
        return parts[0] if len(parts) == 1 else np.dstack(parts)


def _require_colour(image: TiffImage, page_count: int) -> None:
    page = image.page
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise SlideError(f"{image.path} uses an unsupported TIFF compression ({page.compression}). {CONVERT_HINT}")
    if page.photometric not in (*_SUPPORTED_COLOURS, PHOTOMETRIC.MINISWHITE):
        name = getattr(page.photometric, "name", page.photometric)
        raise SlideError(f"{image.path} is in an unsupported colour space ({name}). {CONVERT_HINT}")
    channels = page.samplesperpixel * page_count
    usable: dict[int, tuple[int, ...]] = {PHOTOMETRIC.RGB: (3, 4), PHOTOMETRIC.PALETTE: (1, 3)}
    if (
        page.photometric not in _SUPPORTED_COLOURS
        or channels not in usable.get(page.photometric, (3,))
        or page.dtype != np.uint8
    ):
        raise not_brightfield(image.path, channels, page.bitspersample)


def _palette(image: TiffImage) -> np.ndarray:
    table = np.asarray(image.page.colormap).T
    if not np.ptp(table, axis=1).any():
        raise not_brightfield(image.path, 1, 8)
    return (table >> 8 if table.max() > 255 else table).astype(np.uint8)


def _decode_as_stored(page: tifffile.TiffPage) -> None:
    """tifffile goes by the colour tag, and refuses Bio-Formats' separate planes of R, G and B for their YCbCr one."""
    if page.subsampling in (None, (1, 1)) or page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS:
        page.photometric, page.subsampling = PHOTOMETRIC.MINISBLACK, None


def _crop_segments(image: TiffImage, rows: slice, columns: slice, blank: tuple[int, ...]) -> np.ndarray:
    page, (tile_width, tile_height) = image.page, image.tile_px
    across, down = math.ceil(page.imagewidth / tile_width), math.ceil(page.imagelength / tile_height)
    planes, samples = page.shaped[0], page.shaped[-1]
    first_row, first_column = rows.start // tile_height, columns.start // tile_width
    row_count = math.ceil(rows.stop / tile_height) - first_row
    count = math.ceil(columns.stop / tile_width) - first_column
    canvas = np.full((row_count * tile_height, count * tile_width, planes * samples), blank, np.uint8)
    for plane, row in np.ndindex(planes, row_count):
        first = (plane * down + first_row + row) * across + first_column
        for i, data in enumerate(image.read_segments(first, count)):
            try:
                segment = page.decode(bytes(data) or None, first + i, jpegtables=page.jpegtables)[0]
            except NotImplementedError as error:
                raise SlideError(f"{image.path} is an unsupported kind of TIFF ({error}). {CONVERT_HINT}") from error
            except (ValueError, RuntimeError) as error:
                raise DamagedRegionError(str(error)) from error
            if segment is not None:
                _, height, width, _ = segment.shape
                corner = canvas[row * tile_height :, i * tile_width :, plane * samples :]
                corner[:height, :width, :samples] = segment[0]
    corner = canvas[rows.start - first_row * tile_height :, columns.start - first_column * tile_width :]
    return corner[: rows.stop - rows.start, : columns.stop - columns.start]


def _crop_raw_rows(image: TiffImage, rows: slice, columns: slice) -> np.ndarray:
    planes, _, height, width, samples = image.page.shaped
    row_bytes, count = width * samples, rows.stop - rows.start
    starts = (int(image.offsets[0]) + (plane * height + rows.start) * row_bytes for plane in range(planes))
    bands = [np.frombuffer(image.read_bytes(start, count * row_bytes), np.uint8) for start in starts]
    return np.dstack([band.reshape(count, width, samples)[:, columns] for band in bands])
