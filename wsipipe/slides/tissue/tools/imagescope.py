"""Aperio ImageScope's XML: layers of regions, either of which may hold the class."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from wsipipe.slides.tissue.classes import class_among
from wsipipe.slides.tissue.shapes import Annotation, PointReader, ellipse_outline, polygon, with_holes

# The other types are arrows, rulers and counted points.
_AREAS = {"0": "polygon", "1": "rectangle", "2": "ellipse"}
_RESULT_LAYER = "3"
_BLANK_ATTRIBUTE = "Description"


def read_imagescope(root: Element) -> list[Annotation]:
    """A layer of an algorithm's results repeats the regions that it ran on, without their classes, and is left out."""
    reader, layers = PointReader(), root.findall("Annotation")
    drawn = (layer for layer in layers if layer.get("Type") != _RESULT_LAYER and not layer.get("MacroName"))
    return [area for layer in drawn for area in _read_layer(layer, reader)]


def _read_layer(layer: Element, reader: PointReader) -> list[Annotation]:
    layer_names, areas, holes = [layer.get("Name", ""), *_attribute_texts(layer)], [], []
    for region in layer.iter("Region"):
        code = region.get("Type", "0").lower()
        kind = _AREAS.get(code, code)
        points = reader.from_attributes(region.findall("Vertices/*"))
        if kind not in _AREAS.values() or len(points) < 2:
            continue
        if kind == "ellipse":
            radii = np.ptp(points, axis=0) / 2
            points = ellipse_outline(points.min(axis=0) + radii, radii)
        elif kind == "rectangle" and len(points) == 2:
            points = shapely.get_coordinates(shapely.box(*points.ravel()))
        if region.get("NegativeROA") == "1":
            holes.append(polygon(points))
        else:
            label = class_among([region.get("Text", ""), *_attribute_texts(region), *layer_names])
            areas.append(Annotation(label, polygon(points)))
    return with_holes(areas, holes)


def _attribute_texts(element: Element) -> Iterator[str]:
    """A class may be an attribute's value, or the name of one that has none."""
    for attribute in element.iterfind("Attributes/Attribute"):
        name, value = attribute.get("Name", ""), attribute.get("Value", "").strip()
        is_own_name = name != _BLANK_ATTRIBUTE and not name.isdecimal()  # a region's are the numbers of columns
        yield value or (name if is_own_name else "")
