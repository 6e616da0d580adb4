"""A heatmap for other programs: GeoJSON for QuPath, and OME-Zarr for image viewers."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np
import zarr

from wsipipe.views.score_grid import ATTENTION_COLOURS, ScoreGrid, colours, ranks

_CHUNK_CELLS, _SHARD_CELLS = 512, 4096
_CHANNEL_COLOURS = ("FFFF00", "00FF00", "FF0000", "00FFFF", "FF00FF", "FF8000", "0080FF")


def geojson(corners: np.ndarray, patch_px: int, attention: np.ndarray, measurements: Mapping[str, np.ndarray]) -> bytes:
    """One QuPath tile for each patch, coloured by the rank of its attention."""
    table = np.column_stack(list(measurements.values())).astype(float).round(4).tolist()
    rows = np.column_stack([corners, corners + patch_px, colours(ranks(attention), ATTENTION_COLOURS)[:, :3]]).tolist()
    # Filling in a template is several times quicker than encoding a tree of small lists.
    names = [msgspec.json.encode(name).decode().replace("%", "%%") for name in measurements]
    template = (
        '{"type":"Feature","geometry":{"type":"Polygon","coordinates":[[[%d,%d],[%d,%d],[%d,%d],[%d,%d],[%d,%d]]]},'
        '"properties":{"objectType":"tile","color":[%d,%d,%d],"measurements":{'
        + ",".join(f"{name}:%r" for name in names)
        + "}}}"
    )
    features = (
        template % (left, top, right, top, right, bottom, left, bottom, left, top, *colour, *values)
        for (left, top, right, bottom, *colour), values in zip(rows, table, strict=True)
    )
    return ('{"type":"FeatureCollection","features":[\n' + ",\n".join(features) + "\n]}").encode()


def _halved(raster: np.ndarray) -> np.ndarray:
    channels, rows, columns = raster.shape
    even = np.pad(raster, ((0, 0), (0, rows % 2), (0, columns % 2)), constant_values=np.nan)
    blocks = even.reshape(channels, -1, 2, even.shape[2] // 2, 2)
    with np.errstate(invalid="ignore"):
        return np.nansum(blocks, (2, 4)) / np.isfinite(blocks).sum((2, 4), dtype=np.float32)


def write_ome_zarr(
    folder: Path, name: str, grid: ScoreGrid, mpp: float, measurements: Mapping[str, np.ndarray]
) -> None:
    """OME-Zarr 0.5, with a float32 channel for each measurement and NaN off the tissue."""
    levels = [np.stack([grid.mean(values) for values in measurements.values()])]
    while max(levels[-1].shape[1:]) > _CHUNK_CELLS:
        levels.append(_halved(levels[-1]))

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
    image = {"name": name, "axes": axes, "datasets": [dataset(level) for level in range(len(levels))]}
    channels = [channel(index, label) for index, label in enumerate(measurements)]
    ome = {"version": "0.5", "multiscales": [image], "omero": {"channels": channels}}
    group = zarr.create_group(folder, zarr_format=3, attributes={"ome": ome})
    for level, raster in enumerate(levels):
        chunk = [min(side, _CHUNK_CELLS) for side in raster.shape[1:]]
        shard = [min(-(-side // step) * step, _SHARD_CELLS) for side, step in zip(raster.shape[1:], chunk, strict=True)]
        group.create_array(
            str(level),
            data=raster,
            chunks=(1, *chunk),
            shards=(len(raster), *shard),
            fill_value=np.nan,
            dimension_names=("c", "y", "x"),
        )
