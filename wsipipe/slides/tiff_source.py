"""OME-TIFF and the plain TIFFs that OpenSlide refuses."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
from defusedxml import ElementTree

from wsipipe.errors import SlideError
from wsipipe.slides.planes import DamagedRegionError, Level
from wsipipe.slides.resolution import MICRONS_PER_UNIT
from wsipipe.slides.source import CONVERT_HINT, Source, flatten_alpha, not_brightfield, padded_reader
from wsipipe.slides.tiff_file import TiffImage, truncated, whole_image

MAX_COMPRESSED_SEGMENT_PX = 100_000_000
_RAW_BAND_ROWS = 256


def require_rgb(path: Path, page: tifffile.TiffPage) -> None:
    colour = page.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)
    if not colour or page.samplesperpixel not in (3, 4) or page.dtype != np.uint8:
        raise not_brightfield(path, f"{page.bitspersample}-bit channels, {page.samplesperpixel} to a page")


def _crop_segments(image: TiffImage, rows: slice, columns: slice) -> np.ndarray:
    page, (tile_width, tile_height) = image.page, image.tile_px
    across, down = math.ceil(page.imagewidth / tile_width), math.ceil(page.imagelength / tile_height)
    planes, samples = page.shaped[0], page.shaped[-1]
    first_row, first_column = rows.start // tile_height, columns.start // tile_width
    row_count, count = (
        math.ceil(rows.stop / tile_height) - first_row,
        math.ceil(columns.stop / tile_width) - first_column,
    )
    canvas = np.full((row_count * tile_height, count * tile_width, planes * samples), 255, np.uint8)
    for plane, row in np.ndindex(planes, row_count):
        first = (plane * down + first_row + row) * across + first_column
        for i, data in enumerate(image.read_segments(first, count)):
            try:
                segment = page.decode(bytes(data) or None, first + i, jpegtables=page.jpegtables)[0]
            except (ValueError, RuntimeError) as error:
                raise DamagedRegionError(str(error)) from error
            if segment is not None:
                _, height, width, _ = segment.shape
                corner = canvas[row * tile_height :, i * tile_width :, plane * samples :]
                corner[:height, :width, :samples] = segment[0]
    corner = canvas[rows.start - first_row * tile_height :, columns.start - first_column * tile_width :]
    return flatten_alpha(corner[: rows.stop - rows.start, : columns.stop - columns.start])


def _crop_raw_rows(image: TiffImage, rows: slice, columns: slice) -> np.ndarray:
    planes, _, height, width, samples = image.page.shaped
    row_bytes, count = width * samples, rows.stop - rows.start
    starts = (int(image.offsets[0]) + (plane * height + rows.start) * row_bytes for plane in range(planes))
    bands = [np.frombuffer(image.read_bytes(start, count * row_bytes), np.uint8) for start in starts]
    return flatten_alpha(np.dstack([band.reshape(count, width, samples)[:, columns] for band in bands]))


def _ome_resolution(xml: str, series: int) -> tuple[tuple[float, float], float]:
    root = ElementTree.fromstring(xml)
    pixels = root.findall(".//{*}Pixels")[series]
    x, y = (
        float(pixels.get(f"PhysicalSize{axis}", 0))
        * MICRONS_PER_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
        for axis in "XY"
    )
    objective = root.find(".//{*}Objective")
    return (x, y or x), 0 if objective is None else float(objective.get("NominalMagnification", 0))


def _tag_resolution(page: tifffile.TiffPage) -> tuple[float, float] | None:
    x, y = page.resolution
    unit_um = MICRONS_PER_UNIT.get(tifffile.RESUNIT(page.resolutionunit).name.lower())
    return (unit_um / x, unit_um / y) if unit_um and x and y else None


def open_tiff_source(path: Path, tiff: tifffile.TiffFile) -> Source:
    # Label and macro photographs are smaller series of the same file.
    number, series = max(enumerate(tiff.series), key=lambda item: math.prod(item[1].keyframe.shaped[2:4]))
    require_rgb(path, series.keyframe)
    if any(offset >= tiff.filehandle.size for offset in series.keyframe.subifds or ()):
        raise truncated(path)
    images = [whole_image(path, level.keyframe) for level in series.levels]
    base = images[0].page
    if base.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise SlideError(f"{path} uses an unsupported TIFF compression ({base.compression}). {CONVERT_HINT}")
    levels, readers = [], []
    for image in images:
        width, height = image.page.imagewidth, image.page.imagelength
        raw = image.page.is_final and not image.page.is_tiled
        if not raw and math.prod(image.tile_px) > MAX_COMPRESSED_SEGMENT_PX:
            raise SlideError(f"{path} is compressed in pieces of over {MAX_COMPRESSED_SEGMENT_PX:,} px. {CONVERT_HINT}")
        downsample = (base.imagewidth / width + base.imagelength / height) / 2
        levels.append(Level(width, height, downsample, *((width, _RAW_BAND_ROWS) if raw else image.tile_px)))
        readers.append(padded_reader(width, height, partial(_crop_raw_rows if raw else _crop_segments, image)))
        _ = image.page.decode  # built on first use from the file, which is about to be closed
    mpp_xy, power = _ome_resolution(tiff.ome_metadata, number) if tiff.ome_metadata else ((0, 0), 0)
    profile = base.iccprofile
    return Source(
        scanner="ome-tiff" if tiff.is_ome else "tiff",
        levels=levels,
        readers=readers,
        mpp_xy=mpp_xy if mpp_xy[0] else _tag_resolution(base),
        objective_power=power,
        read_icc_profile=(lambda: profile) if profile else None,
        jpeg_images={index: image for index, image in enumerate(images) if image.has_plain_jpeg_tiles},
    )
