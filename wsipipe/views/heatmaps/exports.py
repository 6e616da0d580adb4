"""A heatmap for other programs: GeoJSON for QuPath, and OME-Zarr for image viewers."""

import math
from collections.abc import Mapping
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import zarr

from wsipipe.views.heatmaps.score_grid import ATTENTION_COLOURS, ScoreGrid, colours, ranks

_CHUNK_CELLS = 256
_SMALLEST_LEVEL_CELLS = 512
_CHANNEL_COLOURS = ("FFFF00", "00FF00", "FF0000", "00FFFF", "FF00FF", "FF8000", "0080FF")


def geojson(corners: np.ndarray, patch_px: int, attention: np.ndarray, measurements: Mapping[str, np.ndarray]) -> bytes:
    """One QuPath tile for each patch, coloured by the rank of its attention."""
    left, top, right, bottom = map(_numerals, np.hstack([corners, corners + patch_px]).T)
    outline = [left, top, right, top, right, bottom, left, bottom, left, top]
    colour = map(_numerals, colours(ranks(attention), ATTENTION_COLOURS)[:, :3].T)
    values = (_numerals(column.astype(float).round(4)) for column in measurements.values())
    template = (
        b'{"type":"Feature","geometry":{"type":"Polygon","coordinates":[[[\0,\0],[\0,\0],[\0,\0],[\0,\0],[\0,\0]]]},'
        b'"properties":{"objectType":"tile","color":[\0,\0,\0],"measurements":{'
        + b",".join(msgspec.json.encode(name) + b":\0" for name in measurements)
        + b"}}}"
    )
    # Column by column, this is nearly twice as quick as filling in the template patch by patch.
    first, *texts_after = map(repeat, template.split(b"\0"))
    columns = chain.from_iterable(zip([*outline, *colour, *values], texts_after, strict=True))
    features = map(b"".join, zip(first, *columns, strict=False))
    return b'{"type":"FeatureCollection","features":[\n' + b",\n".join(features) + b"\n]}"


def _numerals(values: np.ndarray) -> list[bytes]:
    return msgspec.json.encode(values.tolist())[1:-1].split(b",")


class _MapLevel(NamedTuple):
    """One resolution of the maps, at the cells that have a value."""

    shape: tuple[int, int]
    rows: np.ndarray  # [C]
    columns: np.ndarray  # [C]
    values: np.ndarray  # [channels, C]

    def halved(self) -> "_MapLevel":
        height, width = (-(-side // 2) for side in self.shape)
        cells, members = np.unique(self.rows // 2 * width + self.columns // 2, return_inverse=True)
        counts = np.bincount(members)
        means = np.stack([(np.bincount(members, channel) / counts).astype(np.float32) for channel in self.values])
        return _MapLevel((height, width), cells // width, cells % width, means)

    def write_to(self, array: zarr.Array) -> None:
        """Square by square, leaving out those without tissue."""
        squares = self.rows // _CHUNK_CELLS * self.shape[1] + self.columns // _CHUNK_CELLS
        order = np.argsort(squares)
        for members in np.split(order, np.flatnonzero(np.diff(squares[order])) + 1):
            rows, columns = self.rows[members], self.columns[members]
            top, left = (int(cells[0]) // _CHUNK_CELLS * _CHUNK_CELLS for cells in (rows, columns))
            height, width = min(_CHUNK_CELLS, self.shape[0] - top), min(_CHUNK_CELLS, self.shape[1] - left)
            square = np.full((len(self.values), height, width), np.nan, np.float32)
            square[:, rows - top, columns - left] = self.values[:, members]
            array[:, top : top + height, left : left + width] = square


def write_ome_zarr(
    folder: Path, name: str, grid: ScoreGrid, mpp: float, measurements: Mapping[str, np.ndarray]
) -> None:
    """OME-Zarr 0.5, with a float32 channel for each measurement and NaN off the tissue."""
    level_count = 1 + max(0, math.ceil(math.log2(max(grid.shape) / _SMALLEST_LEVEL_CELLS)))

    def dataset(level: int) -> dict[str, object]:
        cell_px = grid.cell_px << level
        x, y = ((origin + cell_px / 2) * mpp for origin in grid.origin_px)  # of the first cell's centre
        steps = [
            {"type": "scale", "scale": [1.0, cell_px * mpp, cell_px * mpp]},
            {"type": "translation", "translation": [0.0, y, x]},
        ]
        return {"path": str(level), "coordinateTransformations": steps}

    def channel(index: int, label: str) -> dict[str, object]:
        low, high = float(measurements[label].min()), float(measurements[label].max())
        window = {"min": low, "max": high, "start": low, "end": high}
        colour = _CHANNEL_COLOURS[index % len(_CHANNEL_COLOURS)]
        return {"label": label, "color": colour, "active": index == 0, "window": window}

    axes = [{"name": "c", "type": "channel"}, *({"name": axis, "type": "space", "unit": "micrometer"} for axis in "yx")]
    image = {"name": name, "axes": axes, "datasets": [dataset(level) for level in range(level_count)]}
    channels = [channel(index, label) for index, label in enumerate(measurements)]
    ome = {"version": "0.5", "multiscales": [image], "omero": {"channels": channels}}
    group = zarr.create_group(folder, zarr_format=3, attributes={"ome": ome})
    means = np.stack([grid.mean(values) for values in measurements.values()])
    level = _MapLevel(grid.shape, grid.cells // grid.shape[1], grid.cells % grid.shape[1], means)
    for number in range(level_count):
        level = level.halved() if number else level
        chunk = [min(side, _CHUNK_CELLS) for side in level.shape]
        array = group.create_array(
            str(number),
            shape=(len(measurements), *level.shape),
            dtype=np.float32,
            chunks=(1, *chunk),
            shards=(len(measurements), *chunk),
            fill_value=np.nan,
            dimension_names=("c", "y", "x"),
        )
        level.write_to(array)
