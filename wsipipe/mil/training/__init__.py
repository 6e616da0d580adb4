"""`fit`: from training bags to a finished network."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from wsipipe.hardware import use_prebuilt_kernels
from wsipipe.mil.bags import BagStore
from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.memory import SAMPLE_PATCHES
from wsipipe.mil.networks.custom import CustomAggregator
from wsipipe.mil.networks.network import Network, Projection
from wsipipe.mil.options import SampledOptions, TwoStageMhimOptions
from wsipipe.mil.seeding import deterministic_kernels, seeded
from wsipipe.mil.training.context import FitContext
from wsipipe.mil.training.detection import guided_pool
from wsipipe.mil.training.mhim import train_in_two_stages
from wsipipe.mil.training.pool import uniform_rows
from wsipipe.mil.training.sampled import SampledTrainer
from wsipipe.mil.training.whole_bags import WholeBagTrainer
from wsipipe.results import CLASS_TASKS, EpochRecord, Task
from wsipipe.settings import AggregatorClass

log = logging.getLogger(__name__)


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
    task: Task,
    class_count: int,
    hp: Hyperparameters,
    seed: int,
    groups: np.ndarray | None = None,
    on_epoch: Callable[[EpochRecord], None] | None = None,
    projection: Projection | None = None,
    aggregator: AggregatorClass | None = None,
) -> Fitted:
    """Train on the bags `train` of the store. Only training on whole bags looks at `val`, and no other bag is read.

    `targets` has a row for each bag of the store, and `groups` a number that the bags of one patient share.
    `projection` replaces the network's first layer, for example with a CNN that is trained end to end; it takes the
    features themselves if `components` is 0. `aggregator` is a user's own, for `resolve("custom")`.
    """
    context = FitContext(
        store=store,
        targets=targets,
        groups=np.arange(len(targets)) if groups is None else groups,
        train=[int(bag) for bag in train],
        val=[int(bag) for bag in val],
        task=task,
        outputs=class_count if task in CLASS_TASKS else 1,
        on_epoch=on_epoch,
    )

    @seeded(seed, store.device)
    def build_and_train() -> Fitted:
        context.history.clear()
        network = Network(hp, store.width, context.outputs, projection, aggregator).to(store.device)
        network = _train(network, context, hp)
        if isinstance(network.aggregator, CustomAggregator):
            network.aggregator.probe_output = network.aggregator.probe()
        return Fitted(network.eval(), context.history)

    use_prebuilt_kernels(store.device)
    try:
        with deterministic_kernels(store.device, strict=True):
            return build_and_train()
    except RuntimeError as error:
        operation, is_refusal, _ = str(error).partition(" does not have a deterministic implementation")
        if not is_refusal:
            raise
    log.warning("On a GPU, %s is not deterministic, so the same seed may give another model.", operation)
    return build_and_train()


def _train(network: Network, context: FitContext, hp: Hyperparameters) -> Network:
    if hp.training is None:
        return _fit_linear_model(network, context)
    components = network.reducer.fit(_sample_of_patches(context))
    if isinstance(hp.training, SampledOptions):
        pool = guided_pool(network, components, context, hp.training)
        return SampledTrainer(network, pool, context, hp.training, hp.mhim).run()
    if isinstance(hp.mhim, TwoStageMhimOptions):
        return train_in_two_stages(network, context, hp.training, hp.mhim)
    return WholeBagTrainer(network, context, hp.training).run("network")


def _sample_of_patches(context: FitContext) -> torch.Tensor:
    """Equally many patches of each training bag, as far as it has them."""
    store, count = context.store, -(-SAMPLE_PATCHES // len(context.train))
    bags = [context.train[index] for index in torch.randperm(len(context.train))[:SAMPLE_PATCHES].sort().values]
    return torch.cat([store.read(bag, uniform_rows(store.sizes[bag], count)) for bag in bags])


def _fit_linear_model(network: Network, context: FitContext) -> Network:
    from wsipipe.stats.linear import fit_linear  # scikit-learn is slow to import

    fitted = fit_linear(context.store.means(context.train), context.targets[context.train], context.task)
    state = {"reducer.mean": fitted.mean, "aggregator.head.weight": fitted.weight, "centre": fitted.bias}
    state["aggregator.head.bias"] = np.zeros_like(fitted.bias)
    network.load_state_dict(network.state_dict() | {name: torch.from_numpy(value) for name, value in state.items()})
    return network
