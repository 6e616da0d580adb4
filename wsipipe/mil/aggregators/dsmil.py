"""DSMIL (Li, Li and Eliceiri, 2021): attention by likeness to each class's highest-scoring tile."""

import math

import torch
from torch import Tensor, nn

from wsipipe.mil.aggregators.base import Aggregator, Pooled
from wsipipe.mil.batch import Batch, hide_padding
from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.tasks import Task


class DSMIL(Aggregator):
    def __init__(self, hp: Hyperparameters, outputs: int) -> None:
        super().__init__(hp, outputs)
        width = hp.attention_width
        self.tile_head = nn.Linear(hp.hidden, outputs)
        self.query = nn.Sequential(nn.Linear(hp.hidden, width), nn.ReLU(), nn.Linear(width, width), nn.Tanh())
        self.value = nn.Sequential(nn.Linear(hp.hidden, hp.hidden), nn.ReLU())
        self.bag_head = nn.Linear(outputs * hp.hidden, outputs)

    def forward(self, tiles: Tensor, batch: Batch) -> Pooled:
        tile_logits = self.tile_head(tiles).float()
        queries = self.query(tiles)
        critical = queries.take_along_dim(hide_padding(tile_logits, batch.bias).argmax(1)[..., None], 1)
        attention = queries @ critical.mT / math.sqrt(queries.shape[-1]) + batch.bias[..., None]
        embedding = attention.mT.softmax(-1) @ self.value(tiles)
        streams = self._streams(embedding, tile_logits, batch)
        # The mean of the streams' probabilities, as logits.
        output = streams.log_softmax(-1).logsumexp(0) - math.log(2) if streams.shape[-1] > 1 else streams.mean(0)
        salience = (tile_logits.amax(-1) + batch.bias)[..., None]
        return Pooled(output, embedding, attention, tile_logits, salience)

    def _streams(self, embedding: Tensor, tile_logits: Tensor, batch: Batch) -> Tensor:
        """The outputs [2, B, outputs] of the pooled bag and of its critical tiles."""
        bag = self.bag_head(embedding.flatten(1)).float()
        return torch.stack([bag, hide_padding(tile_logits, batch.bias).amax(1)])

    def evidence(self, pooled: Pooled) -> Tensor:
        return pooled.tiles

    def loss(self, pooled: Pooled, batch: Batch, task: Task, targets: Tensor) -> Tensor:
        bag, critical = self._streams(pooled.embedding, pooled.tiles, batch)
        return (task.training_loss(bag, targets) + task.training_loss(critical, targets)) / 2
