"""`wsipipe train`: cross-validate a model for each target, and keep its folds, predictions and report."""

import logging
import shlex
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from wsipipe.cohort.sheets import read_sheet
from wsipipe.errors import TooFewPatientsError, UsageError, WsipipeError
from wsipipe.recipes import ImportedRecipe
from wsipipe.settings import AggregatorClass, TrainSettings, listed
from wsipipe.steps.context import Context, OwnAggregator, Places, command, require_gpu
from wsipipe.steps.cropping import require_cut_alike
from wsipipe.steps.crossval.model_folder import renew_finished
from wsipipe.steps.crossval.storing import Trainer, require_replaceable, tidy_after, unfinished_work
from wsipipe.steps.crossval.study import (
    Material,
    Study,
    gather_material,
    idle_settings,
    model_name,
    plan_study,
    settings_by_model,
)
from wsipipe.steps.inference.model import Model
from wsipipe.steps.reports.lines import finding_lines
from wsipipe.steps.reports.pages import PAGE_FILE
from wsipipe.views.frames import data_frame
from wsipipe.views.summary import cohort_lines
from wsipipe.views.tables import Row
from wsipipe.workspace.files import read_json
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.migrations import predates_crop_check
from wsipipe.workspace.models import CARD_FILE, REPORT_FILE, Metrics, ModelCard, read_card
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.records import read_record

if TYPE_CHECKING:
    import pandas

log = logging.getLogger(__name__)


@dataclass
class TrainArguments(TrainSettings, OwnAggregator, Places):
    """What `train` takes."""


@dataclass(repr=False)
class TrainOutcome(Outcome):
    """What `train` made. With several targets, `path` holds their table, and `failed` is by target."""

    aggregator: AggregatorClass | None = None
    # By target
    folders: dict[str, Path] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    @cached_property
    def models(self) -> dict[str, Model]:
        """By target."""
        return {target: Model(folder, aggregator=self.aggregator) for target, folder in self.folders.items()}

    @property
    def model(self) -> Model:
        """The model at `path`."""
        if self.rows:
            raise UsageError(f"There is a model for each of {', '.join(self.folders)}. Take one from `.models`.")
        return next(iter(self.models.values()))

    @property
    def table(self) -> "pandas.DataFrame":
        """targets.csv. It is empty for a single target."""
        return data_frame(self.rows)


class _Job(NamedTuple):
    name: str
    study: Study
    earlier: ModelCard | None
    idle_settings: list[str]


@command(TrainArguments, TrainSettings)
def train(settings: TrainArguments, context: Context) -> TrainOutcome:
    """Train and cross-validate a model on the workspace's features, or one for each of several targets.

    `aggregator` is your own `nn.Module` class, to train in place of `model`.
    """
    space, config, given = context
    require_gpu(settings.gpu)
    if settings.aggregator and "model" in given:
        raise UsageError("aggregator= takes the place of model=. Leave one out; name= names the result.")
    material = gather_material(space, settings, config)
    is_chosen = settings.aggregator or {"model", "recipe", "set"} & {*given, *config.given(TrainSettings)}
    if material.is_slide_level and not is_chosen:
        settings = replace(settings, model="linear")
        material.notes.append("Each slide has one embedding and no patches to attend to, so the model is linear.")
    by_model = settings_by_model(settings, settings.aggregator)
    inventory = Inventory(space, just_checked=material.fingerprints.keys())
    if len(by_model) > 1:
        return _train_several(settings, by_model, material, inventory, context)
    job = _plan(*by_model.popitem(), settings.aggregator, material, context)
    outcome = _carry_out(job, Trainer(inventory, [job.study], settings), inventory)[0]
    outcome.lines[1:1] = material.notes
    return outcome


def _plan(
    name: str, settings: TrainSettings, aggregator: AggregatorClass | None, material: Material, context: Context
) -> _Job:
    folder = context.space.model_folder(name)
    earlier = read_json(folder / CARD_FILE, ModelCard)
    study = plan_study(context.space, material, settings, earlier, aggregator)
    require_replaceable(folder, earlier, study, settings)
    was_checked = earlier and earlier.key == study.key and not predates_crop_check(earlier)
    if not (settings.mixed_roi or was_checked):
        records = [material.records[name] for name in study.cohort.slide_ids if name in material.records]
        require_cut_alike(context.space, study.recipe.features, records)
    return _Job(
        name, study, earlier, idle_settings(study.sheet, study.cohort, study.plan, settings, context.given, aggregator)
    )


