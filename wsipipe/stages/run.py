"""`wsipipe run`: tile, extract, train and draw heatmaps in one go."""

from typing import Any

from wsipipe.errors import WsipipeError
from wsipipe.mil.config import resolve
from wsipipe.settings import NOT_FOR_RUN, RUN_SECTIONS, ExtractSettings, TrainSettings, require_known
from wsipipe.stages.context import PathLike, SlidePaths, as_paths, open_workspace, require_gpu
from wsipipe.stages.extract import extract
from wsipipe.stages.heatmap import heatmap
from wsipipe.stages.study import find_sheet, idle_settings, label_and_split
from wsipipe.stages.tile import tile
from wsipipe.stages.train import model_name, train
from wsipipe.workspace.batch import Outcome
from wsipipe.workspace.features import Obstacle
from wsipipe.workspace.records import cohort_records


def run(
    slides: SlidePaths, *, workspace: PathLike | None = None, config: PathLike | None = None, **options: Any
) -> Outcome:
    """Run the four stages on slide files or folders. `options` are those of `tile`, `extract` and `train`."""
    space, configured = open_workspace(workspace, config)
    known = {name for kind in RUN_SECTIONS for name in kind.__struct_fields__} - set(NOT_FOR_RUN)
    require_known(options, sorted(known))
    tiling, extraction, training = (
        {name: value for name, value in options.items() if name in kind.__struct_fields__} for kind in RUN_SECTIONS
    )
    extract_settings, settings = (
        configured.settings(ExtractSettings, extraction),
        configured.settings(TrainSettings, training),
    )
    require_gpu(extract_settings.gpu or settings.gpu)
    resolve(settings.model, settings.recipe, settings.set)
    paths, name, place = as_paths(slides), model_name(settings), {"workspace": space, "config": config}

    tiled = tile(paths, **place, **tiling)
    if not (tiled.done or tiled.reused):
        return tiled
    # A mistake in the sheet should show now, and not after hours of extraction.
    records = cohort_records(space)
    usable = {record.slide_id: record.fingerprint for record in records if record.slide_id not in tiled.failed}
    obstacles = {slide_id: Obstacle(reason, is_waiting=False) for slide_id, reason in tiled.failed.items()}
    sheet = find_sheet(space, settings, records)
    idle_settings(sheet, *label_and_split(sheet, settings, usable, obstacles), settings, training)
    extracted = extract(**place, **extraction, tiling=tiled.path.name)
    if not (extracted.done or extracted.reused):
        raise WsipipeError(f"No slide could be extracted. {next(iter(extracted.failed.values()), '')}")
    # Slides that failed just now are named at the end, and do not stop the run.
    trained = train(
        **place, **training, features=extracted.path.name, skip_missing=bool(tiled.failed or extracted.failed) or None
    )
    gpu, threads, weights = extract_settings.gpu, settings.threads, extract_settings.weights
    drawn = heatmap(paths, **place, model=name, gpu=gpu, threads=threads, weights=weights)
    stages = (tiled, extracted, trained, drawn)
    lines, failed = [line for stage in stages for line in stage.lines], drawn.failed | extracted.failed | tiled.failed
    return Outcome(trained.path, lines, drawn.done, drawn.reused, failed, drawn.next_command)
