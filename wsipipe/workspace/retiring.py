"""Takes results out of sight when their model or their slide is replaced. It deletes only derived pages."""

import csv
import io
import uuid
from collections.abc import Collection
from pathlib import Path

from wsipipe.names import as_system, file_name
from wsipipe.workspace.explanations import COHORT_FILES, SUMMARY_FILE, Explanation
from wsipipe.workspace.files import read_json, remove, write_bytes
from wsipipe.workspace.layout import REPLACED, Workspace
from wsipipe.workspace.predictions import (
    DETECTIONS_FILE,
    GLIMPSES_FOLDER,
    INDEX_FILE,
    LOCALISATION_FILE,
    read_drawn,
    read_predictions,
)


def retire_results_of_model(workspace: Workspace, name: str, new_key: str) -> bool:
    """Move the predictions, heatmaps and atlas of an earlier model of this name to `.replaced`, if any."""
    drawn = (header.prediction for header in read_drawn(workspace.heatmaps_folder(name)))
    keys = {one.model_key for one in (*read_predictions(workspace.predictions_folder(name)), *drawn)}
    if explanation := read_json(workspace.explanation_folder(name) / SUMMARY_FILE, Explanation):
        keys.add(explanation.model_key)
    if keys <= {new_key}:
        return False
    places = (
        workspace.predictions_table(name),
        workspace.predictions_folder(name),
        workspace.heatmaps_folder(name),
        workspace.explanation_folder(name),
    )
    found, folder = [path for path in places if path.exists()], f"{as_system(name)}-{uuid.uuid4().hex[:8]}"
    for path in found:
        kept = path.parent / REPLACED / folder
        kept.mkdir(parents=True, exist_ok=True)
        path.rename(kept / path.name)
    return True


def _pages_of_slides(workspace: Workspace, slide_ids: Collection[str]) -> list[Path]:
    """The indexes of heatmaps and the atlases that show any of these slides."""

    def has_any(folder: Path) -> bool:
        return any((folder / file_name(slide_id, ".h5")).exists() for slide_id in slide_ids)

    drawn = filter(has_any, workspace.root.glob("heatmaps/*"))
    indexes = [folder / name for folder in drawn for name in (INDEX_FILE, GLIMPSES_FOLDER)]
    atlases = [folder.parent for folder in workspace.root.glob("explanations/*/slides") if has_any(folder)]
    return indexes + [folder / name for folder in atlases for name in COHORT_FILES]


def drop_rows_of_slides(workspace: Workspace, slide_ids: Collection[str]) -> None:
    """Tables and pages are rebuilt, from the results that are still current, when their command is next run."""
    if not slide_ids:
        return
    for page in _pages_of_slides(workspace, slide_ids):
        remove(page)
    patterns = ("predictions/*.csv", f"heatmaps/*/{LOCALISATION_FILE}", f"heatmaps/*/{DETECTIONS_FILE}")
    for table in (table for pattern in patterns for table in workspace.root.glob(pattern)):
        drop_rows(table, slide_ids)


def table_rows(table: Path) -> list[list[str]]:
    """The rows of one of the workspace's tables, with its header. There are none if it is missing."""
    text = table.read_text("utf-8", errors="replace") if table.is_file() else ""
    return list(filter(None, csv.reader(io.StringIO(text))))


def drop_rows(table: Path, slide_ids: Collection[str]) -> None:
    """Rewrite a table without the rows that start with these ids."""
    # A table puts an apostrophe before an id that a spreadsheet would run.
    dropped, rows = {slide_id.replace("'", "") for slide_id in slide_ids}, table_rows(table)
    kept = rows[:1] + [row for row in rows[1:] if row[0].replace("'", "") not in dropped]
    if len(kept) < len(rows):
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(kept)
        write_bytes(table, text.getvalue().encode())
