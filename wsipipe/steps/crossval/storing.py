"""Trains a study, and puts the finished model in its folder in one move."""

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from wsipipe.errors import WsipipeError
from wsipipe.mil.config import from_blended, is_blended, resolve
from wsipipe.recipes import differences
from wsipipe.resources import memory_budget_bytes
from wsipipe.results import Cohort
from wsipipe.settings import TrainSettings
from wsipipe.steps.crossval.model_folder import (
    keep_earlier,
    renew_comparisons_with,
    with_sources,
    write_findings,
)
from wsipipe.steps.crossval.study import Study
from wsipipe.version import VERSION
from wsipipe.workspace.bag_files import useful_threads
from wsipipe.workspace.files import atomic, leftovers, read_json, remove, write_bytes
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.models import (
    CARD_FILE,
    NOVELTY_FILE,
    WITHDRAWAL_FILE,
    FoldResult,
    Metrics,
    ModelCard,
    TrainingRecipe,
    files_of,
    fold_path,
    write_checksums,
)
from wsipipe.workspace.outcome import Outcome, some_of
from wsipipe.workspace.patients import Link, Patients
from wsipipe.workspace.retiring import retire_results_of_model

if TYPE_CHECKING:
    from wsipipe.steps.crossval.folds import SharedBags
    from wsipipe.workspace.fold_files import State


def _in_todays_terms(old: TrainingRecipe, new: TrainingRecipe) -> TrainingRecipe:
    """Hyperparameters have other names and defaults since version 3, which must not make one command look like two."""
    stored = old.hyperparameters
    if not is_blended(stored) or is_blended(new.hyperparameters):
        return old
    if stored["recipe"] == "paper":
        return replace(old, hyperparameters=from_blended(stored).flat())
    defaults = resolve(stored["model"]).flat()
    # Only a value that the user has set anew can be compared, since the others have changed with the recipe.
    comparable = {
        key: value if value == defaults.get(key, value) else stored.get(key)
        for key, value in new.hyperparameters.items()
    }
    return replace(old, hyperparameters=comparable)


def require_replaceable(folder: Path, old: ModelCard | None, study: Study, settings: TrainSettings) -> None:
    """Without --overwrite, a finished model gives way only to one with the same settings."""
    if old is None or old.key == study.key or settings.overwrite:
        return
    if changes := list(differences(_in_todays_terms(old.recipe, study.recipe), study.recipe)):
        raise WsipipeError(
            f"{folder} holds a finished model with other settings: {some_of(changes)}. "
            "Give the new one a --name, or add --overwrite."
        )


class Trainer:
    """Trains any of the `studies` of one run, which share what is read of the features."""

    def __init__(self, inventory: Inventory, studies: Sequence[Study], settings: TrainSettings) -> None:
        self._inventory, self._studies, self._settings = inventory, studies, settings
        self._bags: SharedBags | None = None

    def train_and_store(self, name: str, study: Study, outcome: Outcome) -> Metrics:
        """Train the folds that are not there yet, write the model to `outcome.path`, and retire what it replaces."""
        # Only now is torch needed, so that a run with nothing to do is quick.
        from wsipipe.steps.crossval.folds import SharedBags, Training
        from wsipipe.steps.devices import find_devices, torch_threads

        folder, settings = outcome.path, self._settings
        checkpoints = _checkpoints(folder, study)
        with torch_threads(settings.threads or useful_threads(study.files)):
            self._bags = self._bags or SharedBags(
                self._studies, memory_budget_bytes(settings.memory_gb), find_devices(settings.gpu)[0]
            )
            training = Training(study, self._bags.of(study))
            folds, means = training.run(None if study.aggregator else checkpoints, folder), training.mean_features()
        return _store(self._inventory, name, study, settings, outcome, folds, means)


def unfinished_work(folder: Path) -> list[Path]:
    """The checkpoints and half-written folders of runs that were to make the model in `folder`."""
    return [*folder.parent.glob(f".{glob.escape(folder.name)}-{'[0-9a-f]' * 8}.tmp"), *leftovers(folder)]


def tidy_after(inventory: Inventory, name: str, study: Study, earlier_work: list[Path]) -> None:
    """What follows the storing of a model. A kill may have cut it short, so a run with nothing to train does it too."""
    Patients(inventory.space).add(_links(study.cohort))
    renew_comparisons_with(inventory, name, study.key)
    folder = inventory.space.model_folder(name)
    for path in (*earlier_work, _checkpoints(folder, study), folder / WITHDRAWAL_FILE):
        remove(path)


def _checkpoints(folder: Path, study: Study) -> Path:
    return folder.with_name(f".{folder.name}-{study.key[:8]}.tmp")


def _store(
    inventory: Inventory,
    name: str,
    study: Study,
    settings: TrainSettings,
    outcome: Outcome,
    folds: list[tuple["State", FoldResult]],
    means: np.ndarray,
) -> Metrics:
    import safetensors.numpy

    from wsipipe.stats.novelty import fit_novelty
    from wsipipe.workspace.fold_files import write_fold

    space, folder, cohort = inventory.space, outcome.path, study.cohort
    card = ModelCard(
        key=study.key,
        features_key=study.features_key,
        wsipipe_version=VERSION,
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
        metrics = write_findings(inventory, new, name, with_sources(card, space, study), means)
        write_checksums(new, files_of(card))
        old = read_json(folder / CARD_FILE, ModelCard)
        require_replaceable(folder, old, study, settings)  # another run may have finished meanwhile
        if not settings.overwrite or (old and old.key == study.key):
            keep_earlier(folder, new, study.key, outcome)
        # Before the model is in place, since a run that finds it there has no reason to look for older results.
        if (old is None or old.key != study.key) and retire_results_of_model(space, name, study.key):
            outcome.lines.append(
                "The earlier model's predictions, heatmaps and atlas are in .replaced in their folders."
            )
    return metrics


def _links(cohort: Cohort) -> Iterator[Link]:
    for bag in cohort.bags:
        if not bag.case_is_assumed:
            yield from (Link(*slide, bag.case_id) for slide in zip(bag.slide_ids, bag.fingerprints, strict=True))
