"""Annotated tumour: its area, its share of each patch, and its separate lesions.

Lesions follow the rule of the CAMELYON16 challenge (Ehteshami Bejnordi et al., 2017).
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from wsipipe.diagnoses import is_benign
from wsipipe.slides.tissue.classes import is_excluded, is_unknown, names_tumour
from wsipipe.slides.tissue.shapes import Annotation, cut_holes

NO_LESION, ISOLATED_CELLS = -1, -2
_MARGIN_UM = 75 / 2  # so that tumour within five cells of other tumour is one lesion
_ISOLATED_CELLS_BELOW_UM = 200 + 2 * _MARGIN_UM


class Hits(NamedTuple):
    """How many lesions there are to find, and for each point its lesion from 0, NO_LESION or ISOLATED_CELLS."""

    lesion_count: int
    of_point: np.ndarray


def tumour_outlines(annotations: Sequence[Annotation], *, with_unnamed: bool) -> list[Annotation]:
    """The areas whose class names a tumour. `with_unnamed` adds all others that are not known to be something else."""
    return [area for area in annotations if names_tumour(area.label) or (with_unnamed and is_unknown(area.label))]


def tumour_area(annotations: Sequence[Annotation], *, with_unnamed: bool) -> shapely.Geometry:
    """All of the `tumour_outlines`, less what is marked benign or excluded within them."""
    excluded = [area.geometry for area in annotations if is_excluded(area.label)]
    benign = [area.geometry for area in annotations if is_benign(area.label)]
    outlines = tumour_outlines(annotations, with_unnamed=with_unnamed)
    tumour = shapely.union_all([cut_holes(area.geometry, benign) for area in outlines])
    return tumour.difference(shapely.union_all(excluded))


def covered_share(tumour: shapely.Geometry, coords: np.ndarray, patch_size_px: int) -> np.ndarray:
    """Return float32 [N]: the share of each patch, given by its top-left corner, that is tumour."""
    shares = np.zeros(len(coords), np.float32)

    def share_out(area: shapely.Geometry, patches: np.ndarray) -> None:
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
        share_out(tumour, np.arange(len(coords)))
    return shares


def lesions_at(points_px: np.ndarray, tumour: shapely.Geometry, mpp: float) -> Hits:
    """`points_px` is [N, 2], at level 0."""
    widened = shapely.get_parts(shapely.buffer(shapely.get_parts(tumour), _MARGIN_UM / mpp))
    merged = [part for part in shapely.get_parts(shapely.union_all(widened)) if not part.is_empty]
    filled = shapely.get_parts(shapely.union_all([shapely.Polygon(part.exterior) for part in merged]))
    counts = np.array([_major_axis(part) * mpp >= _ISOLATED_CELLS_BELOW_UM for part in filled], bool)
    numbers = np.where(counts, counts.cumsum() - 1, ISOLATED_CELLS)
    of_point = np.full(len(points_px), NO_LESION)
    point, part = shapely.STRtree(filled).query(shapely.points(points_px), predicate="intersects")
    of_point[point] = numbers[part]
    return Hits(int(counts.sum()), of_point)


def _major_axis(area: shapely.Polygon) -> float:
    """Of the ellipse with the same second moments."""
    outline = shapely.get_coordinates(area)
    moments = cv2.moments((outline - outline[0]).astype(np.float32))
    covariance = np.array([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]]) / moments["m00"]
    return float(4 * np.sqrt(np.linalg.eigvalsh(covariance)[-1]))
