"""The whole network: standardisation, an optional tile scorer, a projection and an aggregator."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from wsipipe.mil.aggregators.abmil import ABMIL
from wsipipe.mil.aggregators.base import Aggregator, Pooled
from wsipipe.mil.aggregators.baselines import MaxPooling, MeanPooling
from wsipipe.mil.aggregators.clam import CLAM
from wsipipe.mil.aggregators.dsmil import DSMIL
from wsipipe.mil.aggregators.transmil import TransMIL
from wsipipe.mil.batch import Batch
from wsipipe.mil.conditioning import Conditioner
from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.layers import Dropout, Standardiser
from wsipipe.mil.scorer import TileScorer
from wsipipe.mil.tasks import TASKS

AGGREGATORS: dict[str, type[Aggregator]] = {
    "abmil": ABMIL,
    "transmil": TransMIL,
    "dsmil": DSMIL,
    "clam": CLAM,
    "mean": MeanPooling,
    "max": MaxPooling,
}

# Builds a module from tiles [N, width] to embeddings [N, hp.hidden].
Projection = Callable[[], nn.Module]


class Network(nn.Module):
    centre: Tensor
    spread: Tensor
    stretch: Tensor  # multiplies the output at inference
    share: Tensor  # of the output; the rest is the scorer's

    def __init__(self, hp: Hyperparameters, width: int, directions: Tensor, projection: Projection | None) -> None:
        super().__init__()
        self.outputs = directions.shape[1]
        self.standardiser = Standardiser(width)
        self.conditioner = Conditioner(width, hp)
        self.scorer = TileScorer(width, directions, hp) if hp.scorer else None
        self.projection = (
            projection()
            if projection
            else nn.Sequential(nn.Linear(width, hp.hidden), nn.ReLU(inplace=True), Dropout(hp.dropout))
        )
        self.aggregator = AGGREGATORS[hp.aggregator](hp, self.outputs)
        self.register_buffer("centre", torch.tensor(0.0))
        self.register_buffer("spread", torch.tensor(1.0))
        self.register_buffer("stretch", torch.tensor(1.0))
        self.register_buffer("share", torch.tensor(0.5 if hp.scorer else 1.0))
        for layer in self.modules():
            if hp.initialisation == "xavier" and isinstance(layer, nn.Linear):
                nn.init.xavier_normal_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, batch: Batch) -> Pooled:
        features = self.conditioner(self.standardiser(batch.features), self.standardiser(batch.means))
        tiles = self.projection(features.flatten(0, 1))
        return self.aggregator(tiles.unflatten(0, batch.bias.shape), batch)


def build_network(
    hp: Hyperparameters, width: int, task: str, class_count: int, projection: Projection | None = None
) -> Network:
    """Return an untrained network. A fitted one's `state_dict()` restores it completely."""
    return Network(hp, width, TASKS[task].directions(class_count), projection)
