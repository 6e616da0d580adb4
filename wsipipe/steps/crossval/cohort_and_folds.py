"""Labels the slides that have features, and takes their folds from the user or from an earlier model, or deals them."""

from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from wsipipe.cohort.fold_sheets import GivenFolds, folds_in_sheet, read_folds
from wsipipe.cohort.given_plan import plan_given, within_folds
from wsipipe.cohort.labels import NO_FEATURES, load_cohort, read_label_sheet
from wsipipe.cohort.matching import NO_ROW
from wsipipe.cohort.patient_checks import require_named_patients
from wsipipe.cohort.sheets import Sheet
from wsipipe.cohort.splits import plan_folds
from wsipipe.cohort.targets import require_status_as_named
from wsipipe.cohort.variables import with_covariates, with_subgroups
from wsipipe.diagnoses import is_benign
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.results import Cohort, Plan, Target, counted
from wsipipe.settings import TrainSettings, listed
from wsipipe.steps.context import existing
from wsipipe.steps.labelling import target_of
from wsipipe.user_files import FrameSheet, SheetSource
from wsipipe.workspace.features import NOT_EXTRACTED, Obstacle
from wsipipe.workspace.files import read_json
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.models import (
    CARD_FILE,
    ModelCard,
)
from wsipipe.workspace.outcome import some_of

FOR_PREDICTION = "imported for prediction; import it with --join to train on it"


def _keeps_its_positive_class(target: Target, earlier_classes: tuple[str, ...]) -> bool:
    """A better guess must not flip a stored model, unless that one took the benign class for the positive one."""
    is_flipped = len(earlier_classes) == 2 and target.classes == earlier_classes[::-1]
    is_guessed = target.task == "classification" and target.positive is None
    return is_flipped and is_guessed and not is_benign(earlier_classes[1])


def label_and_split(
    sheet: SheetSource,
    settings: TrainSettings,
    fingerprints: Mapping[str, str],
    obstacles: Mapping[str, Obstacle],
    remedy: str = "",
    earlier_classes: tuple[str, ...] = (),
    predecessor: Callable[[Cohort], ModelCard | None] = lambda _: None,
    cores: Mapping[str, int] | None = None,
) -> tuple[Cohort, Plan]:
    """`remedy` is the command that makes missing features. `predecessor` gives the model whose folds are kept."""
    table = read_label_sheet(sheet, target_of(settings), settings.headings)
    reasons = {slide_id: obstacle.reason for slide_id, obstacle in obstacles.items()}
    require_status_as_named(table, target_of(settings))

    def load(target: Target) -> Cohort:
        return load_cohort(table, target, fingerprints, reasons, pool_patients=settings.pool_patients, cores=cores)

    cohort = load(target_of(settings))
    if _keeps_its_positive_class(cohort.target, earlier_classes):
        cohort = load(msgspec.structs.replace(cohort.target, classes=earlier_classes))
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
    require_named_patients(table, cohort.bags)
    # Slides that were imported for prediction are no part of the study, unless its sheet labels them.
    exclusions = (
        left for left in cohort.exclusions if (left.reason, reasons.get(left.name)) != (NO_ROW, FOR_PREDICTION)
    )
    cohort = msgspec.structs.replace(cohort, exclusions=tuple(exclusions))
    if settings.specificity and not (cohort.target.is_binary or len(cohort.target.classes) == 1):
        raise UsageError(f"--specificity needs two classes, which {cohort.target.column} is not. Leave it out.")
    if given := _given_folds(table, settings, cohort):
        cohort = within_folds(cohort, given)
    cohort = with_covariates(cohort, table, listed(settings.covariates))
    cohort = with_subgroups(cohort, table, listed(settings.subgroups))
    if given:
        return cohort, plan_given(cohort, given, settings.repeats, settings.group_by, settings.seed)
    earlier = (card.cohort, card.plan) if (card := predecessor(cohort)) else None
    return cohort, plan_folds(cohort, settings.folds, settings.repeats, settings.group_by, settings.seed, earlier)


def _given_folds(table: Sheet, settings: TrainSettings, cohort: Cohort) -> GivenFolds | None:
    if isinstance(settings.splits, FrameSheet):
        return read_folds(settings.splits, cohort)
    if settings.splits:
        path = Path(settings.splits).expanduser()
        return read_folds(path if path.is_dir() else existing(path, "--splits"), cohort)
    has_folds = any(table.column("fold")) and not any(bag.split for bag in cohort.bags)
    return folds_in_sheet(table.only("slide_id", "case_id", "sample_id", "fold"), cohort) if has_folds else None


def predecessor_of(
    space: Workspace, settings: TrainSettings, earlier: ModelCard | None, cohort: Cohort
) -> ModelCard | None:
    """The model's earlier version; or else another model of this very cohort, so that the two can be compared."""

    def is_dealt_alike(card: ModelCard) -> bool:
        has_same = (
            getattr(card.recipe, name) == getattr(settings, name) for name in ("folds", "repeats", "seed", "group_by")
        )
        own, wanted = (msgspec.structs.replace(one, positive=None) for one in (card.recipe.target, target_of(settings)))
        return all(has_same) and own == wanted and not card.plan.is_given

    def labels_of(one: Cohort) -> list[tuple[str, str | float, bool]]:
        classes = one.target.classes
        return [(bag.name, classes[int(bag.value)] if classes else bag.value, bag.event) for bag in one.bags]

    if earlier and is_dealt_alike(earlier):
        return earlier
    others = (read_json(space.model_folder(name) / CARD_FILE, ModelCard) for name in space.models())
    alike = (card for card in others if card and is_dealt_alike(card))
    return next((card for card in alike if labels_of(card.cohort) == labels_of(cohort)), None)
