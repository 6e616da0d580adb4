"""Turns `train`'s settings into a labelled cohort and its folds. Nothing here needs torch."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from wsipipe.cohort.labels import NO_FEATURES, load_cohort
from wsipipe.cohort.matching import NO_ROW
from wsipipe.cohort.splits import plan_folds
from wsipipe.diagnoses import is_benign
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.mil.config import TRAINING_VERSION, resolve, unused
from wsipipe.mil.memory import within_budget
from wsipipe.recipes import digest, same_weights
from wsipipe.resources import cpu_allowance, memory_allowance_bytes
from wsipipe.results import Cohort, Plan, Target, counted
from wsipipe.settings import Config, TrainSettings
from wsipipe.stages.choices import choose_features, extract_command
from wsipipe.stages.context import existing
from wsipipe.stages.freshness import check_slides
from wsipipe.stages.intake import identities
from wsipipe.workspace.batch import Outcome, some_of
from wsipipe.workspace.features import NOT_EXTRACTED, Account, FeatureFile, FeatureSet, Obstacle, features_key
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.migrations import training_version_of
from wsipipe.workspace.models import ModelCard, TrainingRecipe
from wsipipe.workspace.records import SlideRecord, cohort_records

_FOR_PREDICTION = "imported for prediction; import it with --join to train on it"
_SHEET_NAMES = ("labels.csv", "labels.tsv", "labels.xlsx")


class Study(NamedTuple):
    key: str
    features_key: str
    recipe: TrainingRecipe
    cohort: Cohort
    plan: Plan
    # For each bag of the cohort
    files: list[list[FeatureFile]]
    weights_digest: str | None
    sheet: Path
    notes: list[str]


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


def memory_budget_bytes(settings: TrainSettings) -> int:
    return int(settings.memory_gb * 1e9) if settings.memory_gb else memory_allowance_bytes() // 2


def target_of(settings: TrainSettings) -> Target:
    if settings.time and settings.task != "classification":
        raise UsageError("--time trains for survival, which does not go with --task. Leave one out.")
    if settings.time and settings.target not in ("label", settings.time):
        raise UsageError("--time trains for survival, which does not go with --target. Leave one out.")
    task = "survival" if settings.time else settings.task
    return Target(task, settings.time or settings.target, settings.event, settings.censored, settings.positive)


def _keeps_its_positive_class(target: Target, earlier_classes: tuple[str, ...]) -> bool:
    """A better guess must not flip a stored model, unless that one took the benign class for the positive one."""
    is_flipped = len(earlier_classes) == 2 and target.classes == earlier_classes[::-1]
    return is_flipped and target.positive is None and not is_benign(earlier_classes[1])


def label_and_split(
    sheet: Path,
    settings: TrainSettings,
    fingerprints: Mapping[str, str],
    obstacles: Mapping[str, Obstacle],
    remedy: str = "",
    earlier_classes: tuple[str, ...] = (),
) -> tuple[Cohort, Plan]:
    """`remedy` is the command that makes missing features."""
    reasons = {slide_id: obstacle.reason for slide_id, obstacle in obstacles.items()}
    cohort = load_cohort(sheet, target_of(settings), fingerprints, reasons, pool_patients=settings.pool_patients)
    if _keeps_its_positive_class(cohort.target, earlier_classes):
        target = msgspec.structs.replace(cohort.target, classes=earlier_classes)
        cohort = load_cohort(sheet, target, fingerprints, reasons, pool_patients=settings.pool_patients)
    waiting = [
        left.name if left.detail == NOT_EXTRACTED else f"{left.name} ({left.detail})"
        for left in cohort.exclusions
        if left.reason == NO_FEATURES and obstacles[left.name].is_waiting
    ]
    if waiting and not settings.skip_missing:
        raise WsipipeError(
            f"{sheet}: there are no features yet for {counted(len(waiting), 'labelled slide')}: {some_of(waiting)}. "
            f"Run `{remedy}`, or add --skip-missing to train without them."
        )
    if settings.pool_patients and all(bag.case_is_assumed for bag in cohort.bags):
        raise UsageError(f"--pool-patients needs patients, and {sheet} names none. Add a case_id column.")
    # Slides that were imported for prediction are no part of the study, unless its sheet labels them.
    exclusions = (
        left for left in cohort.exclusions if (left.reason, reasons.get(left.name)) != (NO_ROW, _FOR_PREDICTION)
    )
    cohort = msgspec.structs.replace(cohort, exclusions=tuple(exclusions))
    return cohort, plan_folds(cohort, settings.folds, settings.repeats, settings.group_by, settings.seed)


def idle_settings(
    sheet: Path, cohort: Cohort, plan: Plan, settings: TrainSettings, flags: Mapping[str, Any]
) -> list[str]:
    """A flag that can do nothing is refused. A config file serves many runs, so its idle settings are only named."""
    has_own_split = plan.grouped_by == "split"
    if has_own_split and flags.get("folds") is not None:
        raise UsageError(f"--folds does not go with the split column of {sheet}. Leave out one or the other.")
    hyperparameters = resolve(settings.model, settings.recipe, settings.set)
    idle = settings.set.keys() & unused(hyperparameters, cohort.target.task)
    if (given := flags.get("set")) and given.keys() <= idle:
        raise UsageError(f"--set {', '.join(given)} does nothing in this model and task. See docs/methods.md.")
    return sorted(idle) + ["folds"] * (has_own_split and settings.folds != TrainSettings().folds)


def _training_features(features: FeatureSet, records: list[SlideRecord]) -> tuple[Account, dict[str, str]]:
    """The cohort's features, and what each slide that has them is known by."""
    files, obstacles = features.account(records)
    obstacles |= {name: Obstacle(_FOR_PREDICTION, False) for name, file in files.items() if not file.header.in_cohort}
    files = {name: file for name, file in files.items() if file.header.in_cohort}
    by_record = {} if features.is_imported else identities(records)
    return Account(files, obstacles), {
        name: by_record.get(name, file.header.fingerprint) for name, file in files.items()
    }


