"""Read areas drawn in QuPath (GeoJSON), ASAP (XML) or ImageScope (XML)."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import numpy as np
import shapely
from defusedxml.ElementTree import fromstring
from shapely import affinity

from wsipipe.errors import SlideError
from wsipipe.user_files import Watchdog, decode_text, regular_file_status

MAX_FILE_MB = 100
MAX_POINTS = 2_000_000
MAX_COORDINATE_PX = 1e8

_QUPATH_DETECTIONS = {"detection", "cell", "tile"}
_GEOJSON_WITHOUT_AREA = {"Point", "MultiPoint", "LineString", "MultiLineString"}
_ASAP_AREAS = {"polygon", "spline", "rectangle"}
_ASAP_HOLE_GROUPS = {"_2", "exclusion"}
_IMAGESCOPE_SHAPES = {"0": "polygon", "1": "rectangle", "2": "ellipse"}
_SPLINE_STEPS = 8


@dataclass(frozen=True)
class Annotation:
    """A valid polygon or multipolygon in level-0 pixels of the full canvas. The label may be empty."""

    label: str
    geometry: shapely.Geometry


def read_annotations(
    path: Path | str, bounds_origin_px: tuple[int, int], *, may_be_blank: bool = False
) -> list[Annotation]:
    """Return the file's areas with their holes cut out. Points and lines are left out."""
    path = Path(path)
    try:
        if Watchdog(path).read(lambda: regular_file_status(path)).st_size > MAX_FILE_MB * 1e6:
            raise ValueError(f"it is larger than {MAX_FILE_MB} MB")
        text = decode_text(Watchdog(path).read(path.read_bytes))[0].strip()
        if may_be_blank and not text:
            return []
        return [found for found in _parse(text, bounds_origin_px) if not found.geometry.is_empty]
    except (ValueError, ParseError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
        cause = "it is not text" if isinstance(error, UnicodeError) else cause
        raise SlideError(
            f"{path}: cannot read the annotations: {cause}. "
            "Export the annotations alone again, as QuPath GeoJSON, ASAP XML or ImageScope XML."
        ) from error


def cut_holes(shape: shapely.Geometry, holes: Sequence[shapely.Geometry]) -> shapely.Geometry:
    """Subtract the holes, except those around the whole shape: an island in a hole stays."""
    cutting = [hole for hole in holes if hole.intersects(shape) and not hole.contains_properly(shape)]
    return shape.difference(shapely.union_all(cutting)) if cutting else shape


def _parse(text: str, bounds_origin_px: tuple[int, int]) -> list[Annotation]:
    shapes = _Shapes()
    if text.startswith(("{", "[")):
        return [
            Annotation(label, affinity.translate(geometry, *bounds_origin_px))
            for label, geometry in _qupath(json.loads(text), shapes)
        ]
    if not text.startswith("<"):
        raise ValueError("it is neither JSON nor XML" if text else "it is empty")
    root = fromstring(text)
    if root.tag == "ASAP_Annotations":
        return _asap(root, shapes)
    if root.tag == "Annotations":
        return [found for layer in root.iterfind("Annotation") for found in _imagescope(layer, shapes)]
    raise ValueError(f"XML that starts with <{root.tag}> is not a known format")


class _Shapes:
    """Builds one file's polygons, and holds the file to the limit on points."""

    def __init__(self) -> None:
        self._count = 0

    def points(self, rows: Sequence[Sequence[Any]]) -> np.ndarray:
        self._count += len(rows)
        if self._count > MAX_POINTS:
            raise ValueError(f"it has more than {MAX_POINTS:,} points")
        points = np.array([(row[0], row[1]) for row in rows], np.float64).reshape(len(rows), 2)
        if not (np.abs(points) <= MAX_COORDINATE_PX).all():
            raise ValueError("a coordinate is not a position on a slide")
        # Fractions far below a pixel mean nothing, and can underflow in the geometry library.
        return points.round(4)

    def xml_points(self, vertices: list[Element]) -> np.ndarray:
        # ASAP writes decimal commas under some system languages.
        return self.points([[vertex.attrib[axis].replace(",", ".") for axis in "XY"] for vertex in vertices])


def _polygon(points: np.ndarray) -> shapely.Geometry:
    if len(points) < 3:
        return shapely.Polygon()
    return shapely.make_valid(shapely.Polygon(points), method="structure", keep_collapsed=False)


def _qupath(node: Any, shapes: _Shapes, label: str = "") -> Iterator[tuple[str, shapely.Geometry]]:
    if isinstance(node, list):
        for child in node:
            yield from _qupath(child, shapes, label)
        return
    if not isinstance(node, dict):
        raise ValueError(f"found {node!r:.40} in place of a GeoJSON object")
    match node["type"]:
        case "FeatureCollection":
            yield from _qupath(node["features"], shapes)
        case "GeometryCollection":
            yield from _qupath(node["geometries"], shapes, label)
        case "Feature":
            properties = node.get("properties") or {}
            if properties.get("objectType", properties.get("object_type")) not in _QUPATH_DETECTIONS:
                yield from _qupath(node["geometry"] or [], shapes, _qupath_label(properties))
        case "Polygon" | "MultiPolygon" as kind:
            for rings in [node["coordinates"]] if kind == "Polygon" else node["coordinates"]:
                shell, *holes = [_polygon(shapes.points(ring)) for ring in rings or [[]]]
                yield label, cut_holes(shell, holes)
        case kind if kind not in _GEOJSON_WITHOUT_AREA:
            raise ValueError(f"{kind!r:.40} is not a GeoJSON type")


def _qupath_label(properties: dict[str, Any]) -> str:
    classification = properties.get("classification") or ""
    if isinstance(classification, dict):
        classification = classification.get("name") or ": ".join(classification.get("names", []))
    return str(classification or properties.get("name") or "").strip()


def _asap(root: Element, shapes: _Shapes) -> list[Annotation]:
    areas, holes = [], []
    for element in root.iter("Annotation"):
        kind, group = element.attrib["Type"].lower(), element.get("PartOfGroup", "").strip()
        if kind not in _ASAP_AREAS:
            continue
        vertices = sorted(element.iter("Coordinate"), key=lambda vertex: int(vertex.get("Order", 0)))
        points = shapes.xml_points(vertices)
        shape = _polygon(_closed_spline(points) if kind == "spline" else points)
        if group.lower() in _ASAP_HOLE_GROUPS:
            holes.append(shape)
        else:
            areas.append(Annotation("" if group == "None" else group, shape))
    return _with_holes(areas, holes)


def _closed_spline(knots: np.ndarray) -> np.ndarray:
    """Sample the Catmull-Rom curve through the knots."""
    before, start, end, after = (np.roll(knots, shift, axis=0)[:, None] for shift in (1, 0, -1, -2))
    t = np.linspace(0, 1, _SPLINE_STEPS, endpoint=False)[:, None]
    chord = end - start
    bend = (1 - t) * ((end - before) / 2 - chord) - t * ((after - start) / 2 - chord)
    return (start + t * chord + t * (1 - t) * bend).reshape(-1, 2)


def _imagescope(layer: Element, shapes: _Shapes) -> list[Annotation]:
    areas, holes = [], []
    for region in layer.iter("Region"):
        code = region.get("Type", "0").lower()
        kind = _IMAGESCOPE_SHAPES.get(code, code)
        points = shapes.xml_points(region.findall("Vertices/*"))
        if kind not in _IMAGESCOPE_SHAPES.values() or len(points) < 2:
            continue
        if kind == "ellipse":
            angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
            radii = np.ptp(points, axis=0) / 2
            points = points.min(axis=0) + radii * (1 + np.column_stack([np.cos(angles), np.sin(angles)]))
        elif kind == "rectangle" and len(points) == 2:
            points = shapely.get_coordinates(shapely.box(*points.ravel()))
        if region.get("NegativeROA") == "1":
            holes.append(_polygon(points))
        else:
            label = region.get("Text", "").strip() or layer.get("Name", "").strip()
            areas.append(Annotation(label, _polygon(points)))
    return _with_holes(areas, holes)


def _with_holes(areas: list[Annotation], holes: list[shapely.Geometry]) -> list[Annotation]:
    """A hole that lies in no area still marks something to leave out."""
    loose = [hole for hole in holes if not any(hole.intersects(area.geometry) for area in areas)]
    return [Annotation(area.label, cut_holes(area.geometry, holes)) for area in areas] + [
        Annotation("Exclude", hole) for hole in loose
    ]
