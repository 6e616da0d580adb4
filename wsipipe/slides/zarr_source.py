"""OME-Zarr images, versions 0.4 and 0.5."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from wsipipe.errors import SlideError
from wsipipe.slides.planes import DamagedRegionError, Level
from wsipipe.slides.resolution import MICRONS_PER_UNIT
from wsipipe.slides.source import CONVERT_HINT, Source, not_brightfield, padded_reader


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


def _find_image(path: Path) -> tuple[Any, dict[str, Any]]:
    # bioformats2raw keeps the image one group down.
    for folder in (path, path / "0"):
        try:
            group = zarr.open_group(folder, mode="r")
        except (OSError, ValueError):
            continue
        attributes: dict[str, Any] = group.attrs.asdict()
        if multiscales := attributes.get("ome", attributes).get("multiscales"):
            return group, multiscales[0]
    raise SlideError(f"{path} is not an OME-Zarr image: it has no multiscales metadata. {CONVERT_HINT}")


def open_zarr_source(path: Path) -> Source:
    group, image = _find_image(path)
    axes = [axis["name"].lower() for axis in image["axes"]]
    arrays = [group[dataset["path"]] for dataset in image["datasets"]]
    channels = arrays[0].shape[axes.index("c")] if "c" in axes else 1
    if channels != 3 or arrays[0].dtype != np.uint8:
        raise not_brightfield(path, f"{channels} channel(s) of {arrays[0].dtype}")
    x, y = axes.index("x"), axes.index("y")
    levels, readers = [], []
    for array in arrays:
        width, height = array.shape[x], array.shape[y]
        downsample = (arrays[0].shape[x] / width + arrays[0].shape[y] / height) / 2
        levels.append(Level(width, height, downsample, array.chunks[x], array.chunks[y]))
        readers.append(padded_reader(width, height, partial(_crop, array, axes)))
    steps = (*image["datasets"][0]["coordinateTransformations"], *image.get("coordinateTransformations", ()))
    scale = np.prod([step["scale"] for step in steps if step["type"] == "scale"], axis=0)
    mpp_x, mpp_y = (float(scale[i]) * MICRONS_PER_UNIT.get(image["axes"][i].get("unit", ""), 0) for i in (x, y))
    return Source(scanner="ome-zarr", levels=levels, readers=readers, mpp_xy=(mpp_x, mpp_y))
