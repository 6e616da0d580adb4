"""OME-TIFF, and the plain TIFFs that OpenSlide refuses or would misread."""

import math
from pathlib import Path

import tifffile

from wsipipe.errors import SlideError
from wsipipe.slides.formats.levels import Level
from wsipipe.slides.formats.resolution import stated_resolution
from wsipipe.slides.formats.scenes import StoredImage, assign_roles, stack_scenes
from wsipipe.slides.formats.source import CONVERT_HINT, Source, other_planes, padded_reader
from wsipipe.slides.formats.tiff_file import (
    TiffImage,
    blank_index,
    has_mislabelled_jpeg,
    is_blank,
    truncated,
    whole_image,
)
from wsipipe.slides.formats.tiff_metadata import ImageMetadata, stated_by_ome, stated_by_page
from wsipipe.slides.formats.tiff_pixels import TiffPixels

Series = tifffile.TiffPageSeries


def open_tiff_source(path: Path, tiff: tifffile.TiffFile) -> Source:
    """The scenes of an open TIFF, as one slide. It stays readable after `tiff` is closed."""
    if is_blank(tiff.pages.first):
        raise blank_index(path)
    if tiff.is_imagej and tiff.pages.first.samplesperpixel > 1:
        # Bio-Formats writes an ImageJ header that miscounts pages in colour.
        tiff.is_imagej = False  # type: ignore[attr-defined]
    by_ome = stated_by_ome(tiff.ome_metadata) if tiff.ome_metadata else []
    stated, images = [], []
    for number, series in enumerate(tiff.series):
        by_page = stated_by_page(series.keyframe)
        own = by_ome[min(number, len(by_ome) - 1)] if by_ome and (series.kind == "ome" or not number) else by_page
        stated.append(own._replace(pixel_sizes=own.pixel_sizes + by_page.pixel_sizes))
        images.append(_describe(series, stated[-1], tiff))
    roles = assign_roles(images)
    scenes = []
    for number in roles.scenes:
        levels = list(tiff.series[number].levels)
        if number == roles.scenes[0] and len(levels) == 1:
            levels += sorted((tiff.series[other] for other in roles.reductions), key=lambda series: -series.size)
        scenes.append(_open_scene(path, levels, stated[number], roles.doubts))
    return stack_scenes(scenes)


def _describe(series: Series, stated: ImageMetadata, tiff: tifffile.TiffFile) -> StoredImage:
    page = series.keyframe
    # Outside OME-TIFF, a photograph is told by its flag, or by having strips where the scan has tiles.
    is_photograph = (
        page.is_reduced or is_blank(page) or (series.kind != "ome" and tiff.pages.first.is_tiled and not page.is_tiled)
    )
    mpp = stated_resolution(stated.pixel_sizes, None, "tiff", page.imagewidth).mpp
    return StoredImage("thumbnail" if is_photograph else series.name, (page.imagewidth, page.imagelength), mpp)


def _sizes_across_pages(level: Series, stated: ImageMetadata) -> dict[str, int]:
    """The axes along which pages follow each other, slowest first. C is there only if each page is one channel."""
    sizes = {axis: size for axis, size in zip(level.axes, level.shape, strict=True) if axis not in "YXS"}
    if level.keyframe.samplesperpixel > 1:
        return {axis: size for axis, size in sizes.items() if axis != "C"}
    # The usual libvips recipe does not say which page is which, and tifffile then sees a mere list of pages.
    return {"C": stated.channel_count} if list(sizes.values()) == [stated.channel_count] else sizes


def _pages_of_first_plane(path: Path, level: Series, stated: ImageMetadata) -> list[TiffImage]:
    """One page in colour, or one for each channel."""
    sizes = _sizes_across_pages(level, stated)
    pages_between = math.prod(list(sizes.values())[list(sizes).index("C") + 1 :]) if "C" in sizes else 1
    pages = [level[channel * pages_between] for channel in range(sizes.get("C", 1))]
    if any(page is None or page.parent is not level.parent for page in pages):
        raise SlideError(f"{path} is one part of an OME-TIFF that is spread over several files. {CONVERT_HINT}")
    return [whole_image(path, page) for page in pages if page is not None]


def _open_scene(path: Path, stored_levels: list[Series], stated: ImageMetadata, doubts: tuple[str, ...]) -> Source:
    base, tiff = stored_levels[0].keyframe, stored_levels[0].keyframe.parent
    if any(offset >= tiff.filehandle.size for offset in base.subifds or ()):
        raise truncated(path)
    pages = [_pages_of_first_plane(path, level, stated) for level in stored_levels]
    is_mislabelled = has_mislabelled_jpeg(base)
    jpeg_images = {index: images[0] for index, images in enumerate(pages) if images[0].has_plain_jpeg_tiles}
    pixels = [TiffPixels(images, stated.channel_order) for images in pages]
    is_ycbcr = pixels[0].holds_ycbcr()
    if is_ycbcr and base.compression == tifffile.COMPRESSION.JPEG_2000_LOSSY:
        del pixels[1:]  # libvips converts each smaller level to YCbCr once more, which destroys its colours
    levels = []
    for level in pixels:
        level.is_ycbcr = is_ycbcr
        width, height = level.size_px
        levels.append(Level(width, height, (base.imagewidth / width + base.imagelength / height) / 2, *level.block_px))
    plane_count = math.prod(size for axis, size in _sizes_across_pages(stored_levels[0], stated).items() if axis != "C")
    went_to_openslide = base.is_tiled and not (tiff.is_ome or base.subifds)
    profile = base.iccprofile
    return Source(
        scanner="ome-tiff" if tiff.is_ome else "tiff",
        levels=levels,
        readers=[padded_reader(*level.size_px, level.crop) for level in pixels],
        pixel_sizes=stated.pixel_sizes,
        objective_power=stated.objective_power,
        read_icc_profile=(lambda: profile) if profile else None,
        jpeg_images={} if is_mislabelled else jpeg_images,
        jpeg_2000_images={
            at: images[0] for at, images in enumerate(pages[: len(levels)]) if images[0].has_jpeg_2000_tiles
        },
        doubts=(*doubts, *other_planes(plane_count)),
        reading_version=2 if is_ycbcr or (is_mislabelled and went_to_openslide) else 1,
    )
