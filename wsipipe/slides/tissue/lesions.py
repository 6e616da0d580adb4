"""Annotated tumour as separate lesions, by the rule of the CAMELYON16 challenge (Ehteshami Bejnordi et al., 2017)."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from wsipipe.slides.tissue.annotations import Annotation
from wsipipe.slides.tissue.regions import tumour_area

NO_LESION, ISOLATED_CELLS = -1, -2
_MARGIN_UM = 75 / 2  # so that tumour within five cells of other tumour is one lesion
_ISOLATED_CELLS_BELOW_UM = 200 + 2 * _MARGIN_UM


class Hits(NamedTuple):
    """How many lesions there are to find, and for each point its lesion from 0, NO_LESION or ISOLATED_CELLS."""

    lesion_count: int
    of_point: np.ndarray


def lesions_at(points_px: np.ndarray, annotations: Sequence[Annotation], mpp: float) -> Hits:
    """`points_px` is [N, 2], at level 0."""
    widened = shapely.get_parts(shapely.buffer(shapely.get_parts(tumour_area(annotations)), _MARGIN_UM / mpp))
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
