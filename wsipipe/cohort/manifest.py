"""Reads the sheet that lists slides by id and path, for archives whose file names say nothing."""

import os
from pathlib import Path
from typing import NamedTuple

from wsipipe.cohort.cells import is_missing
from wsipipe.cohort.sheets import Sheet, read_sheet
from wsipipe.cohort.slide_mpp import mpp_by_slide
from wsipipe.names import as_system, slide_id_in_cell
from wsipipe.user_files import SheetSource


class Manifest(NamedTuple):
    """By slide id. Of `mpps` and `regions`, one is None if the sheet has no such column."""

    paths: dict[str, Path]
    mpps: dict[str, float] | None
    regions: dict[str, Path] | None


def read_manifest(source: SheetSource) -> Manifest:
    """Relative paths start at the sheet's folder, or for a DataFrame here. No file that it names is looked at."""
    sheet = read_sheet(source, ["path"], ids=["manifest_id"])
    slide_ids = [slide_id_in_cell(cell) for cell in sheet.column("manifest_id")]
    for row, (slide_id, cell) in enumerate(zip(slide_ids, sheet.column("path"), strict=True)):
        if is_missing(cell) or not slide_id:
            raise sheet.error(row, f"the {'path' if slide_id else 'slide_id'} is blank. Fill it in or delete the row.")
        if slide_id.startswith("."):
            raise sheet.error(row, f"the id {slide_id!r} starts with a dot, which would hide its results. Change it.")
    return Manifest(
        _paths(sheet, "path", slide_ids),
        mpp_by_slide(sheet, slide_ids) if sheet.has("mpp") else None,
        _paths(sheet, "regions", slide_ids) if sheet.has("regions") else None,
    )


def _paths(sheet: Sheet, column: str, slide_ids: list[str]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for row, (slide_id, cell) in enumerate(zip(slide_ids, sheet.column(column), strict=True)):
        if is_missing(cell):
            continue
        typed = Path(as_system(cell.replace("\\", "/"))).expanduser()
        path = Path(os.path.abspath(sheet.path.parent / typed))  # noqa: PTH100 - resolve() would wait for a stalled mount
        if (earlier := paths.setdefault(slide_id, path)) != path:
            raise sheet.error(row, f"{slide_id!r} is {path} here and {earlier} above. Give each slide its own id.")
    return paths
