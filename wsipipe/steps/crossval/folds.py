"""Trains a study's folds, keeping each as it finishes."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from wsipipe.cohort.splits import without_validation
from wsipipe.mil.bags import BagStore
from wsipipe.mil.config import from_flat
from wsipipe.mil.explain import predict
from wsipipe.mil.memory import release_freed_memory
from wsipipe.mil.networks.network import Network
from wsipipe.mil.options import WholeBagOptions
from wsipipe.mil.training import Fitted, fit
from wsipipe.progress import Progress
from wsipipe.recipes import digest
from wsipipe.results import Calibration, EpochRecord, Fold, HeldOut, format_number
from wsipipe.stats.calibration import fit_calibration, probabilities
from wsipipe.stats.linear import fit_linear
from wsipipe.steps.crossval.decisions import FoldDecisions, Scorer
from wsipipe.steps.crossval.study import Study
from wsipipe.steps.crossval.temperature import inner_scale, is_sure
from wsipipe.steps.labelling import target_array
from wsipipe.workspace.bag_files import BagFiles
from wsipipe.workspace.fold_files import State, read_fold, write_fold
from wsipipe.workspace.models import FoldResult, damaged_files, fold_path

log = logging.getLogger(__name__)

_MOST_READERS = 4  # each holds a bag that the budget has not counted yet


class SharedBags:
    """The bags of several studies in one store, so that each is read from disk as seldom as memory allows."""

    def __init__(self, studies: Sequence[Study], memory_budget_bytes: int, device: torch.device) -> None:
        files = {
            bag.slide_ids: files for study in studies for bag, files in zip(study.cohort.bags, study.files, strict=True)
        }
        self._numbers = {slide_ids: number for number, slide_ids in enumerate(files)}
        hp = from_flat(max(studies, key=lambda study: len(study.files)).recipe.hyperparameters)
        self._store = BagStore(BagFiles(list(files.values())), memory_budget_bytes, device, hp)

    def of(self, study: Study) -> BagStore:
        """In the order of its cohort."""
        return self._store.subset([self._numbers[bag.slide_ids] for bag in study.cohort.bags])


class Training:
    """One study's folds, on a store of its bags."""

    def __init__(self, study: Study, store: BagStore) -> None:
        self._study, self._targets, self._store = study, target_array(study.cohort), store
        self._hp = from_flat(study.recipe.hyperparameters)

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
        def inner_outputs(bags: list[int], number: int) -> Scorer:
            return self._outputs(self._fit(fold, bags, progress, number).network)

        def train_inner(bags: list[int], number: int) -> Scorer:
            return self._calibrate(fold, inner_outputs(bags, number), scale, has_learnt_shares)[1]

        network, history = self._fit(fold, fold.train, progress)
        training = self._hp.training
        has_learnt_shares = isinstance(training, WholeBagOptions) and not training.balance_classes
        scale = 1.0 if is_sure(history) else inner_scale(self._study, fold, inner_outputs)
        calibration, scorer = self._calibrate(fold, self._outputs(network), scale, has_learnt_shares)
        decisions = FoldDecisions(self._study, fold, train_inner)
        result = FoldResult(
            key=self._study.key,
            calibration=calibration,
            held_out=self._held_out(fold, calibration, scorer),
            history=history,
            linear=None if self._hp.model == "linear" else self._linear_baseline(fold),
            detectors=network.detectors.count if network.detectors else 0,
        )
        return network.state_dict(), decisions.apply(result, scorer)

    def _fit(self, fold: Fold, train: list[int], progress: Progress, *inner_number: int) -> Fitted:
        cohort = self._study.cohort

        def report(epoch: EpochRecord) -> None:
            stage = f"inner {epoch.stage}" if inner_number else epoch.stage
            progress.remark(f"{stage} epoch {epoch.epoch}, training loss {format_number(epoch.train_loss)}")

        fitted = fit(
            self._store,
            self._targets,
            train,
            fold.val,
            task=cohort.target.task,
            class_count=len(cohort.target.classes),
            hp=self._hp,
            seed=int(digest(self._study.recipe.seed, fold.repeat, fold.fold, *inner_number)[:8], 16),
            groups=np.array([bag.group for bag in cohort.bags]),
            on_epoch=report,
            aggregator=self._study.aggregator,
        )
        release_freed_memory()
        return fitted

    def _outputs(self, network: Network) -> Scorer:
        def outputs(bags: Sequence[int]) -> np.ndarray:
            return np.array([predict(network, self._store.read(bag)) for bag in bags]).reshape(-1, network.outputs)

        return outputs

    def _linear_baseline(self, fold: Fold) -> HeldOut:
        """What `--model linear` gives on this fold."""

        def linear_outputs(train: list[int], *_: int) -> Scorer:
            fitted = fit_linear(self._store.means(train), self._targets[train], self._study.cohort.target.task)
            return lambda bags: fitted.outputs(self._store.means(bags))

        fold = without_validation(fold, self._study.plan)
        scale = inner_scale(self._study, fold, linear_outputs)
        return self._held_out(fold, *self._calibrate(fold, linear_outputs(fold.train), scale))

    def _calibrate(
        self, fold: Fold, outputs: Scorer, scale: float, has_learnt_shares: bool = False
    ) -> tuple[Calibration | None, Scorer]:
        """Turn a model that gives raw `outputs` into one that gives probabilities, if there are classes."""
        cohort = self._study.cohort
        if not cohort.target.classes:
            return None, outputs
        train_logits = outputs(fold.train) if has_learnt_shares else None
        calibration = fit_calibration(outputs(fold.val), cohort, fold, train_logits, scale)
        return calibration, lambda bags: probabilities(outputs(bags), calibration)

    def _held_out(self, fold: Fold, calibration: Calibration | None, scorer: Scorer) -> HeldOut:
        names = [self._study.cohort.bags[bag].name for bag in fold.test]
        shares = calibration.class_shares if calibration else ()
        return HeldOut(names, scorer(fold.test).tolist(), shares, fold.repeat, fold.fold)

    def mean_features(self) -> np.ndarray:
        """[bags, width]"""
        return self._store.means()
