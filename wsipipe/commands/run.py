"""`wsipipe run`: tile, extract, train and draw heatmaps in one go."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from wsipipe.cohort.sheets import read_sheet
from wsipipe.commands.extract import extract
from wsipipe.commands.heatmap import heatmap
from wsipipe.commands.tile import tile
from wsipipe.commands.train import train
from wsipipe.errors import WsipipeError
from wsipipe.settings import (
    EncoderModule,
    ExtractSettings,
    RunSettings,
    TileSettings,
    TrainSettings,
    listed,
    option_names,
)
from wsipipe.steps.context import (
    Context,
    Places,
    SlidePaths,
    as_paths,
    command,
    require_gpu,
)
from wsipipe.steps.crossval.cohort_and_folds import label_and_split
from wsipipe.steps.crossval.study import asked_hyperparameters, idle_settings, settings_by_model
from wsipipe.steps.labelling import find_sheet
from wsipipe.workspace.features import Obstacle
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.records import cohort_records


@dataclass
class RunArguments(RunSettings, Places):
    """What `run` takes."""

    slides: SlidePaths = ()
    _: KW_ONLY
    encoder: str | EncoderModule = RunSettings.encoder  # type: ignore[assignment]


@command(RunArguments, RunSettings)
def run(arguments: RunArguments, context: Context) -> Outcome:
    """Tile slide files or folders, extract, train and draw heatmaps."""
    space, config, given = context
    # Each command gets only the options that were given, so that its section of the config file holds.
    for_tile, for_extract, for_train = (
        {name: given[name] for name in option_names(kind) if name in given}
        for kind in (TileSettings, ExtractSettings, TrainSettings)
    )
    extraction, training = config.settings(ExtractSettings, for_extract), config.settings(TrainSettings, for_train)
    require_gpu(extraction.gpu or training.gpu)
    asked_hyperparameters(training)
    paths, by_model = as_paths(arguments.slides), settings_by_model(training)
    place: dict[str, Any] = {"workspace": space, "config": arguments.config}

    own: dict[str, Any] = {} if isinstance(arguments.encoder, str) else {"encoder": arguments.encoder}

    tiled = tile(paths, **place, **for_tile)
    if not (tiled.done or tiled.reused):
        return tiled
    _check_sheet(space, training, list(by_model.values()), for_train, tiled.failed)
    extracted = extract(**place, **for_extract, **own, tiling=tiled.path.name)
    if not (extracted.done or extracted.reused):
        raise WsipipeError(f"No slide could be extracted. {next(iter(extracted.failed.values()), '')}")
    if tiled.failed or extracted.failed:  # they are named at the end, and do not stop the run
        for_train["skip_missing"] = True
    trained = train(**place, **for_train, features=extracted.path.name)
    outcome = Outcome(trained.path, [*tiled.lines, *extracted.lines, *trained.lines])
    for folder in trained.folders.values():
        drawn = heatmap(
            paths,
            **place,
            **own,
            manifest=config.settings(TileSettings, for_tile).manifest,
            model=folder.name,
            gpu=extraction.gpu,
            threads=training.threads,
            weights=extraction.weights,
        )
        outcome.lines += drawn.lines
        outcome.failed |= drawn.failed
        outcome.done, outcome.reused, outcome.next_command = drawn.done, drawn.reused, drawn.next_command
    outcome.failed |= trained.failed | extracted.failed | tiled.failed
    return outcome


def _check_sheet(
    space: Workspace,
    settings: TrainSettings,
    by_target: list[TrainSettings],
    given: dict[str, Any],
    failed: dict[str, str],
) -> None:
    """A mistake in the sheet should show now, and not after hours of extraction."""
    records = cohort_records(space)
    usable = {record.slide_id: record.fingerprint for record in records if record.slide_id not in failed}
    obstacles = {slide_id: Obstacle(reason, is_waiting=False) for slide_id, reason in failed.items()}
    sheet = find_sheet(space, settings, records)
    if len(by_target) > 1:
        read_sheet(sheet, listed(settings.target), headings=settings.headings)
    # Which regions of one scan overlap shows only in their patches, so `train` decides that.
    cores = {record.slide_id: number for number, record in enumerate(records) if record.regions}
    errors = []
    for one in by_target:
        try:
            cohort, plan = label_and_split(sheet, one, usable, obstacles, cores=cores)
            idle_settings(sheet, cohort, plan, one, given)
        except WsipipeError as error:
            errors.append(error)
    if len(errors) == len(by_target):  # a target that cannot be learnt does not stop the others
        raise errors[0]
