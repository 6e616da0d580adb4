"""Which stored predictions still hold."""

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from wsipipe.names import name_as_text
from wsipipe.recipes import ImportedRecipe
from wsipipe.steps.inference.attribution import Attribution
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.predictions import (
    HeatmapHeader,
    Prediction,
    prediction_key,
    read_drawn,
    read_prediction,
    read_predictions,
)
from wsipipe.workspace.records import without_id_suffix


def still_current(
    predictions: Iterable[Prediction], attribution: Attribution, inventory: Inventory
) -> list[Prediction]:
    """Those that the model of `attribution` would give again: from the same features, and by the same folds."""
    card = attribution.card
    is_imported = isinstance(card.recipe.features, ImportedRecipe)
    # Format 1 did not name the set, which for imported features may have been any.
    unnamed_sets = list(inventory.recipes) if is_imported else [card.recipe.features.name]

    def as_repeated(prediction: Prediction, set_name: str) -> Prediction | None:
        name = without_id_suffix(prediction.slide_id)
        is_of_import = isinstance(inventory.recipes.get(set_name), ImportedRecipe)
        own_key, fingerprint = inventory.features_of(set_name, name if is_of_import else prediction.slide_id)
        if card.cohort.pooled and not prediction.members:  # format 1 did not say whose slides were pooled
            return prediction if own_key else None
        keys = [inventory.features_of(set_name, member)[0] for member in prediction.members] or [own_key]
        folds, basis, _ = attribution.scorers(name, fingerprint, prediction.labelled)
        is_same = prediction.key == prediction_key(card.key, folds, basis, keys)
        return replace(prediction, basis=basis) if is_same else None

    def if_current(prediction: Prediction) -> Prediction | None:
        set_names = [prediction.features] if prediction.features else unnamed_sets
        return next(filter(None, (as_repeated(prediction, name) for name in set_names)), None)

    of_model = (one for one in predictions if one.model_key == card.key and not one.is_misscored)
    return list(filter(None, map(if_current, of_model)))


def current_heatmaps(folder: Path, attribution: Attribution, inventory: Inventory) -> dict[str, HeatmapHeader]:
    """By slide id: the headers in a folder of heatmaps whose maps are `still_current`.

    Where `predict` has been given another label or other covariates since, a header has that prediction instead.
    """
    drawn = {header.prediction.slide_id: header for header in read_drawn(folder)}
    predictions_folder = inventory.space.predictions_folder(name_as_text(folder.name))
    stored = filter(None, (read_prediction(predictions_folder, slide_id) for slide_id in drawn))
    predicted = {one.slide_id: one for one in still_current(stored, attribution, inventory)}
    current = {}
    for prediction in still_current((header.prediction for header in drawn.values()), attribution, inventory):
        latest = predicted.get(prediction.slide_id, prediction)
        if latest.key == prediction.key:
            current[prediction.slide_id] = replace(drawn[prediction.slide_id], prediction=latest)
    return current


def current_predictions(model_name: str, attribution: Attribution, inventory: Inventory) -> list[Prediction]:
    """One for each slide that has any: that of `predict`, or else that of `heatmap`."""
    space = inventory.space
    drawn = [header.prediction for header in read_drawn(space.heatmaps_folder(model_name))]
    current = still_current((*drawn, *read_predictions(space.predictions_folder(model_name))), attribution, inventory)
    return list({prediction.slide_id: prediction for prediction in current}.values())
