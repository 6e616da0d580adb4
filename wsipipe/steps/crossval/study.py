"""Turns `train`'s settings into a labelled cohort and its folds. Nothing here needs torch."""

import dataclasses
import math
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from wsipipe.cohort.splits import without_validation
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.mil.config import CUSTOM, TRAINING_VERSION, Hyperparameters, from_blended, resolve, unused
from wsipipe.mil.memory import within_budget
from wsipipe.names import name_as_text
from wsipipe.recipes import digest, same_weights
from wsipipe.resources import cpu_allowance, memory_budget_bytes
from wsipipe.results import Cohort, Plan
from wsipipe.settings import AggregatorClass, Config, TrainSettings, listed
from wsipipe.steps.context import NOT_IN_A_NAME, folder_name
from wsipipe.steps.crossval.cohort_and_folds import FOR_PREDICTION, label_and_split, predecessor_of
from wsipipe.steps.labelling import find_sheet, target_of
from wsipipe.steps.selection import choose_features, extract_command
from wsipipe.user_files import SheetSource
from wsipipe.workspace.copies import identities, separate_cores
from wsipipe.workspace.features import FeatureAccount, FeatureFile, FeatureSet, Obstacle, features_key
from wsipipe.workspace.freshness import check_slides
from wsipipe.workspace.headers import FeatureHeader
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.migrations import is_unchanged_recipe, training_version_of
from wsipipe.workspace.models import (
    ModelCard,
    TrainingRecipe,
)
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.records import SlideRecord, cohort_records

MAX_TARGETS = 1000


class Study(NamedTuple):
    """All that decides a model. Two studies with one `key` give the same model."""

    key: str
    features_key: str
    recipe: TrainingRecipe
    cohort: Cohort
    plan: Plan
    # For each bag of the cohort
    files: list[list[FeatureFile]]
    weights_digest: str | None
    slides_with_regions: int
    sheet: SheetSource
    notes: list[str]
    aggregator: AggregatorClass | None


def idle_settings(
    sheet: SheetSource,
    cohort: Cohort,
    plan: Plan,
    settings: TrainSettings,
    flags: Mapping[str, Any],
    aggregator: AggregatorClass | None = None,
) -> list[str]:
    """A flag that can do nothing is refused. A config file serves many runs, so its idle settings are only named."""
    has_own_split = plan.is_given and settings.folds != len({fold.fold for fold in plan.folds})
    if has_own_split and flags.get("folds") is not None:
        column = f"the {'split' if plan.grouped_by == 'split' else 'fold'} column of {sheet}"
        raise UsageError(
            f"--folds does not go with {'--splits' if settings.splits else column}. Leave out one or the other."
        )
    idle = settings.set.keys() & unused(asked_hyperparameters(settings, aggregator), cohort.target.task)
    if (given := flags.get("set")) and given.keys() <= idle:
        raise UsageError(f"--set {', '.join(given)} does nothing in this model and task. See docs/methods.md.")
    has_idle_folds = has_own_split and settings.folds != TrainSettings().folds
    return sorted(idle) + (["folds"] if has_idle_folds else [])


def _training_features(features: FeatureSet, records: list[SlideRecord]) -> tuple[FeatureAccount, dict[str, str]]:
    """The cohort's features, and what each slide that has them is known by."""
    files, obstacles = features.account(records)
    obstacles |= {name: Obstacle(FOR_PREDICTION, False) for name, file in files.items() if not file.header.in_cohort}
    files = {name: file for name, file in files.items() if file.header.in_cohort}
    by_record = {} if features.is_imported else identities(records)
    fingerprints = {name: by_record.get(name, file.header.fingerprint) for name, file in files.items()}
    return FeatureAccount(files, obstacles), fingerprints


