"""Turns evidence into point detections, and scores those of many slides against the annotated lesions."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wsipipe.diagnoses import is_benign
from wsipipe.results import LabelledBag, Maps, Target, counted
from wsipipe.slides.tissue.lesions import ISOLATED_CELLS, NO_LESION, lesions_at
from wsipipe.stats.froc import FALSE_PER_SLIDE, SlideDetections, froc, local_maxima
from wsipipe.steps.inference.placement import Placement
from wsipipe.views.exhibits.digits import estimate_text
from wsipipe.views.exhibits.table import Entry, Table
from wsipipe.views.tables import Row, csv_text
from wsipipe.workspace.arrays import read_arrays
from wsipipe.workspace.files import remove, write_bytes
from wsipipe.workspace.predictions import DETECTIONS_FILE, HeatmapHeader
from wsipipe.workspace.result_folder import ResultFolder

if TYPE_CHECKING:
    from wsipipe.slides.tissue.annotations import Annotation

_NAME = "froc"


def _tumour_columns(target: Target) -> list[int]:
    """Of the evidence."""
    if len(target.classes) <= 2:
        return [len(target.classes) // 2]
    if target.task == "ordinal":
        return list(range(1, len(target.classes)))
    every = range(len(target.classes))
    return [column for column in every if not is_benign(target.classes[column])] or list(every)


def may_lack_annotations(target: Target, labelled: LabelledBag | None) -> bool:
    """Whether a slide without a file can count as free of tumour, as CAMELYON's normal slides do."""
    return bool(target.classes) and not (labelled and labelled.value in _tumour_columns(target))


def detect(
    target: Target, placed: Placement, maps: Maps, annotations: Sequence["Annotation"]
) -> tuple[int, np.ndarray]:
    """The number of lesions, and [detections, 4]: x and y at level 0, the evidence, and what lies there."""
    scores = maps.evidence[:, _tumour_columns(target)].max(1)
    peaks = local_maxima(placed.coords, placed.patch_px, scores)
    centres = placed.coords[peaks] + placed.patch_px // 2
    hits = lesions_at(centres, annotations, placed.mpp)
    return hits.lesion_count, np.column_stack([centres, scores[peaks], hits.of_point]).astype(np.float64)


def write_froc(results: ResultFolder[HeatmapHeader], headers: Sequence[HeatmapHeader]) -> str | None:
    """Write the curve, its table and its detections, and return a summary. Without a lesion there are none."""
    counts = {header.prediction.slide_id: header.lesion_count for header in headers if header.lesion_count is not None}
    if not any(counts.values()):
        for name in (f"{_NAME}.csv", f"{_NAME}.svg", f"{_NAME}.pdf", DETECTIONS_FILE):
            remove(results.folder / name)
        return None
    from wsipipe.views.exhibits.figures import Labels, curves_figure  # the plotting library is slow to import

    detections = {slide_id: read_arrays(results.path(slide_id), "detections")["detections"] for slide_id in counts}
    found = froc([_by_lesion(detections[slide_id], count) for slide_id, count in counts.items()])
    rates = zip(FALSE_PER_SLIDE, found.sensitivities, strict=True)
    rows: list[dict[str, Entry]] = [
        {"false_per_slide": f"{rate:g}", "sensitivity": sensitivity} for rate, sensitivity in rates
    ]
    table = Table(_NAME, "", [*rows, {"false_per_slide": "mean", "sensitivity": found.score}])
    labels = Labels(_NAME, "FROC", "False detections per slide", "Share of lesions found")
    for name, content in (table.files() | curves_figure(labels, [found.curve], unit_axes="y").files()).items():
        write_bytes(results.folder / name, content)
    _write_detections(results.folder / DETECTIONS_FILE, detections, found.lowest_score)
    lesions, slides = counted(sum(counts.values()), "lesion"), counted(len(counts), "slide")
    return f"FROC score for {lesions} on {slides}: {estimate_text(found.score)}. See {results.folder / _NAME}.csv"


def _by_lesion(detections: np.ndarray, lesion_count: int) -> SlideDetections:
    scores, lesion = detections[:, 2], detections[:, 3].astype(int)
    best = np.full(lesion_count, -np.inf)
    np.maximum.at(best, lesion[lesion >= 0], scores[lesion >= 0])
    return SlideDetections(best, scores[lesion == NO_LESION])


def _write_detections(path: Path, detections: dict[str, np.ndarray], lowest_score: float) -> None:
    places = {NO_LESION: "none", ISOLATED_CELLS: "isolated cells"}
    rows: list[Row] = [
        {"slide_id": slide_id, "x": x, "y": y, "evidence": score, "lesion": places.get(int(lesion), lesion)}
        for slide_id, own in detections.items()
        for x, y, score, lesion in own[own[:, 2] >= lowest_score].tolist()
    ]
    write_bytes(path, csv_text(rows).encode())
