"""The viewer's list: every slide of a workspace with its prediction, errors first."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from wsipipe.results import LabelledBag, Target, decide
from wsipipe.steps.inference.attribution import Attribution
from wsipipe.steps.inference.current import still_current
from wsipipe.steps.inference.model import Model
from wsipipe.views.verdict import label_text, verdict
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.predictions import Prediction, read_drawn, read_predictions

_Scores = tuple[list[float], tuple[float, ...]]  # with the classes' shares


class ListedSlide(NamedTuple):
    """A row of the list, in words."""

    slide_id: str
    prediction: str = ""
    label: str = ""
    wrong: bool = False
    unlike_training: bool = False
    # How bad the prediction is, or for survival the risk. None without a prediction.
    severity: float | None = None


def _row(
    target: Target,
    slide_id: str,
    scores: Sequence[float],
    shares: Sequence[float],
    bag: LabelledBag | None,
    unlike: bool,
) -> ListedSlide:
    wrong, severity = False, scores[0] if target.task == "survival" else 0.0
    if bag and target.classes:
        wrong, severity = int(decide(scores, shares, target.task)) != bag.value, 1 - scores[int(bag.value)]
    elif bag and target.task == "regression":
        severity = abs(scores[0] - bag.value)
    return ListedSlide(slide_id, verdict(target, scores, shares), label_text(target, bag), wrong, unlike, severity)


def _mean_over_repeats(repeats: list[_Scores]) -> _Scores:
    if len(repeats) == 1:  # the usual case, which NumPy would slow down
        return repeats[0]
    scores, class_shares = zip(*repeats, strict=True)
    return np.mean(scores, 0).tolist(), tuple(np.mean(class_shares, 0).tolist())


def _held_out_rows(model: Model, inventory: Inventory) -> Iterator[ListedSlide]:
    """From training, for the slides whose features are still the ones that it saw."""
    card, by_bag = model.card, defaultdict(list)
    for part in card.held_out:
        for name, scores in zip(part.bag_names, part.scores, strict=True):
            by_bag[name].append((scores, part.class_shares))
    set_name = card.recipe.features.name
    # Format 1 has no key for each slide, but one for all of them.
    all_are_current = not card.feature_keys and inventory.has_training_data(card)
    for bag in card.cohort.bags:
        keys = {slide_id: inventory.features_of(set_name, slide_id)[0] for slide_id in bag.slide_ids}
        is_current = all(keys.values()) and (all_are_current or keys.items() <= card.feature_keys.items())
        if is_current and (repeats := by_bag.get(bag.name)):
            scores, shares = _mean_over_repeats(repeats)
            yield from (_row(model.target, slide_id, scores, shares, bag, False) for slide_id in bag.slide_ids)


def current_predictions(model: Model, inventory: Inventory) -> dict[str, Prediction]:
    """By slide id: those of `predict`, and else those of `heatmap`."""
    space = inventory.space
    drawn = [header.prediction for header in read_drawn(space.heatmaps_folder(model.name))]
    stored = (*drawn, *read_predictions(space.predictions_folder(model.name)))
    return {one.slide_id: one for one in still_current(stored, Attribution(space, model.card), inventory)}


def list_slides(model: Model | None, inventory: Inventory, predictions: Iterable[Prediction]) -> list[ListedSlide]:
    """Wrong predictions come first, the worst at the top, and slides without a prediction last."""
    rows = {slide_id: ListedSlide(slide_id) for slide_id in inventory.records}
    if model:
        rows |= {row.slide_id: row for row in _held_out_rows(model, inventory)}
        for one in predictions:
            score = one.score
            rows[one.slide_id] = _row(
                model.target, one.slide_id, score.scores, score.class_shares, one.labelled, score.is_unlike_training
            )
    return sorted(
        rows.values(), key=lambda row: (not row.wrong, row.severity is None, -(row.severity or 0), row.slide_id)
    )
