"""Turns `train`'s settings into a labelled cohort and its folds. Nothing here needs torch."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from wsipipe.cohort.labels import NO_FEATURES, load_cohort
from wsipipe.cohort.splits import plan_folds
from wsipipe.encoders.catalog import encoder_recipe
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.mil.config import resolve
from wsipipe.recipes import AnyFeatureRecipe, FeatureRecipe, digest
from wsipipe.results import Cohort, Plan, Target, counted
from wsipipe.settings import Config, ExtractSettings, TileSettings, TrainSettings
from wsipipe.stages.context import existing
from wsipipe.stages.extract import grid_for_encoder
from wsipipe.stages.tile import tiling_recipe
from wsipipe.workspace.batch import some_of
from wsipipe.workspace.features import AWAITS_EXTRACTION, FeatureFile, FeatureSet, features_key
from wsipipe.workspace.layout import RecipeFile, Workspace
from wsipipe.workspace.models import TrainingRecipe
from wsipipe.workspace.records import SlideRecord, cohort_records

_SHEET_NAMES = ("labels.csv", "labels.tsv", "labels.xlsx")


class Study(NamedTuple):
    key: str
    features_key: str
    recipe: TrainingRecipe
    cohort: Cohort
    plan: Plan
    # For each bag of the cohort
    files: list[list[FeatureFile]]


def find_sheet(space: Workspace, settings: TrainSettings, records: list[SlideRecord]) -> Path:
    """The sheet that was named; else one here; else the one in or beside the slides' folder."""
    if settings.labels:
        return existing(settings.labels, "--labels")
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
        f"{settings.time or settings.target} by --labels FILE."
    )


def target_of(settings: TrainSettings) -> Target:
    if settings.time and settings.task != "classification":
        raise UsageError("--time trains for survival, which does not go with --task. Leave one out.")
    task = "survival" if settings.time else settings.task
    return Target(task, settings.time or settings.target, settings.event, settings.censored, settings.positive)


def label_and_split(
    sheet: Path, settings: TrainSettings, fingerprints: Mapping[str, str], without_features: Mapping[str, str]
) -> tuple[Cohort, Plan]:
    target = target_of(settings)
    cohort = load_cohort(sheet, target, fingerprints, without_features, pool_patients=settings.pool_patients)
    waiting = [
        left.name for left in cohort.exclusions if (left.reason, left.detail) == (NO_FEATURES, AWAITS_EXTRACTION)
    ]
    if waiting and not settings.skip_missing:
        raise WsipipeError(
            f"{sheet}: there are no features yet for {counted(len(waiting), 'labelled slide')}: {some_of(waiting)}. "
            "Run `wsipipe extract`, or add --skip-missing to train without them."
        )
    return cohort, plan_folds(cohort, settings.folds, settings.repeats, settings.group_by, settings.seed)


def _chosen_features(space: Workspace, settings: TrainSettings, config: Config) -> AnyFeatureRecipe:
    sets = {
        name: file.recipe
        for name, file in space.feature_sets().items()
        if settings.features or file.origin != "derived"
    }
    if len(sets) > 1 and not settings.features and (config.given(TileSettings) or config.given(ExtractSettings)):
        sets = {name: recipe for name, recipe in sets.items() if _is_configured(recipe, config)} or sets
    return sets[space.choose(sets, settings.features, flag="--features", made_by="wsipipe extract")]


def _is_configured(recipe: AnyFeatureRecipe, config: Config) -> bool:
    if not isinstance(recipe, FeatureRecipe):
        return False
    tile, extract = config.settings(TileSettings), config.settings(ExtractSettings)
    tiling = RecipeFile(tiling_recipe(tile), "chosen" if tile.mpp or tile.size else "default")
    return (
        (recipe.encoder.name, recipe.precision, recipe.icc, bool(recipe.weights_file))
        == (encoder_recipe(extract.encoder).name, extract.precision, extract.icc, bool(extract.weights))
    ) and (not config.given(TileSettings) or recipe.tiling == grid_for_encoder(tiling, recipe.encoder.name))


def plan_study(space: Workspace, settings: TrainSettings, config: Config) -> Study:
    hyperparameters = msgspec.to_builtins(resolve(settings.model, settings.recipe, settings.set))
    features, records = FeatureSet(space, _chosen_features(space, settings, config)), cohort_records(space)
    sheet = find_sheet(space, settings, records)
    files, reasons = features.account(records)
    fingerprints = {slide_id: file.header.fingerprint for slide_id, file in files.items()}
    cohort, plan = label_and_split(sheet, settings, fingerprints, reasons)
    bags = [[files[slide_id] for slide_id in bag.slide_ids] for bag in cohort.bags]
    if len({file.header.weights_digest for bag in bags for file in bag}) > 1:
        raise WsipipeError(
            f"{features.folder} mixes two sets of encoder weights: weights_digest differs. Delete it and extract again."
        )
    recipe = TrainingRecipe(
        features.recipe,
        sheet.name,
        target_of(settings),
        hyperparameters,
        settings.folds,
        settings.repeats,
        settings.seed,
        settings.group_by,
        settings.pool_patients,
    )
    inputs = features_key(file for bag in bags for file in bag)
    key = digest(hyperparameters, settings.seed, cohort.target, cohort.bags, plan.folds, inputs)
    return Study(key, inputs, recipe, cohort, plan, bags)
