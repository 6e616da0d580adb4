"""ASAP's XML, in which an outline's class is its group, and groups can lie in others."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element

import numpy as np

from wsipipe.slides.tissue.classes import class_among, class_in_lineage, is_unknown
from wsipipe.slides.tissue.shapes import Annotation, PointReader, polygon, with_holes

_AREAS = {"polygon", "spline", "rectangle"}
_HOLE_GROUPS = {"_2", "exclusion"}
_SPLINE_STEPS = 8


def read_asap(root: Element) -> list[Annotation]:
    """An outline's own name counts where no group gives it a meaning."""
    parents = {group.get("Name", "").strip(): _group_of(group) for group in root.iter("Group")}
    reader, areas, holes = PointReader(), [], []
    for element in root.iter("Annotation"):
        kind, groups = element.attrib["Type"].lower(), _lineage(_group_of(element), parents)
        if kind not in _AREAS:
            continue
        vertices = sorted(element.iter("Coordinate"), key=lambda vertex: int(vertex.get("Order", 0)))
        points = reader.from_attributes(vertices)
        shape = polygon(_closed_spline(points) if kind == "spline" else points)
        if any(group.lower() in _HOLE_GROUPS for group in groups):
            holes.append(shape)
        else:
            name = element.get("Name", "")
            areas.append(Annotation(class_among([class_in_lineage(groups), "" if is_unknown(name) else name]), shape))
    return with_holes(areas, holes)


def _group_of(element: Element) -> str:
    group = element.get("PartOfGroup", "").strip()
    return "" if group == "None" else group


def _lineage(group: str, parents: Mapping[str, str]) -> list[str]:
    """The group and those around it. Groups are known only by name, so two of one name can make a loop."""
    groups: list[str] = []
    while group and group not in groups:
        groups.append(group)
        group = parents.get(group, "")
    return groups


def _closed_spline(knots: np.ndarray) -> np.ndarray:
    """Sample the Catmull-Rom curve through the knots."""
    before, start, end, after = (np.roll(knots, shift, axis=0)[:, None] for shift in (1, 0, -1, -2))
    t = np.linspace(0, 1, _SPLINE_STEPS, endpoint=False)[:, None]
    chord = end - start
    bend = (1 - t) * ((end - before) / 2 - chord) - t * ((after - start) / 2 - chord)
    return (start + t * chord + t * (1 - t) * bend).reshape(-1, 2)