def plan_study(space: Workspace, settings: TrainSettings, config: Config, earlier: ModelCard | None = None) -> Study:
    """`earlier` is the stored model of this name, whose key is kept if it is the same model."""
    asked_for = resolve(settings.model, settings.recipe, settings.set)
    features, records = FeatureSet(space, choose_features(space, settings.features, config)), cohort_records(space)
    sheet, checking = find_sheet(space, settings, records), Outcome(space.root)
    if not features.is_imported:
        records = [
            slide.record for slide in check_slides(space, records, checking, settings.threads or cpu_allowance())
        ]
    (files, obstacles), fingerprints = _training_features(features, records)
    checking.name_all("Unreadable just now, so their stored features were used", sorted(checking.failed.keys() & files))
    remedy = extract_command(space.feature_sets()[features.recipe.name])
    was_guessed = earlier and earlier.recipe.target.positive is None
    earlier_classes = earlier.cohort.target.classes if earlier and was_guessed else ()
    cohort, plan = label_and_split(sheet, settings, fingerprints, obstacles, remedy, earlier_classes)
    bags = [[files[slide_id] for slide_id in bag.slide_ids] for bag in cohort.bags]
    digests = {file.header.weights_digest or "" for bag in bags for file in bag}
    if not same_weights(digests):
        raise WsipipeError(
            f"{features.folder} mixes two sets of encoder weights: weights_digest differs. Delete it and extract again."
        )
    sizes = [sum(file.header.patch_count for file in bag) for bag in bags]
    # Without --memory-gb the budget only decides what is kept in memory, so the model does not depend on the machine.
    limit_bytes = memory_budget_bytes(settings) if settings.memory_gb else math.inf
    affordable = within_budget(asked_for, sizes, bags[0][0].header.width, limit_bytes)
    if affordable != asked_for:
        checking.lines.append(f"To stay within --memory-gb, a step takes at most {affordable.sampled_tiles:,} patches.")
    hyperparameters = msgspec.to_builtins(affordable)
    recipe = TrainingRecipe(
        features.recipe,
        cohort.sheet,
        target_of(settings),
        hyperparameters,
        settings.folds,
        settings.repeats,
        settings.seed,
        settings.group_by,
        settings.pool_patients,
    )
    inputs, weights_digest = (
        features_key(file.header.key for bag in bags for file in bag),
        max(digests, key=len) or None,
    )
    data_key = digest(hyperparameters, settings.seed, cohort.target, cohort.bags, plan.folds, inputs)
    key = digest(data_key, weights_digest, TRAINING_VERSION)
    # Format 1's key was the data's alone.
    if earlier and earlier.key == data_key and same_weights([earlier.weights_digest, weights_digest]):
        key = data_key if training_version_of(earlier) == TRAINING_VERSION else key
    return Study(key, inputs, recipe, cohort, plan, bags, weights_digest, sheet, checking.lines)
