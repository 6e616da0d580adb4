"""How well a model's maps tell the patches of annotated tumour from the rest."""

import statistics
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from shapely import Geometry

from wsipipe.results import counted, format_number
from wsipipe.slides.tissue.lesions import covered_share
from wsipipe.stats.metrics import binary_auc
from wsipipe.steps.inference.placement import Placement
from wsipipe.views.tables import csv_text
from wsipipe.workspace.files import write_bytes
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.predictions import LOCALISATION_FILE

_TUMOUR_SHARE = 0.5

# By the name of the map
Aucs = dict[str, float | None]


def localisation_aucs(placed: Placement, maps: Mapping[str, np.ndarray], tumour: Geometry) -> Aucs:
    """Each map's AUC over the slide's patches."""
    shares = covered_share(tumour, placed.coords, placed.patch_px)
    # Patches that only touch the outline are neither tumour nor clear of it.
    is_tumour = shares >= min(_TUMOUR_SHARE, max(float(shares.max()), 1e-6))
    judged = is_tumour | (shares == 0)
    return {name: binary_auc(values[judged], is_tumour[judged]) for name, values in maps.items()}


def write_localisation(folder: Path, by_slide: Mapping[str, Aucs], summary: Outcome) -> None:
    """Write the table, add its means to the summary, and name the slides that have no AUC."""
    table = folder / LOCALISATION_FILE
    rows = [
        {"slide_id": slide_id, **{f"{name}_auc": auc for name, auc in aucs.items()}}
        for slide_id, aucs in by_slide.items()
    ]
    write_bytes(table, csv_text(rows).encode())
    if scored := [aucs for aucs in by_slide.values() if aucs["attention"] is not None]:
        means = (f"{name} {format_number(statistics.fmean(aucs[name] or 0 for aucs in scored))}" for name in scored[0])
        slides = counted(len(scored), "slide")
        summary.lines.append(f"Mean AUC for finding the annotated tumour on {slides}: {', '.join(means)}. See {table}")
    unscored = (slide_id for slide_id, aucs in by_slide.items() if aucs["attention"] is None)
    summary.name_all("No AUC, as the tumour covers all of the patches or none", unscored)
