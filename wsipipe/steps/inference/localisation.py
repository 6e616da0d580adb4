"""How well a model's maps find the tumour that a user has annotated."""

import statistics
from pathlib import Path

from wsipipe.results import Maps, counted, format_number
from wsipipe.stats.metrics import binary_auc
from wsipipe.steps.inference.current import still_current
from wsipipe.steps.inference.placement import Placement
from wsipipe.steps.inference.scoring import Scoring
from wsipipe.views.tables import csv_text
from wsipipe.workspace.files import write_bytes
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.predictions import LOCALISATION_FILE, HeatmapHeader, read_drawn

_TUMOUR_SHARE = 0.5


def write_localisation(scoring: Scoring, folder: Path) -> None:
    """Write the table of AUCs, for the heatmaps in `folder` that are current."""
    annotated = [header for header in read_drawn(folder) if header.localisation]
    aucs = {header.prediction.slide_id: header.localisation for header in annotated}
    current = still_current([header.prediction for header in annotated], scoring.attribution, scoring.inventory())
    rows = [
        {"slide_id": one.slide_id, **{f"{name}_auc": auc for name, auc in aucs[one.slide_id].items()}}
        for one in current
    ]
    write_bytes(folder / LOCALISATION_FILE, csv_text(rows).encode())


def describe_localisation(headers: list[HeatmapHeader], table: Path, outcome: Outcome) -> None:
    """Add the mean AUCs to the summary, and name the slides that have none."""
    scored = [header.localisation for header in headers if header.localisation.get("attention") is not None]
    if scored:
        means = (f"{name} {format_number(statistics.fmean(aucs[name] or 0 for aucs in scored))}" for name in scored[0])
        slides = counted(len(scored), "slide")
        outcome.lines.append(f"Mean AUC for finding the annotated tumour on {slides}: {', '.join(means)}. See {table}")
    unscored = (header.prediction.slide_id for header in headers if header.localisation.get("attention") is None)
    outcome.name_all("Not scored, for want of an annotation that covers some patches and not all", unscored)


def localisation_aucs(annotations: Path, placed: Placement, maps: Maps, column: int) -> dict[str, float | None]:
    """The AUCs over patches of the attention, and of this `column` of the evidence."""
    from wsipipe.slides.tissue.annotations import read_annotations  # shapely is slow to import
    from wsipipe.slides.tissue.regions import covered_share

    areas = read_annotations(annotations, placed.slide.bounds_px[:2])
    shares = covered_share(areas, placed.coords, placed.patch_px)
    # Patches that only touch the outline are neither tumour nor clear of it.
    tumour = shares >= min(_TUMOUR_SHARE, max(float(shares.max()), 1e-6))
    judged = tumour | (shares == 0)
    scores = {"attention": maps.attention, "evidence": maps.evidence[:, column]}
    return {name: binary_auc(values[judged], tumour[judged]) for name, values in scores.items()}
