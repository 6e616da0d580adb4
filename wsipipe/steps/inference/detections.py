"""Turns evidence into point detections, and scores those of many slides against the annotated lesions."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from shapely import Geometry

from wsipipe.results import counted
from wsipipe.slides.tissue.lesions import ISOLATED_CELLS, NO_LESION, lesions_at
from wsipipe.stats.froc import FALSE_PER_SLIDE, SlideDetections, froc, local_maxima
from wsipipe.steps.inference.placement import Placement
from wsipipe.views.exhibits.digits import estimate_text
from wsipipe.views.exhibits.table import Entry, Table
from wsipipe.views.tables import Row, csv_text
from wsipipe.workspace.files import remove, write_bytes
from wsipipe.workspace.predictions import DETECTIONS_FILE

_NAME = "froc"


def detect(placed: Placement, scores: np.ndarray, tumour: Geometry) -> tuple[int, np.ndarray]:
    """The number of lesions, and [detections, 4]: x and y at level 0, the score, and what lies there."""
    peaks = local_maxima(placed.coords, placed.patch_px, scores)
    centres = placed.coords[peaks] + placed.patch_px // 2
    hits = lesions_at(centres, tumour, placed.mpp)
    return hits.lesion_count, np.column_stack([centres, scores[peaks], hits.of_point]).astype(np.float64)


def write_froc(folder: Path, counts: Mapping[str, int], detections: Mapping[str, np.ndarray]) -> str:
    """Write the curve, its table and its detections, and return a summary. `counts` are each slide's lesions."""
    if not any(counts.values()):
        for name in (f"{_NAME}.csv", f"{_NAME}.svg", f"{_NAME}.pdf", DETECTIONS_FILE):
            remove(folder / name)
        return "No FROC curve, as no slide has an outlined tumour that is larger than isolated cells."
    from wsipipe.views.exhibits.figures import Labels, curves_figure  # the plotting library is slow to import

    found = froc([_by_lesion(detections[slide_id], count) for slide_id, count in counts.items()])
    rates = zip(FALSE_PER_SLIDE, found.sensitivities, strict=True)
    rows: list[dict[str, Entry]] = [
        {"false_per_slide": f"{rate:g}", "sensitivity": sensitivity} for rate, sensitivity in rates
    ]
    table = Table(_NAME, "", [*rows, {"false_per_slide": "mean", "sensitivity": found.score}])
    labels = Labels(_NAME, "FROC", "False detections per slide", "Share of lesions found")
    for name, content in (table.files() | curves_figure(labels, [found.curve], unit_axes="y").files()).items():
        write_bytes(folder / name, content)
    _write_detections(folder / DETECTIONS_FILE, detections, found.lowest_score)
    lesions, slides = counted(sum(counts.values()), "lesion"), counted(len(counts), "slide")
    return f"FROC score for {lesions} on {slides}: {estimate_text(found.score)}. See {folder / _NAME}.csv"


def _by_lesion(detections: np.ndarray, lesion_count: int) -> SlideDetections:
    scores, lesion = detections[:, 2], detections[:, 3].astype(int)
    best = np.full(lesion_count, -np.inf)
    np.maximum.at(best, lesion[lesion >= 0], scores[lesion >= 0])
    return SlideDetections(best, scores[lesion == NO_LESION])


def _write_detections(path: Path, detections: Mapping[str, np.ndarray], lowest_score: float) -> None:
    places = {NO_LESION: "none", ISOLATED_CELLS: "isolated cells"}
    rows: list[Row] = [
        {"slide_id": slide_id, "x": x, "y": y, "evidence": score, "lesion": places.get(int(lesion), lesion)}
        for slide_id, own in detections.items()
        for x, y, score, lesion in own[own[:, 2] >= lowest_score].tolist()
    ]
    write_bytes(path, csv_text(rows).encode())
