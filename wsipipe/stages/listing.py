"""The viewer's list: every slide of a workspace with its prediction, errors first."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from wsipipe.recipes import ImportedRecipe
from wsipipe.results import Bag, Target, decide
from wsipipe.stages.model import Model
from wsipipe.views.verdict import label_text, verdict
from wsipipe.workspace.arrays import read_header
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.predictions import HeatmapHeader, read_predictions
from wsipipe.workspace.records import SlideRecord


class Row(NamedTuple):
    slide_id: str
    prediction: str = ""
    label: str = ""
    wrong: bool = False
    unlike_training: bool = False
    # How bad the prediction is, or for survival the risk. None without a prediction.
    severity: float | None = None


def _row(
    target: Target, slide_id: str, scores: Sequence[float], shares: Sequence[float], bag: Bag | None, unlike: bool
) -> Row:
    wrong, severity = False, scores[0] if target.task == "survival" else 0.0
    if bag and target.classes:
        wrong, severity = int(decide(scores, shares)) != bag.value, 1 - scores[int(bag.value)]
    elif bag and target.task == "regression":
        severity = abs(scores[0] - bag.value)
    return Row(slide_id, verdict(target, scores, shares), label_text(target, bag), wrong, unlike, severity)


def _held_out_rows(model: Model, records: Mapping[str, SlideRecord]) -> Iterator[Row]:
    by_bag = defaultdict(list)
    for part in model.card.held_out:
        for name, scores in zip(part.bag_names, part.scores, strict=True):
            by_bag[name].append((scores, part.class_shares))
    imported = isinstance(model.card.recipe.features, ImportedRecipe)
    for bag in model.card.cohort.bags:
        if repeats := by_bag.get(bag.name):
            scores, shares = (
                repeats[0] if len(repeats) == 1 else (np.mean(part, 0).tolist() for part in zip(*repeats, strict=True))
            )
            for slide_id, fingerprint in zip(bag.slide_ids, bag.fingerprints, strict=True):
                if imported or (slide_id in records and records[slide_id].fingerprint == fingerprint):
                    yield _row(model.target, slide_id, scores, shares, bag, False)


def list_slides(space: Workspace, model: Model | None, records: Mapping[str, SlideRecord]) -> list[Row]:
    rows = {slide_id: Row(slide_id) for slide_id in records}
    if model:
        rows |= {row.slide_id: row for row in _held_out_rows(model, records)}
        folder = space.heatmaps_folder(model.name)
        headers = (
            read_header(folder / f"{row.slide_id}.h5", HeatmapHeader) for row in rows.values() if not row.prediction
        )
        drawn = [header.prediction for header in headers if header and header.prediction.model_key == model.card.key]
        for one in (*drawn, *read_predictions(space.predictions_folder(model.name), model.card.key)):
            score = one.score
            rows[one.slide_id] = _row(
                model.target, one.slide_id, score.scores, score.class_shares, one.labelled, score.novelty > 1
            )
    return sorted(
        rows.values(), key=lambda row: (not row.wrong, row.severity is None, -(row.severity or 0), row.slide_id)
    )
