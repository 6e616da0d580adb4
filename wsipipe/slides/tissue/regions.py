"""Between annotations and rasters: edit a tissue mask, and export its outline.

shapely is imported only where annotations are given, because the outline is exported for every slide.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np

from wsipipe.slides.tissue.classes import TISSUE_CLASS, is_excluded, is_tissue

if TYPE_CHECKING:
    from shapely import Geometry

    from wsipipe.slides.tissue.shapes import Annotation


def restricts_tissue(area: Annotation) -> bool:
    """Whether only what lies inside such areas is kept. The others correct the mask, or are left out of it."""
    return not (is_tissue(area.label) or is_excluded(area.label))


def apply_regions(
    mask: np.ndarray, annotations: Sequence[Annotation], origin_px: tuple[int, int], downsample: float
) -> np.ndarray:
    """Replace the mask by `Tissue` areas, restrict it to other areas, and remove excluded ones."""
    tissue = [area for area in annotations if is_tissue(area.label)]
    excluded = [area for area in annotations if is_excluded(area.label)]
    others = list(filter(restricts_tissue, annotations))

    def inside(areas: list[Annotation]) -> np.ndarray:
        return _rasterise([area.geometry for area in areas], mask.shape, origin_px, downsample)

    kept = inside(tissue) if tissue else mask.copy()
    if others:
        kept &= inside(others)
    if excluded:
        kept &= ~inside(excluded)
    return kept


def outline_geojson(
    mask: np.ndarray, origin_px: tuple[int, int], downsample: float, bounds_origin_px: tuple[int, int]
) -> bytes:
    """Trace the mask along its pixel edges, as QuPath annotations relative to the bounds origin."""
    offset = np.subtract(origin_px, bounds_origin_px)
    # Contours run through pixel centres. At twice the size, each of those names one corner of a mask pixel.
    doubled = cv2.resize(_without_corner_contacts(mask), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    polygons: dict[int, list[list[list[float]]]] = {}
    for index, contour in enumerate(contours):
        corners = (contour[:, 0] + 1) // 2
        corners = corners[(corners != np.roll(corners, 1, axis=0)).any(axis=1)]
        ring = (corners * downsample + offset).round(2).tolist()
        parent = int(hierarchy[0, index, 3])
        rings = polygons.setdefault(index if parent < 0 else parent, [])
        rings.insert(0 if parent < 0 else len(rings), [*ring, ring[0]])
    properties = {"objectType": "annotation", "classification": {"name": TISSUE_CLASS, "color": [0, 160, 80]}}
    features = [
        {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": rings}, "properties": properties}
        for rings in polygons.values()
    ]
    return json.dumps({"type": "FeatureCollection", "features": features}, separators=(",", ":")).encode()


def _rasterise(
    areas: list[Geometry], shape: tuple[int, ...], origin_px: tuple[int, int], downsample: float
) -> np.ndarray:
    """Mark pixels whose centre is in any area. cv2.fillPoly would add a rim, which grows with each round trip."""
    import shapely

    height, width = shape
    rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(areas)))
    points, ring = shapely.get_coordinates(rings, return_index=True)
    points = (points - origin_px) / downsample - 0.5
    is_edge = ring[:-1] == ring[1:]
    (x0, y0), (x1, y1) = points[:-1][is_edge].T, points[1:][is_edge].T
    first, stop = np.ceil(np.sort([y0, y1], axis=0)).clip(0, height).astype(int)
    # Each edge turns the winding number of every row that it crosses, from the crossing rightwards.
    crossed = stop - first
    edge = np.repeat(np.arange(len(crossed)), crossed)
    row = np.arange(len(edge)) + (stop - crossed.cumsum())[edge]
    x = x0[edge] + (row - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    turns = np.zeros((height, width + 1), np.int16)
    np.add.at(turns, (row, np.ceil(x).clip(0, width).astype(int)), np.sign(y1 - y0).astype(np.int16)[edge])
    return turns.cumsum(axis=1, dtype=np.int16)[:, :-1] != 0


def _without_corner_contacts(mask: np.ndarray) -> np.ndarray:
    """Join pixels that meet only at a corner, where an outline would touch itself and be invalid."""
    joined = mask.astype(np.uint8)
    upper_left, upper_right = joined[:-1, :-1], joined[:-1, 1:]
    lower_left, lower_right = joined[1:, :-1], joined[1:, 1:]
    while (contacts := (upper_left ^ upper_right) & (upper_left ^ lower_left) & (upper_right ^ lower_right)).any():
        upper_left |= contacts
        upper_right |= contacts
    return joined