class Material(NamedTuple):
    """What the studies of one run share: a feature set as it is now, and the label sheet."""

    features: FeatureSet
    account: FeatureAccount
    # What each slide that has features is known by
    fingerprints: dict[str, str]
    # The numbers of slides that are separate parts of one scan
    cores: dict[str, int]
    # By slide id. Imported features have none.
    records: dict[str, SlideRecord]
    sheet: SheetSource
    notes: list[str]

    @property
    def is_slide_level(self) -> bool:
        """Whether each slide was imported as a single vector."""
        patch_counts = {file.header.patch_count for file in self.account.files.values()}
        return self.features.is_imported and patch_counts == {1}


def gather_material(space: Workspace, settings: TrainSettings, config: Config) -> Material:
    """Choose the feature set, and check its slides."""
    features, records = FeatureSet(space, choose_features(space, settings.features, config)), cohort_records(space)
    sheet, checking = find_sheet(space, settings, records), Outcome(space.root)
    if not features.is_imported:
        checked = check_slides(space, records, checking, settings.threads or cpu_allowance())
        records = [slide.record for slide in checked]
    account, fingerprints = _training_features(features, records)
    unreadable = sorted(checking.failed.keys() & account.files)
    checking.name_all("Unreadable just now, so their stored features were used", unreadable)
    by_id = {} if features.is_imported else {record.slide_id: record for record in records}
    cores = separate_cores(fingerprints, account.files) if by_id else {}
    return Material(features, account, fingerprints, cores, by_id, sheet, checking.lines)


def plan_study(
    space: Workspace,
    material: Material,
    settings: TrainSettings,
    earlier: ModelCard | None,
    aggregator: AggregatorClass | None,
) -> Study:
    """`earlier` is the stored model of this name, whose key is kept if it is the same model."""
    asked_for = asked_hyperparameters(settings, aggregator)
    features, (files, obstacles), fingerprints, cores, records, sheet, _ = material
    remedy = extract_command(space.feature_sets()[features.recipe.name])
    was_guessed = earlier and earlier.recipe.target.positive is None
    earlier_classes = earlier.cohort.target.classes if earlier and was_guessed else ()
    cohort, plan = label_and_split(
        sheet,
        settings,
        fingerprints,
        obstacles,
        remedy,
        earlier_classes,
        partial(predecessor_of, space, settings, earlier),
        cores,
    )
    bags = [[files[slide_id] for slide_id in bag.slide_ids] for bag in cohort.bags]
    headers = [file.header for bag in bags for file in bag]
    weights_digest = _one_weights_digest(headers, features.folder)

    affordable = _within_memory(asked_for, bags, settings)
    notes = [] if affordable == asked_for else [_memory_note(affordable)]
    if not affordable.needs_validation:
        plan = msgspec.structs.replace(plan, folds=tuple(without_validation(fold, plan) for fold in plan.folds))
    recipe = TrainingRecipe(
        features=features.recipe,
        labels=cohort.sheet,
        target=target_of(settings),
        hyperparameters=_as_stored(affordable, earlier),
        folds=settings.folds,
        repeats=settings.repeats,
        seed=settings.seed,
        group_by=settings.group_by,
        pool_patients=settings.pool_patients,
        aggregator=aggregator_name(aggregator) if aggregator else "",
        splits=name_as_text(Path(str(settings.splits or "")).name),
        covariates=tuple(cohort.covariates),
        specificity=settings.specificity,
    )
    inputs = features_key(header.key for header in headers)
    data_key = digest(recipe.hyperparameters, settings.seed, cohort.target, cohort.bags, plan.folds, inputs)
    if cohort.covariates or settings.specificity:
        data_key = digest(data_key, cohort.covariates, settings.specificity)
    # Nothing shows whether a user's code has changed, so it is trained each time.
    key = uuid.uuid4().hex if aggregator else _model_key(data_key, weights_digest, earlier)
    region_count = sum(bool(records[name].regions) for name in cohort.slide_ids if name in records)
    return Study(key, inputs, recipe, cohort, plan, bags, weights_digest, region_count, sheet, notes, aggregator)


