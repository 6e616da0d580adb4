"""Carries earlier results over. Their files are read as they are: only what they never recorded is made up for."""

from pathlib import Path

from msgspec.structs import replace

from wsipipe.mil.config import is_blended
from wsipipe.recipes import FeatureRecipe, same_weights
from wsipipe.slides.fingerprint import Stamp, fingerprint
from wsipipe.workspace.features import FeatureSet
from wsipipe.workspace.files import stems
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.models import ModelCard
from wsipipe.workspace.records import SlideRecord
from wsipipe.workspace.result_folder import grid_results

# Format 1 misread the colours of some files of these kinds, and left out scenes of others.
MISREAD_SCANNERS = ("generic-tiff", "tiff", "ome-tiff", "ome-zarr")


def was_rewritten_after_damage(workspace: Workspace, record: SlideRecord, stamp: Stamp) -> bool:
    """Without a hash, the one change that can be told: a result met damaged tiles, and the file is newer than it."""
    damaged = []
    for tiling in workspace.root.glob("tiles/*"):
        grids = grid_results(tiling)
        if tiling.is_dir() and (header := grids.current(record)) and any("damaged" in doubt for doubt in header.doubts):
            damaged.append(grids.path(record.slide_id))
    for declared in workspace.feature_sets().values():
        file = FeatureSet(workspace, declared.recipe).file(record.slide_id, record, verify=False)
        if file and file.header.damaged_patches:
            damaged.append(file.path)
    return any(path.stat().st_mtime_ns < stamp[1] for path in damaged)


def earlier_recipe(workspace: Workspace, recipe: FeatureRecipe, weights: Path) -> FeatureRecipe | None:
    """The same recipe under the name that format 1 gave it, if its features came from these very weights."""
    sets = workspace.feature_sets()
    if recipe.name in sets or not sets:
        return None
    earlier = replace(recipe, weights_file=fingerprint(weights))
    if earlier.name not in sets:
        return None
    if sets[earlier.name].weights_hash:
        return earlier if sets[earlier.name].weights_hash == recipe.weights_file else None

    from wsipipe.encoders.loading import load_backbone  # imports torch, this once

    results = FeatureSet(workspace, earlier).results
    header = next(filter(None, map(results.header, stems(results.folder, ".h5"))), None)
    if not (header and same_weights([header.weights_digest, load_backbone(recipe.encoder, weights).weights_digest])):
        return None
    workspace.declare(earlier, "derived", weights_hash=recipe.weights_file)
    return earlier


def counted_prior_twice(card: ModelCard) -> bool:
    """Training version 1 did, in classifiers that did not weigh their classes equally."""
    is_unbalanced = card.cohort.target.classes and not card.recipe.hyperparameters.get("balance_classes", True)
    return bool(card.training_version == 1 and is_unbalanced)


def is_unchanged_recipe(card: ModelCard) -> bool:
    """Whether this is an older model of the paper's recipe, with none of the parts that version 3 removed."""
    values = card.recipe.hyperparameters
    removed = ("scorer", "bag_centring", "damped_components", "bag_noise", "tile_noise", "label_smoothing")
    is_plain = is_blended(values) and values["teacher_every"] == 1 and not any(values[key] for key in removed)
    return is_plain and values["recipe"] == "paper" and not counted_prior_twice(card)


def has_flattered_threshold(card: ModelCard) -> bool:
    """Before training version 5, a specificity was set on the very patients that the covariates were fitted to."""
    return bool(card.training_version < 5 and card.recipe.specificity and card.recipe.covariates)


def grouped_risks_by_slide(card: ModelCard) -> bool:
    """Before training version 5, predictions.csv gave each slide a risk group of its own."""
    return card.training_version < 5 and card.cohort.target.task == "survival"


def predates_crop_check(card: ModelCard) -> bool:
    """Before training version 5, a cohort could mix whole slides and cut ones unasked."""
    return card.training_version < 5


def training_version_of(card: ModelCard) -> int:
    """The latest version of the method that gives this model."""
    is_as_version_4 = card.training_version == 4 or is_unchanged_recipe(card)
    return 5 if is_as_version_4 and not has_flattered_threshold(card) else card.training_version
