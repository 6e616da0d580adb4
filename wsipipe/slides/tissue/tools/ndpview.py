"""Hamamatsu NDP.view's .ndpa: saved views, each with a title and a shape, in nanometres from the glass's centre."""

from collections.abc import Callable
from xml.etree.ElementTree import Element

import numpy as np

from wsipipe.slides.tissue.classes import class_among
from wsipipe.slides.tissue.shapes import Annotation, PointReader, ellipse_outline, polygon

# From points [N, 2] on the glass to level-0 pixels
PxFromNm = Callable[[np.ndarray], np.ndarray]

_UNIT = "nanometers"
# A line whose ends lie closer than this share of its length was drawn around something.
_MAX_GAP_SHARE = 0.1


def read_ndpview(root: Element, px_from_nm: PxFromNm) -> list[Annotation]:
    """Pins, arrows, rulers and open lines are left out."""
    reader, areas = PointReader(), []
    for view in root.iterfind("ndpviewstate"):
        if (unit := view.findtext("coordformat", _UNIT).strip()) != _UNIT:
            raise ValueError(f"its coordinates are in {unit!r:.40}, and not in {_UNIT}")
        for shape in view.iterfind("annotation"):
            if (outline_nm := _outline_nm(shape, reader)) is not None:
                label = class_among([view.findtext("title", ""), view.findtext("details", "")])
                areas.append(Annotation(label, polygon(px_from_nm(outline_nm))))
    return areas


def _outline_nm(shape: Element, reader: PointReader) -> np.ndarray | None:
    if shape.get("type") == "circle":
        return ellipse_outline(reader.from_rows([_position(shape)])[0], _number(shape, "radius"))
    if shape.get("type") != "freehand":  # a rectangle is a freehand shape of four points
        return None
    points = reader.from_rows([_position(point) for point in shape.iterfind("pointlist/point")])
    return points if shape.findtext("closed", "1").strip() != "0" or _ends_meet(points) else None


def _ends_meet(points: np.ndarray) -> bool:
    length = np.linalg.norm(np.diff(points, axis=0), axis=1).sum()
    return len(points) > 2 and bool(np.linalg.norm(points[0] - points[-1]) < _MAX_GAP_SHARE * length)


def _position(element: Element) -> tuple[float, float]:
    return _number(element, "x"), _number(element, "y")


def _number(element: Element, tag: str) -> float:
    if (text := element.findtext(tag)) is None:
        raise KeyError(tag)
    return float(text)
