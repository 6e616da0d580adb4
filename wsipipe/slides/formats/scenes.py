"""Files that hold several images: which are scanned areas of the glass, and how those become one slide."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from wsipipe.slides.formats.levels import Level, RegionReader
from wsipipe.slides.formats.source import Source

_PHOTOGRAPH = re.compile(r"(?<![a-z])(label|macro|overview|thumbnail|preview)( image)?$", re.IGNORECASE)
_LARGEST_PHOTOGRAPH_PX = 4000
_GAP_PX = 2048
_BLOCK_PX = 512


class StoredImage(NamedTuple):
    """One of a file's images: a scene, a reduced copy or a photograph."""

    name: str
    size_px: tuple[int, int]
    mpp: float | None


class Roles(NamedTuple):
    """Indices into a file's images. The first scene is the largest."""

    scenes: list[int]
    # Reduced copies of the first scene, as Bio-Formats writes a pyramid unless told otherwise
    reductions: list[int]
    doubts: tuple[str, ...]


def assign_roles(images: Sequence[StoredImage]) -> Roles:
    """A label can name the patient, so an image counts as a scene only when it plainly is one."""
    candidates = [index for index, image in enumerate(images) if not _PHOTOGRAPH.search(image.name)] or [0]
    first = max(candidates, key=lambda index: math.prod(images[index].size_px))
    main, roles, passed_over = images[first], Roles([first], [], ()), []
    for index in candidates:
        image = images[index]
        if index == first:
            continue
        same_scale = bool(main.mpp and image.mpp and math.isclose(main.mpp, image.mpp, rel_tol=0.01))
        is_reduction = any(_is_reduction(image, images[scene]) for scene in roles.scenes)
        if is_reduction and not same_scale:
            if _is_reduction(image, main):
                roles.reductions.append(index)
        elif not is_reduction and (same_scale or (not image.mpp and max(image.size_px) > _LARGEST_PHOTOGRAPH_PX)):
            roles.scenes.append(index)
        elif same_scale or max(image.size_px) > min(_LARGEST_PHOTOGRAPH_PX, max(main.size_px) / 2):
            passed_over.append("its other image of {} × {} px may be a scene, and was not read".format(*image.size_px))
    return roles._replace(doubts=tuple(passed_over[:1]))


def _is_reduction(image: StoredImage, of: StoredImage) -> bool:
    factor = round(of.size_px[0] / image.size_px[0])
    return factor > 1 and all(
        abs(large / factor - small) <= 2 for large, small in zip(of.size_px, image.size_px, strict=True)
    )


def stack_scenes(scenes: Sequence[Source]) -> Source:
    """One canvas with the first scene at its origin, and each of the others below the last."""
    if len(scenes) == 1:
        return scenes[0]
    sizes = np.array([(scene.levels[0].width_px, scene.levels[0].height_px) for scene in scenes])
    spans = (-(-sizes[:, 1] // _GAP_PX) + 1) * _GAP_PX
    tops = (spans.cumsum() - spans).tolist()
    width, height = int(sizes[:, 0].max()), tops[-1] + int(sizes[-1, 1])
    downsamples = sorted({round(level.downsample) for level in scenes[0].levels})
    starts = ", ".join(map(str, tops))
    return replace(
        scenes[0],
        levels=[Level(-(-width // step), -(-height // step), step, _BLOCK_PX, _BLOCK_PX) for step in downsamples],
        readers=[partial(_read_stacked, list(zip(scenes, tops, strict=True)), step) for step in downsamples],
        jpeg_images={},
        jpeg_2000_images={},
        doubts=(f"its {len(scenes)} scenes are stacked as one slide, starting at y = {starts}", *scenes[0].doubts),
        reading_version=2,
    )


def _read_stacked(
    placed: list[tuple[Source, int]], downsample: int, x: int, y: int, width: int, height: int
) -> np.ndarray:
    canvas = np.full((height, width, 3), 255, np.uint8)
    for scene, top_px in placed:
        level, read = _nearest_finer(scene, downsample)
        top, scale = top_px // downsample, downsample / level.downsample
        first_row, end_row = max(y, top), min(y + height, top + int(level.height_px / scale))
        end_column = min(x + width, int(level.width_px / scale))
        if first_row < end_row and x < end_column:
            size = (end_column - x, end_row - first_row)
            region = read(
                int(x * scale), int((first_row - top) * scale), *(max(1, round(side * scale)) for side in size)
            )
            canvas[first_row - y : end_row - y, : size[0]] = cv2.resize(region, size, interpolation=cv2.INTER_AREA)
    return canvas


def _nearest_finer(scene: Source, downsample: int) -> tuple[Level, RegionReader]:
    usable = [pair for pair in zip(scene.levels, scene.readers, strict=True) if round(pair[0].downsample) <= downsample]
    return usable[-1]
