"""`fit`: from training and validation bags to a finished network."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from wsipipe.errors import WsipipeError
from wsipipe.mil.bags import BagStore
from wsipipe.mil.blend import fit_share, fit_stretch
from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.fold import Fold
from wsipipe.mil.loop import Trainer
from wsipipe.mil.mhim import train_mhim
from wsipipe.mil.network import Network, Projection, build_network
from wsipipe.mil.scorer_training import train_scorer
from wsipipe.mil.tasks import TASKS
from wsipipe.results import EpochRecord

METHODS: dict[str, Callable[[Network, Fold], Network]] = {
    "plain": lambda network, fold: Trainer(network, fold).run("network"),
    "mhim": train_mhim,
}


class Fitted(NamedTuple):
    network: Network
    history: list[EpochRecord]


def fit(
    store: BagStore,
    targets: np.ndarray,
    train: Sequence[int],
    val: Sequence[int],
    *,
    task: str,
    class_count: int,
    hp: Hyperparameters,
    seed: int,
    on_epoch: Callable[[EpochRecord], None] | None = None,
    projection: Projection | None = None,
) -> Fitted:
    """Train on the bags `train` of the store, and make every choice on `val`. No other bag is read.

    `targets` has a row for each bag of the store. `projection` replaces the network's first layer, for example
    with a CNN that is trained end to end.
    """
    train, val = [int(bag) for bag in train], [int(bag) for bag in val]
    objective = TASKS[task](targets[train], class_count, hp).to(store.device)
    fold = Fold(store, objective.encode(targets), train, val, objective, hp, on_epoch)
    with _seeded(seed, store.device):
        network = build_network(hp, store.width, task, class_count, projection).to(store.device)
        network.centre.fill_(objective.centre)
        network.spread.fill_(objective.spread)
        _fit_in_closed_form(network, fold)
        network = METHODS[hp.method](network, fold)
        if hp.bag_noise or hp.tile_noise or hp.label_smoothing:
            fit_stretch(network, fold)
        fit_share(network, fold)
        return Fitted(network, fold.history)


def _fit_in_closed_form(network: Network, fold: Fold) -> None:
    sample = fold.sample_of_tiles()
    if fold.hp.standardise:
        network.standardiser.fit(sample)
    if network.scorer is None and not fold.hp.damped_components:
        return
    covariance = network.standardiser.covariance(sample)
    if not covariance.isfinite().all():
        raise WsipipeError("The features of a training slide are not finite. Check them for NaN or infinity.")
    if fold.hp.damped_components:
        network.conditioner.fit(covariance)
    if network.scorer is not None:
        train_scorer(network.scorer, network.standardiser, sample, covariance, fold)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators, and give the caller's back afterwards."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else [], device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield
