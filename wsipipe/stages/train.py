"""`wsipipe train`: cross-validate a model, and keep its folds, predictions and report."""

import importlib.metadata
import logging
import re
import shlex
import shutil
from pathlib import Path
from typing import Any

from wsipipe.cohort.summary import cohort_lines, finding_lines, summary_lines
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.recipes import ImportedRecipe, differences
from wsipipe.resources import memory_allowance_bytes
from wsipipe.settings import TrainSettings
from wsipipe.stages.context import PathLike, open_workspace, require_gpu
from wsipipe.stages.study import Study, plan_study
from wsipipe.workspace.batch import Outcome, some_of
from wsipipe.workspace.files import atomic, read_json, remove, write_bytes, write_json
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.models import (
    CARD_FILE,
    METRICS_FILE,
    NOVELTY_FILE,
    REPORT_FILE,
    Metrics,
    ModelCard,
    fold_path,
    read_card,
)
from wsipipe.workspace.records import read_record

log = logging.getLogger(__name__)

_PREDICTIONS_FILE, _SPLITS_FILE = "predictions.csv", "splits.csv"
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
    study, folder = plan_study(space, settings, configured), space.model_folder(name)
    _require_replaceable(folder, study, settings)
    slide_ids = [slide_id for bag in study.cohort.bags for slide_id in bag.slide_ids]
    outcome = Outcome(folder, cohort_lines(study.cohort), next_command=_next_command(space, name, study))
    if metrics := _finished_metrics(folder, study):
        outcome.reused = slide_ids
    else:
        log.info("Training %s on %s.", name, outcome.lines[0])
        outcome.done, metrics = slide_ids, _train_and_store(space, name, study, settings, outcome)
    outcome.lines += [
        f"Splits: {study.plan.description}",
        *summary_lines(metrics.evaluation),
        *finding_lines(metrics.site_audit, metrics.comparisons),
        f"Model {name}{' is already up to date' if outcome.reused else ''} in {folder}",
        f"Report: {folder / REPORT_FILE}",
    ]
    return outcome


def _require_replaceable(folder: Path, study: Study, settings: TrainSettings) -> None:
    if settings.overwrite or not (folder / CARD_FILE).exists():
        return
    old = read_card(folder)
    if old.key != study.key and (changes := list(differences(old.recipe, study.recipe))):
        raise WsipipeError(
            f"{folder} holds a finished model with other settings: {some_of(changes)}. "
            "Give the new one a --name, or add --overwrite."
        )


def _finished_metrics(folder: Path, study: Study) -> Metrics | None:
    card = read_json(folder / CARD_FILE, ModelCard)
    files = [folder / name for name in (REPORT_FILE, NOVELTY_FILE, _PREDICTIONS_FILE, _SPLITS_FILE)]
    files += [fold_path(folder, index) for index in range(len(study.plan.folds))]
    if card and (card.key, card.cohort) == (study.key, study.cohort) and all(file.exists() for file in files):
        return read_json(folder / METRICS_FILE, Metrics)
    return None


def _train_and_store(space: Workspace, name: str, study: Study, settings: TrainSettings, outcome: Outcome) -> Metrics:
    # Only now are torch and the plotting library needed, so that a run with nothing to do is quick.
    import safetensors.numpy

    from wsipipe.cohort.novelty import fit_novelty
    from wsipipe.cohort.tables import predictions_csv, splits_csv
    from wsipipe.stages.devices import find_devices, torch_threads
    from wsipipe.stages.fold_files import write_fold
    from wsipipe.stages.reporting import compare_with_others, write_evaluation
    from wsipipe.stages.training import Training

    folder, cohort = outcome.path, study.cohort
    checkpoints = folder.with_name(f".{name}-{study.key[:8]}.tmp")
    budget_bytes = int(settings.memory_gb * 1e9) if settings.memory_gb else memory_allowance_bytes() // 2
    values = sum(file.header.patch_count * file.header.width for files in study.files for file in files)
    with torch_threads(settings.threads or (1 if values < _VALUES_FOR_THREADS * len(study.files) else None)):
        training = Training(study, budget_bytes, find_devices(settings.gpu)[0])
        folds, means = training.run(checkpoints, folder), training.mean_features()
    header, version = study.files[0][0].header, importlib.metadata.version("wsipipe")
    results = [result for _, result in folds]
    card = ModelCard(
        study.key,
        study.features_key,
        version,
        study.recipe,
        header.weights_digest,
        header.width,
        cohort,
        study.plan,
        results,
    )
    learnt = sorted({bag for fold in study.plan.folds for bag in (*fold.train, *fold.val)})
    reference = fit_novelty(means[learnt], [cohort.bags[bag].group for bag in learnt])
    with atomic(folder) as new:
        for index, fold in enumerate(folds):
            write_fold(fold_path(new, index), *fold)
        write_bytes(new / NOVELTY_FILE, safetensors.numpy.save(reference))
        write_bytes(new / _SPLITS_FILE, splits_csv(cohort, study.plan).encode())
        write_bytes(new / _PREDICTIONS_FILE, predictions_csv(cohort, card.held_out).encode())
        metrics = write_evaluation(new, name, card, means, comparisons=compare_with_others(space, name, card))
        write_json(new / CARD_FILE, card)
        _require_replaceable(folder, study, settings)  # another run may have finished meanwhile
        if not settings.overwrite:
            _keep_earlier(folder, new, study, outcome)
    remove(checkpoints)
    return metrics


def _keep_earlier(folder: Path, new: Path, study: Study, outcome: Outcome) -> None:
    """Retraining on changed data loses nothing: neither the earlier model nor files that the user put with it."""
    old = read_json(folder / CARD_FILE, ModelCard)
    if old and old.key != study.key:
        kept = folder.parent / ".replaced" / f"{folder.name}-{old.key[:8]}"
        shutil.copytree(folder, kept, dirs_exist_ok=True)
        outcome.lines.append(f"The slides or labels had changed. The earlier model is kept in {kept}")
    elif folder.is_dir():
        ours = {entry.name for entry in new.iterdir()}
        shutil.copytree(folder, new, dirs_exist_ok=True, ignore=lambda place, _: ours if Path(place) == folder else ())


def _next_command(space: Workspace, name: str, study: Study) -> str:
    model = f" --model {shlex.quote(name)}" if set(space.models()) - {name} else ""
    example = max(study.cohort.bags, key=lambda bag: bag.value).slide_ids[0]
    record = None if isinstance(study.recipe.features, ImportedRecipe) else read_record(space, example)
    return f"wsipipe heatmap {shlex.quote(str(record.locate(space) or 'SLIDES')) if record else 'SLIDES'}{model}"
