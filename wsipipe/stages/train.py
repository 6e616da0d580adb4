"""`wsipipe train`: cross-validate a model, and keep its folds, predictions and report."""

import importlib.metadata
import logging
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wsipipe.cohort.summary import cohort_lines, finding_lines, summary_lines
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.recipes import ImportedRecipe, differences
from wsipipe.results import Cohort
from wsipipe.settings import TrainSettings
from wsipipe.stages.context import PathLike, open_workspace, require_gpu
from wsipipe.stages.currency import Sources
from wsipipe.stages.model_folder import (
    keep_earlier,
    renew_comparisons_with,
    renew_finished,
    with_sources,
    write_findings,
)
from wsipipe.stages.study import Study, idle_settings, memory_budget_bytes, plan_study
from wsipipe.workspace.batch import Outcome, some_of
from wsipipe.workspace.files import atomic, read_json, remove, write_bytes
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.models import (
    CARD_FILE,
    NOVELTY_FILE,
    REPORT_FILE,
    Metrics,
    ModelCard,
    files_of,
    fold_path,
    write_checksums,
)
from wsipipe.workspace.patients import Link, Patients
from wsipipe.workspace.records import read_record
from wsipipe.workspace.retiring import retire_results_of_model

log = logging.getLogger(__name__)

_VALUES_FOR_THREADS = 2**18  # on smaller bags, waking a second thread costs more than it saves


def model_name(settings: TrainSettings) -> str:
    name = settings.name or settings.model
    if re.search(r"^\.|[/\\\x00-\x1f]", name) or len(name.encode()) > 200:
        raise UsageError(f"--name {name!r} must be a folder name of up to 200 bytes, with no slash or leading dot.")
    return name


def train(*, workspace: PathLike | None = None, config: PathLike | None = None, **options: Any) -> Outcome:
    """Train and evaluate a model on the workspace's features. `options` are TrainSettings."""
    space, configured = open_workspace(workspace, config)
    settings = configured.settings(TrainSettings, options)
    require_gpu(settings.gpu)
    name = model_name(settings)
    folder = space.model_folder(name)
    earlier = read_json(folder / CARD_FILE, ModelCard)
    study = plan_study(space, settings, configured, earlier)
    _require_replaceable(folder, earlier, study, settings)
    idle = idle_settings(study.sheet, study.cohort, study.plan, settings, options)
    outcome = Outcome(folder, cohort_lines(study.cohort) + study.notes, next_command=_next_command(space, name, study))
    outcome.name_all("Settings that do nothing here", idle)
    slide_ids = study.cohort.slide_ids
    sources = Sources(space, just_checked=set(slide_ids))
    if earlier and earlier.key == study.key and (metrics := renew_finished(sources, name, earlier, study)):
        outcome.reused = slide_ids
    else:
        log.info("Training %s on %s.", name, outcome.lines[0])
        outcome.done, metrics = slide_ids, _train_and_store(sources, name, study, settings, outcome)
    outcome.lines += [f"Features: {study.recipe.features.name}"] * (len(sources.recipes) > 1)
    outcome.lines += [
        f"Splits: {study.plan.description}",
        *summary_lines(metrics.evaluation),
        *finding_lines(metrics.site_audit, metrics.comparisons),
        f"Model {name}{' is already up to date' if outcome.reused else ''} in {folder}",
        f"Report: {folder / REPORT_FILE}",
    ]
    return outcome


def _require_replaceable(folder: Path, old: ModelCard | None, study: Study, settings: TrainSettings) -> None:
    if old is None or old.key == study.key or settings.overwrite:
        return
    if changes := list(differences(old.recipe, study.recipe)):
        raise WsipipeError(
            f"{folder} holds a finished model with other settings: {some_of(changes)}. "
            "Give the new one a --name, or add --overwrite."
        )


def _train_and_store(sources: Sources, name: str, study: Study, settings: TrainSettings, outcome: Outcome) -> Metrics:
    # Only now is torch needed, so that a run with nothing to do is quick.
    import safetensors.numpy

    from wsipipe.cohort.novelty import fit_novelty
    from wsipipe.stages.devices import find_devices, torch_threads
    from wsipipe.stages.fold_files import write_fold
    from wsipipe.stages.training import Training

    space, folder, cohort = sources.space, outcome.path, study.cohort
    checkpoints = folder.with_name(f".{folder.name}-{study.key[:8]}.tmp")
    values = sum(file.header.patch_count * file.header.width for files in study.files for file in files)
    with torch_threads(settings.threads or (1 if values < _VALUES_FOR_THREADS * len(study.files) else None)):
        training = Training(study, memory_budget_bytes(settings), find_devices(settings.gpu)[0])
        folds, means = training.run(checkpoints, folder), training.mean_features()
    card = ModelCard(
        key=study.key,
        features_key=study.features_key,
        wsipipe_version=importlib.metadata.version("wsipipe"),
        recipe=study.recipe,
        weights_digest=study.weights_digest,
        width=study.files[0][0].header.width,
        cohort=cohort,
        plan=study.plan,
        results=[result for _, result in folds],
    )
    learnt = sorted({bag for fold in study.plan.folds for bag in (*fold.train, *fold.val)})
    reference = fit_novelty(means[learnt], [cohort.bags[bag].group for bag in learnt])
    with atomic(folder) as new:
        for index, fold in enumerate(folds):
            write_fold(fold_path(new, index), *fold)
        write_bytes(new / NOVELTY_FILE, safetensors.numpy.save(reference))
        metrics = write_findings(sources, new, name, with_sources(card, space, study), means)
        write_checksums(new, files_of(card))
        old = read_json(folder / CARD_FILE, ModelCard)
        _require_replaceable(folder, old, study, settings)  # another run may have finished meanwhile
        if not settings.overwrite or (old and old.key == study.key):
            keep_earlier(folder, new, study.key, outcome)
    remove(checkpoints)
    Patients(space).add(_links(cohort))
    if old is None or old.key != study.key:
        if retire_results_of_model(space, name, study.key):
            outcome.lines.append("The earlier model's predictions and heatmaps are in .replaced in their folders.")
        renew_comparisons_with(sources, name)
    return metrics


def _links(cohort: Cohort) -> Iterator[Link]:
    for bag in cohort.bags:
        if not bag.case_is_assumed:
            yield from (Link(*slide, bag.case_id) for slide in zip(bag.slide_ids, bag.fingerprints, strict=True))


def _next_command(space: Workspace, name: str, study: Study) -> str:
    model = f" --model {shlex.quote(name)}" if set(space.models()) - {name} else ""
    example = max(study.cohort.bags, key=lambda bag: bag.value).slide_ids[0]
    record = None if isinstance(study.recipe.features, ImportedRecipe) else read_record(space, example)
    return f"wsipipe heatmap {shlex.quote(str(record.locate(space) or 'SLIDES')) if record else 'SLIDES'}{model}"
