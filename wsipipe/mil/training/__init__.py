"""`fit`: from training and validation bags to a finished network."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from wsipipe.errors import WsipipeError
from wsipipe.mil.bags import BagStore
from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.networks.custom import CustomAggregator
from wsipipe.mil.networks.network import Network, Projection, build_network
from wsipipe.mil.objectives import OBJECTIVES
from wsipipe.mil.seeding import seeded
from wsipipe.mil.training.blend import fit_share, fit_stretch
from wsipipe.mil.training.context import FitContext
from wsipipe.mil.training.loop import Trainer
from wsipipe.mil.training.mhim import train_mhim
from wsipipe.mil.training.scorer_fit import train_scorer
from wsipipe.results import EpochRecord
from wsipipe.settings import AggregatorClass

METHODS: dict[str, Callable[[Network, FitContext], Network]] = {
    "plain": lambda network, context: Trainer(network, context).run("network"),
    "mhim": train_mhim,
}


class Fitted(NamedTuple):
    """A network in evaluation mode, and a record of each of its epochs."""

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
    aggregator: AggregatorClass | None = None,
) -> Fitted:
    """Train on the bags `train` of the store, and make every choice on `val`. No other bag is read.

    `targets` has a row for each bag of the store. `projection` replaces the network's first layer, for example
    with a CNN that is trained end to end. `aggregator` is a user's own, for `resolve("custom")`.
    """
    train, val = [int(bag) for bag in train], [int(bag) for bag in val]
    objective = OBJECTIVES[task](targets[train], class_count, hp).to(store.device)
    context = FitContext(store, objective.encode(targets), train, val, objective, hp, on_epoch)
    with seeded(seed, store.device):
        network = build_network(hp, store.width, task, class_count, projection, aggregator).to(store.device)
        network.centre.fill_(objective.centre)
        network.spread.fill_(objective.spread)
        _fit_in_closed_form(network, context)
        network = METHODS[hp.method](network, context)
        if hp.bag_noise or hp.tile_noise or hp.label_smoothing:
            fit_stretch(network, context)
        fit_share(network, context)
        if isinstance(network.aggregator, CustomAggregator):
            network.aggregator.probe_output = network.aggregator.probe()
        return Fitted(network, context.history)


def _fit_in_closed_form(network: Network, context: FitContext) -> None:
    sample = context.sample_of_patches()
    if context.hp.standardise:
        network.standardiser.fit(sample)
    if network.scorer is None and not context.hp.damped_components:
        return
    covariance = network.standardiser.covariance(sample)
    if not covariance.isfinite().all():
        raise WsipipeError("The features of a training slide are not finite. Check them for NaN or infinity.")
    if context.hp.damped_components:
        network.conditioner.fit(covariance)
    if network.scorer is not None:
        train_scorer(network.scorer, network.standardiser, sample, covariance, context)
