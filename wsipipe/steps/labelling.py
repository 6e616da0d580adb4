"""Finds the label sheet, and what is to be predicted from it."""

import os
from pathlib import Path

import numpy as np

from wsipipe.cohort.cells import text_key
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.results import Cohort, Target
from wsipipe.settings import TrainSettings, listed
from wsipipe.steps.context import given_sheet
from wsipipe.user_files import SheetSource
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.records import SlideRecord

_SHEET_NAMES = ("labels.csv", "labels.tsv", "labels.xlsx")


def find_sheet(space: Workspace, settings: TrainSettings, records: list[SlideRecord]) -> SheetSource:
    """The sheet that was named; else one here; else the one in or beside the slides' folder."""
    if settings.labels:
        return given_sheet(settings.labels, "--labels")
    by_folder = {os.path.dirname(record.paths[0]): record for record in records}  # noqa: PTH120 - quicker than Path
    folders = [path.parent for record in by_folder.values() if (path := record.locate(space))]
    top = [Path(os.path.commonpath(folders))] if folders else []
    for places in ([Path()], [*top, *(folder.parent for folder in top)]):
        found = sorted({sheet for place in places for name in _SHEET_NAMES if (sheet := place / name).is_file()})
        if len(found) > 1:
            raise WsipipeError(f"Both {found[0]} and {found[1]} could be the label sheet. Choose with --labels.")
        if found:
            return found[0]
    raise WsipipeError(
        "There is no labels.csv here or beside the slides. Give a sheet with the columns slide_id and "
        f"{settings.time or ', '.join(listed(settings.target))} by --labels FILE."
    )


def target_of(settings: TrainSettings) -> Target:
    """What the options ask to predict, of one --target. Its classes are known only from --order."""
    columns = listed(settings.target)
    if len(columns) != 1:
        raise UsageError(f"target is {settings.target!r}. Name one column.")
    if settings.time and settings.task != "classification":
        raise UsageError("--time trains for survival, which does not go with --task. Leave one out.")
    if settings.time and columns[0] not in ("label", settings.time):
        raise UsageError("--time trains for survival, which does not go with --target. Leave one out.")
    task = "survival" if settings.time else settings.task
    column = settings.time or columns[0]
    return Target(task, column, settings.event, settings.censored, settings.positive, _ordered_classes(settings))


def _ordered_classes(settings: TrainSettings) -> tuple[str, ...]:
    if settings.order is None:
        return ()
    if settings.task != "ordinal":
        raise UsageError("--order is for --task ordinal. Add that, or leave it out.")
    given = [settings.order] if isinstance(settings.order, str) else list(map(str, settings.order))
    classes = tuple(name.strip() for name in (given[0].split(",") if len(given) == 1 else given))
    if len(classes) < 2 or not all(classes) or len(set(map(text_key, classes))) < len(classes):
        raise UsageError(
            f"--order {','.join(classes)} must list two or more classes, each once, as in --order G1,G2,G3."
        )
    return classes


def target_array(cohort: Cohort) -> np.ndarray:
    """For each bag: its class index [bags], its value [bags], or its time and event [bags, 2]."""
    values = np.array([bag.value for bag in cohort.bags])
    if cohort.target.task == "survival":
        return np.column_stack([values, [bag.event for bag in cohort.bags]])
    return values.astype(np.int64) if cohort.target.classes else values
