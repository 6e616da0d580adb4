"""Slides that OpenSlide opens. It supplies all their metadata."""

import ctypes
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import openslide
from openslide import lowlevel

from wsipipe.slides.formats.levels import DamagedRegionError, Level
from wsipipe.slides.formats.refusals import refusal
from wsipipe.slides.formats.source import Source
from wsipipe.slides.formats.tiff_file import TiffImage
from wsipipe.slides.formats.tiff_metadata import ImageMetadata, stated_by_page
from wsipipe.user_files import changed_while_read

DIRECT_VENDORS = ("aperio", "generic-tiff", "philips")
LIBRARY_VERSION = openslide.__library_version__

_UNKNOWN_TILE_PX = 512
# OpenSlide has one kind of error for a failed read and for a damaged tile.
_DISK_ERROR = re.compile(
    r"I/O error|Input/output error|Stale file|Short read|Couldn't (open|seek)|Read error", re.IGNORECASE
)


class _Pixels:
    """Reads regions from many threads, and survives damaged tiles."""

    def __init__(self, path: Path, slide: openslide.OpenSlide) -> None:
        self._path, self._slide, self._downsamples = path, slide, slide.level_downsamples

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        pixels = np.empty((height, width, 4), np.uint8)
        scale = self._downsamples[level]
        # The C call fills our array. OpenSlide.read_region would copy it twice more under the interpreter lock.
        buffer = pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint32))
        arguments = (buffer, round(x * scale), round(y * scale), level, width, height)
        try:
            lowlevel._read_region(self._slide._osr, *arguments)
        except openslide.OpenSlideError:
            # An error poisons the handle for good, and may have been another thread's: retry on a private one.
            try:
                fresh = openslide.OpenSlide(self._path)
            except openslide.OpenSlideError as error:
                raise changed_while_read(self._path) from error
            try:
                lowlevel._read_region(fresh._osr, *arguments)
            except openslide.OpenSlideError as error:
                if _DISK_ERROR.search(str(error)):
                    raise OSError(str(error)) from error
                raise DamagedRegionError(str(error)) from error
            self._slide = fresh
        return pixels

    def read_icc_profile(self) -> bytes:
        profile = openslide.OpenSlide(self._path).color_profile
        return profile.tobytes() if profile else b""


def detect_vendor(path: Path) -> str | None:
    """OpenSlide's name for the format, or None if it knows none."""
    return openslide.OpenSlide.detect_format(path)


def _level_images(vendor: str, images: list[TiffImage], level_count: int) -> dict[int, TiffImage]:
    """Match TIFF pages to OpenSlide's levels."""
    tiled = [image for image in images if image.page.is_tiled]
    if vendor != "aperio":
        tiled = [image for image in tiled if image is images[0] or image.page.is_reduced]
    tiled.sort(key=lambda image: -image.width_px)
    if vendor not in DIRECT_VENDORS or len(tiled) != level_count:
        return {}
    if vendor == "aperio":
        # OpenSlide redraws coarse Aperio tiles that are missing, or that lie above missing ones.
        sparse = [index for index, image in enumerate(tiled) if not image.byte_counts.all()]
        tiled = tiled[: max(1, sparse[0])] if sparse else tiled
    return dict(enumerate(tiled))


def _px_from_nm(properties: Mapping[str, str], size_px: tuple[int, int]) -> Callable[[np.ndarray], np.ndarray] | None:
    """Hamamatsu's scanners state how far the centre of the image lies from that of the glass."""
    try:
        centre_nm = np.array([float(properties[f"hamamatsu.{axis}OffsetFromSlideCentre"]) for axis in "XY"])
        pixel_nm = np.array([1000 * float(properties[f"openslide.mpp-{axis}"]) for axis in "xy"])
    except (KeyError, ValueError):
        return None
    return lambda points_nm: (points_nm - centre_nm) / pixel_nm + np.divide(size_px, 2)


def open_openslide(path: Path, vendor: str, images: list[TiffImage]) -> Source:
    """`images` are the pages of a TIFF, whose JPEG tiles may then be read directly."""
    try:
        slide = openslide.OpenSlide(path)
    except openslide.OpenSlideError as error:
        raise refusal(path, vendor, str(error)) from error
    properties = dict(slide.properties)

    def number(name: str, default: float = 0) -> float:
        return float(properties.get(f"openslide.{name}", default))

    levels = [
        Level(
            *size,
            slide.level_downsamples[index],
            int(number(f"level[{index}].tile-width", _UNKNOWN_TILE_PX)),
            int(number(f"level[{index}].tile-height", _UNKNOWN_TILE_PX)),
        )
        for index, size in enumerate(slide.level_dimensions)
    ]
    x, y, width, height = (int(number(f"bounds-{name}")) for name in ("x", "y", "width", "height"))
    red, green, blue = bytes.fromhex(properties.get("openslide.background-color", "FFFFFF"))
    pixels, by_level = _Pixels(path, slide), _level_images(vendor, images, len(levels))
    # Other vendors' first page may be a photograph, with a resolution of its own.
    by_page = stated_by_page(images[0].page) if images and vendor in DIRECT_VENDORS else ImageMetadata([])
    return Source(
        scanner=vendor,
        levels=levels,
        readers=[partial(pixels.read, index) for index in range(len(levels))],
        pixel_sizes=[(number("mpp-x"), number("mpp-y", number("mpp-x"))), *by_page.pixel_sizes],
        objective_power=number("objective-power") or by_page.objective_power,
        bounds_px=(x, y, width, height) if width and height else None,
        px_from_nm=_px_from_nm(properties, slide.dimensions),
        # A dark fill colour would pass for tissue.
        background=(red, green, blue) if min(red, green, blue) > 127 else (255, 255, 255),
        read_icc_profile=pixels.read_icc_profile if number("icc-size") else None,
        jpeg_images={index: image for index, image in by_level.items() if image.has_plain_jpeg_tiles},
        jpeg_2000_images={index: image for index, image in by_level.items() if image.has_jpeg_2000_tiles},
    )
