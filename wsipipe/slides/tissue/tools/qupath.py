"""GeoJSON, plain or as any version of QuPath writes it."""

from collections.abc import Iterator
from typing import Any

from shapely import affinity

from wsipipe.slides.tissue.classes import EXCLUDED_CLASS, FIELD_CLASS, class_among, class_in_lineage
from wsipipe.slides.tissue.shapes import Annotation, PointReader, cut_holes, polygon

_NOT_DRAWN = {
    *("detection", "cell", "tile", "root"),
    *("PathDetectionObject", "PathCellObject", "PathTileObject", "PathRootObject"),
}
_TMA_CORES = {"tmaCore", "tma_core", "TMACoreObject"}
# After another class, these grade a stain: "Tumor: Negative" is tumour.
_INTENSITIES = {"Positive", "Negative", "1+", "2+", "3+"}
_WITHOUT_AREA = {"Point", "MultiPoint", "LineString", "MultiLineString"}


def read_qupath(document: Any, bounds_origin_px: tuple[int, int]) -> list[Annotation]:
    """The areas of every focal plane count, since all planes show the same tissue."""
    is_hierarchy = isinstance(document, dict) and "root" in document
    areas = _areas(document["root"] if is_hierarchy else document, PointReader())
    return [Annotation(area.label, affinity.translate(area.geometry, *bounds_origin_px)) for area in areas]


def _areas(node: Any, reader: PointReader, label: str = "") -> Iterator[Annotation]:
    if isinstance(node, list):
        for child in node:
            yield from _areas(child, reader, label)
        return
    if not isinstance(node, dict):
        raise ValueError(f"found {node!r:.40} in place of a GeoJSON object")
    match node["type"]:
        case "FeatureCollection":
            yield from _areas(node["features"], reader)
        case "GeometryCollection":
            yield from _areas(node["geometries"], reader, label)
        case "Feature":
            properties = node.get("properties") or {}
            if (kind := _kind(node, properties)) not in _NOT_DRAWN:
                yield from _areas(node["geometry"] or [], reader, _label(kind, properties))
            yield from _areas(_children(properties), reader)
        case "Polygon" | "MultiPolygon" as kind:
            for rings in [node["coordinates"]] if kind == "Polygon" else node["coordinates"]:
                shell, *holes = [polygon(reader.from_rows(ring)) for ring in rings or [[]]]
                yield Annotation(label, cut_holes(shell, holes))
        case kind if kind not in _WITHOUT_AREA:
            raise ValueError(f"{kind!r:.40} is not a GeoJSON type")


def _kind(feature: dict[str, Any], properties: dict[str, Any]) -> str:
    """It is `objectType` since 0.4, `object_type` in 0.3 and `id` before. QuPath also takes `type`."""
    stated = (*map(properties.get, ("objectType", "object_type", "type")), feature.get("id"))
    return str(next(filter(None, stated), ""))


def _children(properties: dict[str, Any]) -> list[dict[str, Any]]:
    """Other programs may list the ids of children under the same name."""
    listed = properties.get("childObjects") or properties.get("children")
    return [child for child in listed if isinstance(child, dict)] if isinstance(listed, list) else []


def _label(kind: str, properties: dict[str, Any]) -> str:
    base, *derived = _class_names(properties.get("classification")) or [""]
    lineage = [base, *(name for name in derived if name not in _INTENSITIES)][::-1]
    if kind in _TMA_CORES:  # its name is only its place in the grid
        return EXCLUDED_CLASS if properties.get("isMissing") else class_in_lineage(lineage) or FIELD_CLASS
    return class_in_lineage(lineage) or class_among([str(properties.get("name") or "")])


def _class_names(classification: Any) -> list[str]:
    """From the base class down. A derived class has `names` since 0.4, and a `parentClass` before."""
    if isinstance(classification, dict):
        own = classification.get("names") or classification.get("name")
        return _class_names(classification.get("parentClass")) + _class_names(own)
    if isinstance(classification, list):
        return [name for part in classification for name in _class_names(part)]
    return [name.strip() for name in str(classification).split(":")] if classification else []
