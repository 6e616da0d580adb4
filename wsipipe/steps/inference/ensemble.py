"""A model's folds as networks, and the one path from a bag's features to its score and maps."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from wsipipe.errors import DamagedModelError, SlideError, WsipipeError
from wsipipe.mil.config import from_flat, is_blended
from wsipipe.mil.explain import explain, predict
from wsipipe.mil.layers import mean_patch
from wsipipe.mil.networks.blended import BlendedNetwork
from wsipipe.mil.networks.custom import CustomAggregator
from wsipipe.mil.networks.network import Network
from wsipipe.results import Maps, Score, decide, mean_rule
from wsipipe.settings import AggregatorClass
from wsipipe.stats.calibration import probabilities
from wsipipe.stats.covariates import Covariates
from wsipipe.stats.novelty import novelty
from wsipipe.steps.devices import find_devices, torch_threads
from wsipipe.workspace.fold_files import read_fold
from wsipipe.workspace.models import NOVELTY_FILE, FoldResult, ModelCard, damaged_files, fold_path

_NOT_FINITE = "The model gives no finite score for these features. Check that they fit its encoder."


def _incomplete(path: Path) -> DamagedModelError:
    return DamagedModelError(
        f"{path} is missing, damaged or from another model. Copy its folder again, or repeat its `wsipipe train`."
    )


class Ensemble:
    """Reads every fold's weights at once, and refuses a folder with a damaged file."""

    def __init__(
        self, folder: Path, card: ModelCard, gpu: bool, threads: int | None, aggregator: AggregatorClass | None
    ) -> None:
        self._aggregator = aggregator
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
        values, outputs = card.recipe.hyperparameters, len(target.classes) or 1
        network: Network
        with torch.random.fork_rng([]):  # initialisation would move the caller's random numbers
            if is_blended(values):
                network = BlendedNetwork(values, card.width, outputs, self._aggregator)
            else:
                network = Network(from_flat(values), card.width, outputs, custom=self._aggregator)
        other_class = f"{path} was trained with {card.recipe.aggregator}, and the aggregator that was given"
        try:
            network.load_state_dict(stored[0])
        except RuntimeError as error:
            if not self._aggregator:
                raise _incomplete(path) from error
            raise WsipipeError(f"{other_class} has other layers. Give the class as it was, or train again.") from error
        network.to(self._device)
        if isinstance(network.aggregator, CustomAggregator) and not network.aggregator.behaves_as_trained():
            raise WsipipeError(f"{other_class} computes something else. Give the class as it was, or train again.")
        return network

    def predict(self, features: np.ndarray, folds: list[int], covariates: Covariates | None) -> Score:
        """The mean score over `folds`, for a bag [N, width]."""
        bag = self._on_device(features)
        with torch_threads(self._threads):
            return self._score(bag, [predict(self._networks[fold], bag) for fold in folds], folds, covariates)

    def explain(self, features: np.ndarray, folds: list[int], covariates: Covariates | None) -> tuple[Score, Maps]:
        """As `predict`, with the mean of the folds' maps."""
        bag = self._on_device(features)
        with torch_threads(self._threads):
            outputs, maps = self._outputs_and_maps(bag, folds)
            return self._score(bag, outputs, folds, covariates), maps

    def maps(self, features: np.ndarray, folds: list[int]) -> Maps:
        """Those of `explain`, without the work of a score."""
        _, maps = self._outputs_and_maps(self._on_device(features), folds)
        if not np.isfinite(maps.evidence).all():
            raise SlideError(_NOT_FINITE)
        return maps

    def _outputs_and_maps(self, bag: torch.Tensor, folds: list[int]) -> tuple[Sequence[np.ndarray], Maps]:
        outputs, attention, evidence = zip(*(explain(self._networks[fold], bag) for fold in folds), strict=True)
        return outputs, Maps(np.mean(attention, 0), np.mean(evidence, 0))

    def _on_device(self, features: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.require(features, requirements=["C", "W"])).to(self._device)

    def _score(
        self, bag: torch.Tensor, outputs: Sequence[np.ndarray], folds: list[int], covariates: Covariates | None
    ) -> Score:
        results = [self._card.results[fold] for fold in folds]
        by_fold = np.array([_calibrated(*pair) for pair in zip(outputs, results, strict=True)])
        if not np.isfinite(by_fold).all():
            raise SlideError(_NOT_FINITE)
        rules, alone = [result.of_slide for result in results], {}
        if covariates is not None:
            models = [result.covariate_model for result in results if result.covariate_model]
            of_covariates = np.vstack([model.alone([covariates]) for model in models])
            alone = {"slide": by_fold.mean(0).tolist(), "covariates": of_covariates.mean(0).tolist()}
            by_fold = np.vstack(
                [model.with_slide([covariates], own[None]) for model, own in zip(models, by_fold, strict=True)]
            )
            rules = [result.held_out for result in results]
        scores, (class_shares, risk_cutoff) = by_fold.mean(0), mean_rule(rules)
        predicted = int(decide(scores, class_shares, self._card.cohort.target.task)) if class_shares else 0
        spread = float(by_fold[:, predicted].std(ddof=1)) if len(folds) > 1 else None
        distance = float(novelty(mean_patch(bag).cpu().numpy(), self._reference))
        return Score(scores.tolist(), class_shares, spread, distance, folds, risk_cutoff, alone)


def _calibrated(output: np.ndarray, result: FoldResult) -> np.ndarray:
    return probabilities(output, result.calibration) if result.calibration else output.astype(float)
