"""A model's folds as networks, and the one path from a bag's features to its score and maps."""

from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import safetensors.numpy
import torch

from wsipipe.cohort.calibration import mean_class_shares, probabilities
from wsipipe.cohort.novelty import novelty
from wsipipe.errors import SlideError, WsipipeError
from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.explain import explain
from wsipipe.mil.layers import mean_tile
from wsipipe.mil.network import Network, build_network
from wsipipe.results import decide
from wsipipe.stages.devices import find_devices, torch_threads
from wsipipe.stages.fold_files import read_fold
from wsipipe.workspace.models import NOVELTY_FILE, ModelCard, damaged_files, fold_path
from wsipipe.workspace.predictions import Score


class Maps(NamedTuple):
    attention: np.ndarray  # [N]
    evidence: np.ndarray  # [N, classes or 1]


def _incomplete(path: Path) -> WsipipeError:
    return WsipipeError(
        f"{path} is missing, damaged or from another model. Copy its folder again, or repeat its `wsipipe train`."
    )


class Ensemble:
    def __init__(self, folder: Path, card: ModelCard, gpu: bool, threads: int | None) -> None:
        self._card, self._device, self._threads = card, find_devices(gpu)[0], threads
        folds = [fold_path(folder, index) for index in range(len(card.results))]
        if damaged := damaged_files(folder, [NOVELTY_FILE, *(path.name for path in folds)]):
            raise _incomplete(folder / damaged[0])
        self._networks = [self._load(path) for path in folds]
        try:
            self._reference = safetensors.numpy.load_file(folder / NOVELTY_FILE)
        except (OSError, safetensors.SafetensorError) as error:
            raise _incomplete(folder / NOVELTY_FILE) from error

    def _load(self, path: Path) -> Network:
        card, target = self._card, self._card.cohort.target
        if (stored := read_fold(path, card.key)) is None:
            raise _incomplete(path)
        hyperparameters = msgspec.convert(card.recipe.hyperparameters, Hyperparameters)
        with torch.random.fork_rng([]):  # initialisation would move the caller's random numbers
            network = build_network(hyperparameters, card.width, target.task, len(target.classes))
        network.load_state_dict(stored[0])
        return network.to(self._device)

    def explain(self, features: np.ndarray, folds: list[int]) -> tuple[Score, Maps]:
        bag = torch.from_numpy(np.require(features, requirements=["C", "W"])).to(self._device)
        with torch_threads(self._threads):
            outputs, attention, evidence = zip(*(explain(self._networks[fold], bag) for fold in folds), strict=True)
        scores, shares, column = np.array(outputs, float), tuple[float, ...](), 0
        if calibrations := [found for fold in folds if (found := self._card.results[fold].calibration)]:
            scores = np.array([probabilities(*pair) for pair in zip(outputs, calibrations, strict=True)])
            shares = mean_class_shares(calibrations)
            column = int(decide(scores.mean(0), shares))
        if not np.isfinite(scores).all():
            raise SlideError("The model gives no finite score for these features. Check that they fit its encoder.")
        spread = float(scores[:, column].std(ddof=1)) if len(folds) > 1 else None
        score = Score(
            scores.mean(0).tolist(),
            shares,
            spread,
            float(novelty(mean_tile(bag).cpu().numpy(), self._reference)),
            folds,
        )
        return score, Maps(np.mean(attention, 0), np.mean(evidence, 0))
