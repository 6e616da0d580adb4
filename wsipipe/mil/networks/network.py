"""The whole network: standardisation, an optional patch scorer, a projection and an aggregator."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from wsipipe.mil.batch import Batch
from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.layers import Dropout, Standardiser
from wsipipe.mil.networks.abmil import ABMIL
from wsipipe.mil.networks.aggregator import Aggregator, Pooled
from wsipipe.mil.networks.baselines import MaxPooling, MeanPooling
from wsipipe.mil.networks.clam import CLAM
from wsipipe.mil.networks.conditioning import Conditioner
from wsipipe.mil.networks.custom import CustomAggregator
from wsipipe.mil.networks.dsmil import DSMIL
from wsipipe.mil.networks.scorer import PatchScorer
from wsipipe.mil.networks.transmil import TransMIL
from wsipipe.mil.objectives import OBJECTIVES
from wsipipe.settings import AggregatorClass

AGGREGATORS: dict[str, type[Aggregator]] = {
    "abmil": ABMIL,
    "transmil": TransMIL,
    "dsmil": DSMIL,
    "clam": CLAM,
    "mean": MeanPooling,
    "max": MaxPooling,
}

# Builds a module from patches [N, width] to embeddings [N, hp.hidden].
Projection = Callable[[], nn.Module]


def _linear_projection(width: int, hp: Hyperparameters) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hp.hidden), nn.ReLU(inplace=True), Dropout(hp.dropout))


def _initialise_as_xavier(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear):
        nn.init.xavier_normal_(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


class Network(nn.Module):
    """From stored features to an output. In the target's units that is `centre + spread * output`."""

    centre: Tensor
    spread: Tensor
    stretch: Tensor  # multiplies the output at inference
    share: Tensor  # of the output; the rest is the scorer's

    def __init__(
        self,
        hp: Hyperparameters,
        width: int,
        directions: Tensor,
        projection: Projection | None,
        custom: AggregatorClass | None,
    ) -> None:
        super().__init__()
        self.outputs = directions.shape[1]
        self.standardiser = Standardiser(width)
        self.conditioner = Conditioner(width, hp)
        self.scorer = PatchScorer(width, directions, hp) if hp.scorer else None
        self.projection: nn.Module
        self.aggregator: Aggregator
        if custom:
            self.projection, self.aggregator = nn.Identity(), CustomAggregator(hp, width, self.outputs, custom)
        else:
            self.projection = projection() if projection else _linear_projection(width, hp)
            self.aggregator = AGGREGATORS[hp.aggregator](hp, self.outputs)
            if hp.initialisation == "xavier":
                self.apply(_initialise_as_xavier)
        self.register_buffer("centre", torch.tensor(0.0))
        self.register_buffer("spread", torch.tensor(1.0))
        self.register_buffer("stretch", torch.tensor(1.0))
        self.register_buffer("share", torch.tensor(0.5 if hp.scorer else 1.0))

    def forward(self, batch: Batch) -> Pooled:
        """The aggregator's answer for a batch, before it is blended with the scorer's."""
        features = self.conditioner(self.standardiser(batch.features), self.standardiser(batch.means))
        patches = self.projection(features.flatten(0, 1))
        return self.aggregator(patches.unflatten(0, batch.bias.shape), batch)


def build_network(
    hp: Hyperparameters,
    width: int,
    task: str,
    class_count: int,
    projection: Projection | None = None,
    custom: AggregatorClass | None = None,
) -> Network:
    """Return an untrained network. A fitted one's `state_dict()` restores it completely."""
    return Network(hp, width, OBJECTIVES[task].directions(class_count), projection, custom)
