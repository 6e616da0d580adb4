"""`wsipipe train`: cross-validate a model, and keep its folds, predictions and report."""

import logging
import shlex
from dataclasses import dataclass
from functools import cached_property

from wsipipe.errors import UsageError
from wsipipe.recipes import ImportedRecipe
from wsipipe.settings import AggregatorClass, TrainSettings
from wsipipe.steps.context import Context, OwnAggregator, Places, command, require_gpu
from wsipipe.steps.crossval.model_folder import (
    renew_finished,
)
from wsipipe.steps.crossval.storing import require_replaceable, train_and_store
from wsipipe.steps.crossval.study import Study, idle_settings, model_name, plan_study
from wsipipe.steps.inference.model import Model
from wsipipe.views.summary import cohort_lines, finding_lines, summary_lines
from wsipipe.workspace.files import read_json
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.models import (
    CARD_FILE,
    REPORT_FILE,
    ModelCard,
)
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.records import read_record

log = logging.getLogger(__name__)


@dataclass
class TrainArguments(TrainSettings, OwnAggregator, Places):
    """What `train` takes."""


@dataclass(repr=False)
class TrainOutcome(Outcome):
    """What `train` made."""

    aggregator: AggregatorClass | None = None

    @cached_property
    def model(self) -> Model:
        """The model at `path`."""
        return Model(self.path, aggregator=self.aggregator)


@command(TrainArguments, TrainSettings)
def train(settings: TrainArguments, context: Context) -> TrainOutcome:
    """Train and cross-validate a model on the workspace's features.

    `aggregator` is your own `nn.Module` class, to train in place of `model`.
    """
    space, config, given = context
    require_gpu(settings.gpu)
    if settings.aggregator and "model" in given:
        raise UsageError("aggregator= takes the place of model=. Leave one out; name= names the result.")
    name = model_name(settings, settings.aggregator)
    folder = space.model_folder(name)
    earlier = read_json(folder / CARD_FILE, ModelCard)
    study = plan_study(space, settings, config, earlier, settings.aggregator)
    require_replaceable(folder, earlier, study, settings)
    idle = idle_settings(study.sheet, study.cohort, study.plan, settings, given, settings.aggregator)
    outcome = TrainOutcome(folder, cohort_lines(study.cohort) + study.notes, aggregator=settings.aggregator)
    outcome.name_all("Settings that do nothing here", idle)
    outcome.next_command = _next_command(space, name, study)

    slide_ids = study.cohort.slide_ids
    inventory = Inventory(space, just_checked=set(slide_ids))
    if earlier and earlier.key == study.key and (metrics := renew_finished(inventory, name, earlier, study)):
        outcome.reused = slide_ids
    else:
        log.info("Training %s on %s.", name, outcome.lines[0])
        metrics = train_and_store(inventory, name, study, settings, outcome)
        outcome.done = slide_ids
    if len(inventory.recipes) > 1:
        outcome.lines.append(f"Features: {study.recipe.features.name}")
    outcome.lines += [
        f"Splits: {study.plan.description}",
        *summary_lines(metrics.evaluation),
        *finding_lines(metrics.site_audit, metrics.comparisons, metrics.parts),
        f"Model {name}{' is already up to date' if outcome.reused else ''} in {folder}",
        f"Report: {folder / REPORT_FILE}",
    ]
    return outcome


def _next_command(space: Workspace, name: str, study: Study) -> str:
    example = max(study.cohort.bags, key=lambda bag: bag.value).slide_ids[0]
    record = None if isinstance(study.recipe.features, ImportedRecipe) else read_record(space, example)
    path = record.locate(space) if record else None
    words = ["wsipipe", "heatmap", str(path or "SLIDES")]
    if set(space.models()) - {name}:
        words += ["--model", name]
    return shlex.join(words)
