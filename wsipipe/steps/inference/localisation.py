"""How well a model's maps find the tumour that a user has annotated."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from wsipipe.results import Maps, counted, format_number
from wsipipe.slides.tissue.regions import covered_share
from wsipipe.stats.metrics import binary_auc
from wsipipe.steps.inference.current import current_heatmaps
from wsipipe.steps.inference.placement import Placement
from wsipipe.steps.inference.scoring import Scoring
from wsipipe.views.tables import csv_text
from wsipipe.workspace.files import write_bytes
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.predictions import LOCALISATION_FILE, HeatmapHeader
from wsipipe.workspace.result_folder import ResultFolder

if TYPE_CHECKING:
    from wsipipe.slides.tissue.annotations import Annotation

_TUMOUR_SHARE = 0.5


def write_localisation(scoring: Scoring, results: ResultFolder[HeatmapHeader]) -> str | None:
    """Write the table of AUCs and the FROC curve, for the heatmaps that are current. Return the curve's summary."""
    from wsipipe.steps.inference.detections import write_froc  # shapely is slow to import

    drawn = current_heatmaps(results.folder, scoring.attribution, scoring.inventory())
    judged = [header for header in drawn.values() if header.localisation or header.lesion_count is not None]
    rows = [
        {"slide_id": header.prediction.slide_id, **{f"{name}_auc": auc for name, auc in header.localisation.items()}}
        for header in judged
        if header.localisation
    ]
    write_bytes(results.folder / LOCALISATION_FILE, csv_text(rows).encode())
    return write_froc(results, judged)


def describe_localisation(headers: list[HeatmapHeader], table: Path, outcome: Outcome) -> None:
    """Add the mean AUCs to the summary, and name the slides that have none."""
    scored = [header.localisation for header in headers if header.localisation.get("attention") is not None]
    if scored:
        means = (f"{name} {format_number(statistics.fmean(aucs[name] or 0 for aucs in scored))}" for name in scored[0])
        slides = counted(len(scored), "slide")
        outcome.lines.append(f"Mean AUC for finding the annotated tumour on {slides}: {', '.join(means)}. See {table}")
    unscored = (header.prediction.slide_id for header in headers if header.localisation.get("attention") is None)
    outcome.name_all("No AUC, for want of an annotation that covers some patches and not all", unscored)
    if any(header.lesion_count for header in headers):
        unannotated = [header for header in headers if not header.localisation]
        as_normal = (header.prediction.slide_id for header in unannotated if header.lesion_count is not None)
        outcome.name_all("Without annotations, so free of tumour in the FROC curve", as_normal)
        left_out = (header.prediction.slide_id for header in unannotated if header.lesion_count is None)
        outcome.name_all("Without annotations but not known to be free of tumour, so left out of it", left_out)


def localisation_aucs(
    areas: Sequence["Annotation"], placed: Placement, maps: Maps, column: int
) -> dict[str, float | None]:
    """The AUCs over patches of the attention, and of this `column` of the evidence."""
    shares = covered_share(areas, placed.coords, placed.patch_px)
    # Patches that only touch the outline are neither tumour nor clear of it.
    tumour = shares >= min(_TUMOUR_SHARE, max(float(shares.max()), 1e-6))
    judged = tumour | (shares == 0)
    scores = {"attention": maps.attention, "evidence": maps.evidence[:, column]}
    return {name: binary_auc(values[judged], tumour[judged]) for name, values in scores.items()}
