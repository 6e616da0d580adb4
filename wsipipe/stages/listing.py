"""The viewer's list: every slide of a workspace with its prediction, errors first."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from wsipipe.results import Bag, Target, decide
from wsipipe.stages.currency import Sources
from wsipipe.stages.model import Model
from wsipipe.stages.scoring import Scoring
from wsipipe.views.verdict import label_text, verdict
from wsipipe.workspace.predictions import Prediction, read_drawn, read_predictions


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


def _held_out_rows(model: Model, sources: Sources) -> Iterator[Row]:
    """From training, for the slides whose features are still the ones that it saw."""
    card, by_bag = model.card, defaultdict(list)
    for part in card.held_out:
        for name, scores in zip(part.bag_names, part.scores, strict=True):
            by_bag[name].append((scores, part.class_shares))
    set_name = card.recipe.features.name
    # Format 1 has no key for each slide, but one for all of them.
    all_are_current = not card.feature_keys and sources.has_training_data(card)
    for bag in card.cohort.bags:
        keys = {slide_id: sources.features_of(set_name, slide_id)[0] for slide_id in bag.slide_ids}
        is_current = all(keys.values()) and (all_are_current or keys.items() <= card.feature_keys.items())
        if is_current and (repeats := by_bag.get(bag.name)):
            scores, shares = (
                repeats[0] if len(repeats) == 1 else (np.mean(part, 0).tolist() for part in zip(*repeats, strict=True))
            )
            yield from (_row(model.target, slide_id, scores, shares, bag, False) for slide_id in bag.slide_ids)


def current_predictions(scoring: Scoring, sources: Sources) -> dict[str, Prediction]:
    """Those of `predict`, and else those of `heatmap`."""
    space, model = scoring.space, scoring.model
    drawn = [header.prediction for header in read_drawn(space.heatmaps_folder(model.name))]
    stored = (*drawn, *read_predictions(space.predictions_folder(model.name)))
    return {one.slide_id: one for one in sources.current(model.card, scoring.attribution, stored)}


def list_slides(model: Model | None, sources: Sources, predictions: Iterable[Prediction]) -> list[Row]:
    rows = {slide_id: Row(slide_id) for slide_id in sources.records}
    if model:
        rows |= {row.slide_id: row for row in _held_out_rows(model, sources)}
        for one in predictions:
            score = one.score
            rows[one.slide_id] = _row(
                model.target, one.slide_id, score.scores, score.class_shares, one.labelled, score.novelty > 1
            )
    return sorted(
        rows.values(), key=lambda row: (not row.wrong, row.severity is None, -(row.severity or 0), row.slide_id)
    )
