"""Trains a study's folds, keeping each as it finishes."""

import logging
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import torch

from wsipipe.mil.bags import BagStore
from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.explain import predict
from wsipipe.mil.memory import release_freed_memory
from wsipipe.mil.training import fit
from wsipipe.progress import Progress
from wsipipe.recipes import digest
from wsipipe.results import EpochRecord, Fold, HeldOut, format_number
from wsipipe.stats.calibration import fit_calibration, probabilities
from wsipipe.steps.crossval.study import Study
from wsipipe.steps.labelling import target_array
from wsipipe.workspace.bag_files import BagFiles
from wsipipe.workspace.fold_files import State, read_fold, write_fold
from wsipipe.workspace.models import FoldResult, damaged_files, fold_path

log = logging.getLogger(__name__)


class Training:
    """All folds share one store, so that a bag is read from disk as seldom as memory allows."""

    def __init__(self, study: Study, memory_budget_bytes: int, device: torch.device) -> None:
        self._study = study
        self._hp = msgspec.convert(study.recipe.hyperparameters, Hyperparameters)
        self._store = BagStore(BagFiles(study.files), memory_budget_bytes, device, self._hp)

    def run(self, checkpoints: Path | None, finished: Path) -> list[tuple[State, FoldResult]]:
        """Return every fold, training those that neither folder holds. Without `checkpoints`, it cannot resume."""
        folds = self._study.plan.folds
        done = self._earlier_folds(checkpoints, finished) if checkpoints else {}
        if done:
            log.info("Reusing %d of %d folds from an earlier run.", len(done), len(folds))
        progress = Progress("Training", len(folds) - len(done), "folds")
        for index, fold in enumerate(folds):
            if index not in done:
                done[index] = self._train(fold, progress)
                if checkpoints:
                    write_fold(fold_path(checkpoints, index), *done[index])
                progress.advance()
        return [done[index] for index in range(len(folds))]

    def _earlier_folds(self, checkpoints: Path, finished: Path) -> dict[int, tuple[State, FoldResult]]:
        found = {}
        for index in range(len(self._study.plan.folds)):
            fold, stored = read_fold(fold_path(checkpoints, index), self._study.key), fold_path(finished, index)
            if fold is None and not damaged_files(finished, [stored.name]):
                fold = read_fold(stored, self._study.key)
            if fold:
                found[index] = fold
        return found

    def _train(self, fold: Fold, progress: Progress) -> tuple[State, FoldResult]:
        cohort, recipe = self._study.cohort, self._study.recipe

        def report(epoch: EpochRecord) -> None:
            progress.remark(f"{epoch.stage} epoch {epoch.epoch}, validation loss {format_number(epoch.val_loss)}")

        network, history = fit(
            self._store,
            target_array(cohort),
            fold.train,
            fold.val,
            task=cohort.target.task,
            class_count=len(cohort.target.classes),
            hp=self._hp,
            seed=int(digest(recipe.seed, fold.repeat, fold.fold)[:8], 16),
            on_epoch=report,
            aggregator=self._study.aggregator,
        )
        release_freed_memory()

        def outputs(bags: Sequence[int]) -> np.ndarray:
            return np.stack([predict(network, self._store.read(bag)) for bag in bags])

        calibration = None
        if cohort.target.classes:
            unbalanced = None if self._hp.balance_classes else outputs(fold.train)
            calibration = fit_calibration(outputs(fold.val), cohort, fold, unbalanced)
        scores = probabilities(outputs(fold.test), calibration) if calibration else outputs(fold.test)
        names, shares = [cohort.bags[bag].name for bag in fold.test], calibration.class_shares if calibration else ()
        held_out = HeldOut(names, scores.tolist(), shares, fold.repeat, fold.fold)
        return network.state_dict(), FoldResult(self._study.key, calibration, held_out, history)

    def mean_features(self) -> np.ndarray:
        """[bags, width]"""
        return self._store.means()
