"""OME-Zarr images, versions 0.4 and 0.5."""

import itertools
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from wsipipe.errors import SlideError
from wsipipe.slides.formats.levels import DamagedRegionError, Level
from wsipipe.slides.formats.resolution import PixelSize, microns_per
from wsipipe.slides.formats.scenes import StoredImage, assign_roles, stack_scenes
from wsipipe.slides.formats.source import CONVERT_HINT, Source, not_brightfield, other_planes, padded_reader


def _crop(array: zarr.Array, axes: list[str], rows: slice, columns: slice) -> np.ndarray:
    wanted = {"y": rows, "x": columns, "c": slice(None)}
    try:
        pixels = np.asarray(array[tuple(wanted.get(axis, 0) for axis in axes)])
    except (ValueError, RuntimeError) as error:
        raise DamagedRegionError(str(error)) from error
    kept = [axis for axis in axes if axis in wanted]
    pixels = np.dstack(list(pixels.transpose([kept.index(axis) for axis in "cyx"])))
    if array.fill_value == 0:  # chunks that were never written
        pixels[(pixels[..., 0] | pixels[..., 1] | pixels[..., 2]) == 0] = 255
    return pixels


def _image_in(folder: Path) -> tuple[Any, dict[str, Any]] | None:
    try:
        group = zarr.open_group(folder, mode="r")
    except (FileNotFoundError, ValueError):
        return None
    attributes: dict[str, Any] = group.attrs.asdict()
    multiscales = attributes.get("ome", attributes).get("multiscales")
    return (group, multiscales[0]) if multiscales else None


def open_zarr_source(path: Path) -> Source:
    """The scenes of an OME-Zarr folder, as one slide."""
    # bioformats2raw keeps a file's images one group down, numbered from 0.
    numbered = itertools.takewhile(bool, (_image_in(path / str(number)) for number in itertools.count()))
    found = [own] if (own := _image_in(path)) else list(filter(None, numbered))
    if not found:
        raise SlideError(f"{path} is not an OME-Zarr image: it has no multiscales metadata. {CONVERT_HINT}")
    if not all(isinstance(image.get("axes", [""])[0], dict) for _, image in found):
        raise SlideError(f"{path} is in a version of OME-Zarr before 0.4. {CONVERT_HINT}")
    roles = assign_roles([_describe(*image) for image in found])
    source = stack_scenes([_open_scene(path, *found[number], roles.doubts) for number in roles.scenes])
    return replace(source, reading_version=2) if roles.scenes[0] else source


def _axes(image: dict[str, Any]) -> list[str]:
    return [axis["name"].lower() for axis in image["axes"]]


def _describe(group: Any, image: dict[str, Any]) -> StoredImage:
    finest = group[image["datasets"][0]["path"]]
    sizes, pixel_size = dict(zip(_axes(image), finest.shape, strict=True)), _pixel_size(image)
    return StoredImage(image.get("name") or "", (sizes["x"], sizes["y"]), pixel_size[0] if pixel_size else None)


def _open_scene(path: Path, group: Any, image: dict[str, Any], doubts: tuple[str, ...]) -> Source:
    axes, arrays = _axes(image), [group[dataset["path"]] for dataset in image["datasets"]]
    channels = arrays[0].shape[axes.index("c")] if "c" in axes else 1
    if channels != 3 or arrays[0].dtype != np.uint8:
        raise not_brightfield(path, channels, 8 * arrays[0].dtype.itemsize)
    x, y = axes.index("x"), axes.index("y")
    levels, readers = [], []
    for array in arrays:
        width, height = array.shape[x], array.shape[y]
        downsample = (arrays[0].shape[x] / width + arrays[0].shape[y] / height) / 2
        levels.append(Level(width, height, downsample, array.chunks[x], array.chunks[y]))
        readers.append(padded_reader(width, height, partial(_crop, array, axes)))
    plane_count = math.prod(size for axis, size in zip(axes, arrays[0].shape, strict=True) if axis not in "cyx")
    pixel_sizes = list(filter(None, [_pixel_size(image)]))
    return Source("ome-zarr", levels, readers, pixel_sizes, doubts=(*doubts, *other_planes(plane_count)))


def _pixel_size(image: dict[str, Any]) -> PixelSize | None:
    x, y = map(_axes(image).index, "xy")
    steps = (*image["datasets"][0]["coordinateTransformations"], *image.get("coordinateTransformations", ()))
    scale = np.prod([step["scale"] for step in steps if step["type"] == "scale"], axis=0)
    mpp_x, mpp_y = (float(scale[i]) * microns_per(image["axes"][i].get("unit", "")) for i in (x, y))
    return (mpp_x, mpp_y) if mpp_x and mpp_y else None
