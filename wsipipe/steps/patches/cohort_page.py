"""Keeps the page that lists a cohort's slides and masks up to date."""

from pathlib import Path

from wsipipe.encoders.catalog import ENCODERS
from wsipipe.names import as_system
from wsipipe.recipes import TilingRecipe
from wsipipe.steps.patches.tiler import slide_row
from wsipipe.views.cohort_page import SlideRow, render_cohort_page
from wsipipe.workspace.files import remove, write_bytes
from wsipipe.workspace.headers import GridHeader
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.records import (
    SlideRecord,
    cohort_records,
    record_path,
)
from wsipipe.workspace.result_folder import ResultFolder, grid_results, rebuild

_SIZED_ENCODERS = ("resnet50", "h-optimus-0", "midnight")


def _is_gone_for_good(space: Workspace, record: SlideRecord) -> bool:
    """Its folder must still hold something: that of a lost mount is missing or empty."""
    if record.locate(space) or not record.paths[0]:
        return False
    path = Path(as_system(record.paths[0]))
    return not path.is_symlink() and any(path.parent.glob("*"))


def _listed_records(space: Workspace, grids: ResultFolder[GridHeader], failed: dict[str, str]) -> list[SlideRecord]:
    """A file that never opened and is now gone, like a download that has finished, is forgotten."""
    records = []
    for record in cohort_records(space):
        has_failed_earlier = record.facts is None and record.slide_id not in failed and grids.failure(record)
        if has_failed_earlier and _is_gone_for_good(space, record):
            remove(record_path(space, record.slide_id))
        else:
            records.append(record)
    return records


def write_cohort_page(space: Workspace, recipe: TilingRecipe, failed: dict[str, str]) -> list[SlideRecord]:
    """Return the slides on the page. One in `failed` is shown with that reason, although its results are kept."""
    grids = grid_results(space.folder(recipe))
    limit = f", at most {recipe.max_patches:,} a slide" if recipe.max_patches else ""
    title = f"Patches of {recipe.size_px} px at {recipe.mpp:g} µm/px ({recipe.side_um:g} µm){limit} · {recipe.name}"
    widths = {name: ENCODERS[name].width for name in _SIZED_ENCODERS}

    def row_of(record: SlideRecord) -> SlideRow:
        row = slide_row(grids, record)
        if row.patch_count and row.slide_id in failed:
            return row._replace(status="failed", remarks=failed[row.slide_id])
        return row

    def write() -> list[SlideRecord]:
        records = _listed_records(space, grids, failed)
        write_bytes(grids.folder / "index.html", render_cohort_page(title, list(map(row_of, records)), widths).encode())
        return records

    return rebuild(grids.folder, write)
