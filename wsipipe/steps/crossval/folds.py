"""Trains a study's folds, keeping each as it finishes."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from wsipipe.cohort.splits import without_validation
from wsipipe.mil.bags import BagStore
from wsipipe.mil.config import from_flat
from wsipipe.mil.explain import predict
from wsipipe.mil.memory import release_freed_memory
from wsipipe.mil.options import WholeBagOptions
from wsipipe.mil.training import fit
from wsipipe.progress import Progress
from wsipipe.recipes import digest
from wsipipe.results import Calibration, EpochRecord, Fold, HeldOut, format_number
from wsipipe.stats.calibration import fit_calibration, probabilities
from wsipipe.stats.linear import fit_linear
from wsipipe.steps.crossval.study import Study
from wsipipe.steps.labelling import target_array
from wsipipe.workspace.bag_files import BagFiles
from wsipipe.workspace.fold_files import State, read_fold, write_fold
from wsipipe.workspace.models import FoldResult, damaged_files, fold_path

log = logging.getLogger(__name__)

_MOST_READERS = 4  # each holds a bag that the budget has not counted yet


class Training:
    """All folds share one store, so that a bag is read from disk as seldom as memory allows."""

    def __init__(self, study: Study, memory_budget_bytes: int, device: torch.device) -> None:
        self._study, self._targets = study, target_array(study.cohort)
        self._hp = from_flat(study.recipe.hyperparameters)
        self._store = BagStore(BagFiles(study.files), memory_budget_bytes, device, self._hp)

    def run(self, checkpoints: Path | None, finished: Path) -> list[tuple[State, FoldResult]]:
        """Return every fold, training those that neither folder holds. Without `checkpoints`, it cannot resume."""
        folds = self._study.plan.folds
        done = self._earlier_folds(checkpoints, finished) if checkpoints else {}
        if done:
            log.info("Reusing %d of %d folds from an earlier run.", len(done), len(folds))
        self._store.fill(min(torch.get_num_threads(), _MOST_READERS))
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
            progress.remark(f"{epoch.stage} epoch {epoch.epoch}, training loss {format_number(epoch.train_loss)}")

        network, history = fit(
            self._store,
            self._targets,
            fold.train,
            fold.val,
            task=cohort.target.task,
            class_count=len(cohort.target.classes),
            hp=self._hp,
            seed=int(digest(recipe.seed, fold.repeat, fold.fold)[:8], 16),
            groups=np.array([bag.group for bag in cohort.bags]),
            on_epoch=report,
            aggregator=self._study.aggregator,
        )
        release_freed_memory()

        def outputs(bags: Sequence[int]) -> np.ndarray:
            return np.array([predict(network, self._store.read(bag)) for bag in bags]).reshape(-1, network.outputs)

        training = self._hp.training
        has_learnt_shares = isinstance(training, WholeBagOptions) and not training.balance_classes
        calibration, held_out = self._evaluate(fold, outputs, has_learnt_shares=has_learnt_shares)
        result = FoldResult(
            key=self._study.key,
            calibration=calibration,
            held_out=held_out,
            history=history,
            linear=None if self._hp.model == "linear" else self._linear_baseline(fold),
            detectors=network.detectors.count if network.detectors else 0,
        )
        return network.state_dict(), result

    def _linear_baseline(self, fold: Fold) -> HeldOut:
        """What `--model linear` gives on this fold."""
        cohort, fold = self._study.cohort, without_validation(fold, self._study.plan)
        fitted = fit_linear(self._store.means(fold.train), self._targets[fold.train], cohort.target.task)
        return self._evaluate(fold, lambda bags: fitted.outputs(self._store.means(bags)), has_learnt_shares=False)[1]

    def _evaluate(
        self, fold: Fold, outputs: Callable[[Sequence[int]], np.ndarray], *, has_learnt_shares: bool
    ) -> tuple[Calibration | None, HeldOut]:
        """Calibrate a model that gives `outputs` for bags, and score the fold's test bags."""
        cohort, tested = self._study.cohort, outputs(fold.test)
        names = [cohort.bags[bag].name for bag in fold.test]
        if not cohort.target.classes:
            return None, HeldOut(names, tested.tolist(), (), fold.repeat, fold.fold)
        calibration = fit_calibration(
            outputs(fold.val), cohort, fold, outputs(fold.train) if has_learnt_shares else None
        )
        scores = probabilities(tested, calibration).tolist()
        return calibration, HeldOut(names, scores, calibration.class_shares, fold.repeat, fold.fold)

    def mean_features(self) -> np.ndarray:
        """[bags, width]"""
        return self._store.means()