def _one_weights_digest(headers: list[FeatureHeader], folder: Path) -> str | None:
    digests = {header.weights_digest or "" for header in headers}
    if not same_weights(digests):
        raise WsipipeError(
            f"{folder} mixes two sets of encoder weights: weights_digest differs. Delete it and extract again."
        )
    return max(digests, key=len) or None


def _within_memory(hp: Hyperparameters, bags: list[list[FeatureFile]], settings: TrainSettings) -> Hyperparameters:
    sizes = [sum(file.header.patch_count for file in bag) for bag in bags]
    # Without --memory-gb the budget only decides what is kept in memory, so the model does not depend on the machine.
    limit_bytes = memory_budget_bytes(settings.memory_gb) if settings.memory_gb else math.inf
    return within_budget(hp, sizes, bags[0][0].header.width, limit_bytes)


def _memory_note(hp: Hyperparameters) -> str:
    values = hp.flat()
    if "kept_patches" in values:
        return f"To stay within --memory-gb, training samples from {values['kept_patches']} patches of each slide."
    return f"To stay within --memory-gb, a step takes at most {values['sampled_tiles']:,} patches."


def _as_stored(hp: Hyperparameters, earlier: ModelCard | None) -> dict[str, Any]:
    """The paper's recipe is as it always was, so an earlier model's spelling of it is kept, and with that the model."""
    if earlier and is_unchanged_recipe(earlier) and from_blended(earlier.recipe.hyperparameters) == hp:
        return earlier.recipe.hyperparameters
    return hp.flat()


def _model_key(data_key: str, weights_digest: str | None, earlier: ModelCard | None) -> str:
    if earlier and training_version_of(earlier) == TRAINING_VERSION:
        # Format 1's key was the data's alone.
        earlier_keys = [
            data_key,
            *(digest(data_key, weights_digest, version) for version in range(2, TRAINING_VERSION)),
        ]
        if same_weights([earlier.weights_digest, weights_digest]) and earlier.key in earlier_keys:
            return earlier.key
    return digest(data_key, weights_digest, TRAINING_VERSION)


def aggregator_name(aggregator: AggregatorClass) -> str:
    """The name of a user's class, or of the one inside a `functools.partial`."""
    if name := getattr(getattr(aggregator, "func", aggregator), "__name__", None):
        return name
    raise UsageError(
        f"aggregator= was given a {type(aggregator).__name__} object. Give its class, as each fold builds its own."
    )


def model_name(settings: TrainSettings, aggregator: AggregatorClass | None = None) -> str:
    """The name of the model's folder."""
    return folder_name(settings.name or (aggregator_name(aggregator) if aggregator else settings.model))


def settings_by_model(settings: TrainSettings, aggregator: AggregatorClass | None = None) -> dict[str, TrainSettings]:
    """By each model's name, the settings with its one target. Of several, each is named after its target."""
    name, targets = model_name(settings, aggregator), listed(settings.target)
    if len(targets) <= 1:
        return {name: settings}
    if len(targets) > MAX_TARGETS:
        raise UsageError(f"--target names {len(targets):,} columns, and the limit is {MAX_TARGETS:,}.")
    names = [f"{name}-{NOT_IN_A_NAME.sub('-', target)}" for target in targets]
    if len(set(map(str.casefold, names))) < len(names):
        raise UsageError(f"--target {', '.join(targets)} would give two models one name. Rename a column.")
    each = (
        dataclasses.replace(settings, target=target, name=name) for target, name in zip(targets, names, strict=True)
    )
    return {model_name(one): one for one in each}


def asked_hyperparameters(settings: TrainSettings, aggregator: AggregatorClass | None = None) -> Hyperparameters:
    """The recipe's values, with those of --set on top."""
    return resolve(CUSTOM if aggregator else settings.model, settings.recipe, settings.set)