def _carry_out(job: _Job, trainer: Trainer, inventory: Inventory) -> tuple[TrainOutcome, Metrics]:
    name, study, earlier, idle = job
    folder, cohort = inventory.space.model_folder(name), study.cohort
    outcome = TrainOutcome(folder, cohort_lines(cohort) + study.notes, aggregator=study.aggregator)
    outcome.folders[cohort.target.column] = folder
    outcome.name_all("Settings that do nothing here", idle)
    outcome.next_command = _next_command(inventory.space, name, study)
    earlier_work = unfinished_work(folder)
    if earlier and earlier.key == study.key and (metrics := renew_finished(inventory, name, earlier, study)):
        outcome.reused = cohort.slide_ids
    else:
        log.info("Training %s on %s.", name, outcome.lines[0])
        metrics = trainer.train_and_store(name, study, outcome)
        outcome.done = cohort.slide_ids
    tidy_after(inventory, name, study, earlier_work)
    if len(inventory.recipes) > 1:
        outcome.lines.append(f"Features: {study.recipe.features.name}")
    outcome.lines += [
        f"Splits: {study.plan.description}",
        *finding_lines(metrics),
        f"Model {name}{' is already up to date' if outcome.reused else ''} in {folder}",
        f"Report: {folder / REPORT_FILE}",
    ]
    return outcome, metrics


def _train_several(
    settings: TrainArguments,
    by_model: dict[str, TrainSettings],
    material: Material,
    inventory: Inventory,
    context: Context,
) -> TrainOutcome:
    """All are planned before any is trained. A target that cannot be learnt does not stop the others."""
    from wsipipe.steps.reports.targets import target_lines, write_targets  # the plotting library is slow to import

    read_sheet(material.sheet, listed(settings.target), headings=settings.headings)  # a mistyped column stops them all
    folder = context.space.comparison_folder(f"{model_name(settings, settings.aggregator)}-targets")
    outcome = TrainOutcome(folder, list(material.notes), aggregator=settings.aggregator)
    jobs, errors = [], dict[str, WsipipeError]()
    for name, own in by_model.items():
        try:
            jobs.append(_plan(name, own, settings.aggregator, material, context))
        except WsipipeError as error:
            errors[str(own.target)] = error

    trainer, models = Trainer(inventory, [job.study for job in jobs], settings), {}
    for job in jobs:
        try:
            of_one, metrics = _carry_out(job, trainer, inventory)
        except TooFewPatientsError as error:
            errors[job.study.cohort.target.column] = error
            continue
        log.info("%s", "\n".join(of_one.lines))
        models[job.name], outcome.next_command = (read_card(of_one.path), metrics), of_one.next_command
        outcome.folders |= of_one.folders
        outcome.done = sorted({*outcome.done, *of_one.done})
        outcome.reused = sorted({*outcome.reused, *of_one.reused}.difference(outcome.done))
    if not models:
        raise next(iter(errors.values()))
    outcome.failed |= {target: str(error) for target, error in errors.items()}
    table = write_targets(folder, models, outcome.failed)
    outcome.rows = table.plain_rows
    outcome.lines += [*target_lines(table), f"Table: {folder / PAGE_FILE}"]
    return outcome


def _next_command(space: Workspace, name: str, study: Study) -> str:
    example = max(study.cohort.bags, key=lambda bag: bag.value).slide_ids[0]
    record = None if isinstance(study.recipe.features, ImportedRecipe) else read_record(space, example)
    path = record.locate(space) if record else None
    can_draw = study.files[0][0].header.has_coordinates
    words = ["wsipipe", "heatmap", str(path or "SLIDES")] if can_draw else ["wsipipe", "predict"]
    if set(space.models()) - {name}:
        words += ["--model", name]
    return shlex.join(words)
