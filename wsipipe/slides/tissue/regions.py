"""Between annotations and rasters: edit a tissue mask, export its outline, and score patches.

shapely is imported only where annotations are given, because the outline is exported for every slide.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np

from wsipipe.diagnoses import is_benign, is_tumour

if TYPE_CHECKING:
    from shapely import Geometry

    from wsipipe.slides.tissue.annotations import Annotation

TISSUE_CLASS = "Tissue"

_EXCLUDED = re.compile(
    r"(?<![a-z])(exclu(de|ded|sion)|ignored?|art[ei]fact|pen|ink|marker|fold|bubble|blur|blurred|blurry"
    r"|background|glass)s?(?![a-z])",
    re.IGNORECASE,
)
_CAMELYON_TUMOUR_GROUPS = ("_0", "_1")


def apply_regions(
    mask: np.ndarray, annotations: Sequence[Annotation], origin_px: tuple[int, int], downsample: float
) -> np.ndarray:
    """Replace the mask by `Tissue` areas, restrict it to other areas, and remove excluded ones."""
    tissue, excluded, others = _by_role(annotations)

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


def covered_share(annotations: Sequence[Annotation], coords: np.ndarray, patch_size_px: int) -> np.ndarray:
    """Return float32 [N]: the share of each patch, given by its top-left corner, that is annotated as tumour."""
    import shapely

    shares = np.zeros(len(coords), np.float32)

    def share_out(area: Geometry, patches: np.ndarray) -> None:
        # Halving the patches and clipping the area keeps each intersection small, however long the outline is.
        low, high = coords[patches].min(axis=0), coords[patches].max(axis=0) + patch_size_px
        window = shapely.box(*low, *high)
        area = area.intersection(window)
        if area.area == 0:
            return
        if area.area >= window.area:
            shares[patches] = 1
        elif len(patches) <= 64:
            boxes = shapely.box(*coords[patches].T, *(coords[patches] + patch_size_px).T)
            shares[patches] = shapely.area(shapely.intersection(area, boxes)) / patch_size_px**2
        else:
            for half in np.array_split(patches[np.argsort(coords[patches, np.argmax(high - low)])], 2):
                share_out(area, half)

    if len(coords):
        share_out(tumour_area(annotations), np.arange(len(coords)))
    return shares


def _by_role(annotations: Sequence[Annotation]) -> tuple[list[Annotation], list[Annotation], list[Annotation]]:
    tissue, excluded, others = [], [], []
    for area in annotations:
        if area.label.casefold() == TISSUE_CLASS.casefold():
            tissue.append(area)
        elif _EXCLUDED.search(area.label):
            excluded.append(area)
        else:
            others.append(area)
    return tissue, excluded, others


def tumour_area(annotations: Sequence[Annotation]) -> Geometry:
    """All that is annotated as tumour, less what is marked benign or excluded within it."""
    import shapely

    from wsipipe.slides.tissue.annotations import cut_holes

    _, excluded, others = _by_role(annotations)
    benign = [area.geometry for area in others if is_benign(area.label)]
    candidates = [area for area in others if not is_benign(area.label)]
    tumours = [
        area for area in candidates if is_tumour(area.label) or area.label in _CAMELYON_TUMOUR_GROUPS
    ] or candidates
    tumour = shapely.union_all([cut_holes(area.geometry, benign) for area in tumours])
    return tumour.difference(shapely.union_all([area.geometry for area in excluded]))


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
