"""Which stored predictions still hold."""

from collections.abc import Iterable
from pathlib import Path

from wsipipe.recipes import ImportedRecipe
from wsipipe.steps.inference.attribution import Attribution
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.predictions import HeatmapHeader, Prediction, prediction_key, read_drawn
from wsipipe.workspace.records import without_id_suffix


def still_current(
    predictions: Iterable[Prediction], attribution: Attribution, inventory: Inventory
) -> list[Prediction]:
    """Those that the model of `attribution` would give again: from the same features, and by the same folds."""
    card = attribution.card
    is_imported = isinstance(card.recipe.features, ImportedRecipe)
    # Format 1 did not name the set, which for imported features may have been any.
    unnamed_sets = list(inventory.recipes) if is_imported else [card.recipe.features.name]

    def would_repeat(prediction: Prediction, set_name: str) -> bool:
        name = without_id_suffix(prediction.slide_id)
        is_of_import = isinstance(inventory.recipes.get(set_name), ImportedRecipe)
        own_key, fingerprint = inventory.features_of(set_name, name if is_of_import else prediction.slide_id)
        if card.cohort.pooled and not prediction.members:  # format 1 did not say whose slides were pooled
            return bool(own_key)
        keys = [inventory.features_of(set_name, member)[0] for member in prediction.members] or [own_key]
        folds, basis, _ = attribution.scorers(name, fingerprint, prediction.labelled)
        return prediction.key == prediction_key(card.key, folds, basis, keys)

    def is_current(prediction: Prediction) -> bool:
        set_names = [prediction.features] if prediction.features else unnamed_sets
        return prediction.model_key == card.key and any(would_repeat(prediction, name) for name in set_names)

    return list(filter(is_current, predictions))


def current_heatmaps(folder: Path, attribution: Attribution, inventory: Inventory) -> dict[str, HeatmapHeader]:
    """By slide id: the headers in a folder of heatmaps whose predictions are `still_current`."""
    drawn = {header.prediction.slide_id: header for header in read_drawn(folder)}
    current = still_current((header.prediction for header in drawn.values()), attribution, inventory)
    return {prediction.slide_id: drawn[prediction.slide_id] for prediction in current}
