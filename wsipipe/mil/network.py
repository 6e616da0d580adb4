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

    def __init__(self, hp: Hyperparameters, width: int, directions: Tensor, projection: Projection | None) -> None:
        super().__init__()
        self.outputs = directions.shape[1]
        self.standardiser = Standardiser(width)
        self.scorer = TileScorer(width, directions, hp.scorer_sharpness) if hp.scorer else None
        self.projection = (
            projection()
            if projection
            else nn.Sequential(nn.Linear(width, hp.hidden), nn.ReLU(inplace=True), Dropout(hp.dropout))
        )
        self.aggregator = AGGREGATORS[hp.aggregator](hp, self.outputs)
        self.register_buffer("centre", torch.tensor(0.0))
        self.register_buffer("spread", torch.tensor(1.0))
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_normal_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, batch: Batch) -> Pooled:
        tiles = self.projection(self.standardiser(batch.features).flatten(0, 1))
        return self.aggregator(tiles.unflatten(0, batch.bias.shape), batch)

    def guide(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The scorer's attention prior [N] and output [outputs] for a whole bag. Both are zero without a scorer."""
        zeros = self.centre.new_zeros(len(features))
        if self.scorer is None:
            return zeros, self.centre.new_zeros(self.outputs)
        scores = self.scorer.scan(features, self.standardiser)
        return self.scorer.prior(scores), self.scorer.to_output(self.scorer.pool(scores, zeros))


def build_network(
    hp: Hyperparameters, width: int, task: str, class_count: int, projection: Projection | None = None
) -> Network:
    """Return an untrained network. A fitted one's `state_dict()` restores it completely."""
    return Network(hp, width, TASKS[task].directions(class_count), projection)
