"""Takes results out of sight when their model or their slide is replaced. It deletes none."""

import csv
import io
import uuid
from collections.abc import Collection

from wsipipe.names import as_system
from wsipipe.workspace.files import write_bytes
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.predictions import DETECTIONS_FILE, LOCALISATION_FILE, read_drawn, read_predictions


def retire_results_of_model(workspace: Workspace, name: str, new_key: str) -> bool:
    """Move the predictions and heatmaps of an earlier model of this name to `.replaced`. Return if it had any."""
    drawn = (header.prediction for header in read_drawn(workspace.heatmaps_folder(name)))
    if all(one.model_key == new_key for one in (*read_predictions(workspace.predictions_folder(name)), *drawn)):
        return False
    places = (workspace.predictions_table(name), workspace.predictions_folder(name), workspace.heatmaps_folder(name))
    found, folder = [path for path in places if path.exists()], f"{as_system(name)}-{uuid.uuid4().hex[:8]}"
    for path in found:
        kept = path.parent / ".replaced" / folder
        kept.mkdir(parents=True, exist_ok=True)
        path.rename(kept / path.name)
    return True


def drop_rows_of_slides(workspace: Workspace, slide_ids: Collection[str]) -> None:
    """The tables are rebuilt, from the results that are still current, when their command is next run."""
    if not slide_ids:
        return
    # A table puts an apostrophe before an id that a spreadsheet would run.
    dropped = {slide_id.replace("'", "") for slide_id in slide_ids}
    patterns = ("predictions/*.csv", f"heatmaps/*/{LOCALISATION_FILE}", f"heatmaps/*/{DETECTIONS_FILE}")
    for table in (table for pattern in patterns for table in workspace.root.glob(pattern)):
        rows = list(csv.reader(io.StringIO(table.read_text("utf-8", errors="replace"))))
        kept = rows[:1] + [row for row in rows[1:] if row and row[0].replace("'", "") not in dropped]
        if len(kept) < len(rows):
            csv.writer(text := io.StringIO(), lineterminator="\n").writerows(kept)
            write_bytes(table, text.getvalue().encode())
