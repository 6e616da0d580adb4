"""Drawn areas, and the geometry that every tool's files need."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from wsipipe.slides.tissue.classes import EXCLUDED_CLASS

MAX_POINTS = 2_000_000
MAX_COORDINATE_PX = 1e8

_ELLIPSE_POINTS = 128


@dataclass(frozen=True)
class Annotation:
    """A valid polygon or multipolygon in level-0 pixels of the full canvas. The label may be empty."""

    label: str
    geometry: shapely.Geometry


class PointReader:
    """Reads one file's coordinates, and holds the file to the limit on points."""

    def __init__(self) -> None:
        self._count = 0

    def from_rows(self, rows: Sequence[Sequence[Any]]) -> np.ndarray:
        """[N, 2], from rows that start with x and y."""
        self._count += len(rows)
        if self._count > MAX_POINTS:
            raise ValueError(f"it has more than {MAX_POINTS:,} points")
        return np.array([(row[0], row[1]) for row in rows], np.float64).reshape(len(rows), 2)

    def from_attributes(self, vertices: list[Element]) -> np.ndarray:
        """[N, 2], from elements that have an X and a Y."""
        # ASAP writes decimal commas under some system languages.
        return self.from_rows([[vertex.attrib[axis].replace(",", ".") for axis in "XY"] for vertex in vertices])


def polygon(points_px: np.ndarray) -> shapely.Geometry:
    """The area inside an outline, which may cross itself. It is empty for fewer than three points."""
    if not (np.abs(points_px) <= MAX_COORDINATE_PX).all():
        raise ValueError("a coordinate is not a position on a slide")
    if len(points_px) < 3:
        return shapely.Polygon()
    # Fractions far below a pixel mean nothing, and can underflow in the geometry library.
    return shapely.make_valid(shapely.Polygon(points_px.round(4)), method="structure", keep_collapsed=False)


def ellipse_outline(centre: np.ndarray, radii: np.ndarray | float) -> np.ndarray:
    """Points [N, 2] around an upright ellipse."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS, endpoint=False)
    return centre + radii * np.column_stack([np.cos(angles), np.sin(angles)])


def cut_holes(shape: shapely.Geometry, holes: Sequence[shapely.Geometry]) -> shapely.Geometry:
    """Subtract the holes, except those around the whole shape: an island in a hole stays."""
    cutting = [hole for hole in holes if hole.intersects(shape) and not hole.contains_properly(shape)]
    return shape.difference(shapely.union_all(cutting)) if cutting else shape


def with_holes(areas: list[Annotation], holes: list[shapely.Geometry]) -> list[Annotation]:
    """The areas less the holes. A hole that lies in no area still marks something to leave out."""
    loose = [hole for hole in holes if not any(hole.intersects(area.geometry) for area in areas)]
    return [Annotation(area.label, cut_holes(area.geometry, holes)) for area in areas] + [
        Annotation(EXCLUDED_CLASS, hole) for hole in loose
    ]
