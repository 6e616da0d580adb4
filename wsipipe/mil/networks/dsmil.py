"""DSMIL (Li, Li and Eliceiri, 2021): attention by likeness to each class's highest-scoring patch."""

import math

import torch
from torch import Tensor, nn

from wsipipe.mil.batch import Batch, hide_padding
from wsipipe.mil.networks.aggregator import Aggregator, Pooled
from wsipipe.mil.objectives import Objective
from wsipipe.mil.options import DsmilOptions


class DSMIL(Aggregator):
    """Two streams: each class's critical patch, and the bag pooled by likeness to it."""

    def __init__(self, options: DsmilOptions, outputs: int) -> None:
        super().__init__()
        self.options = options
        width = options.attention_width
        self.tile_head = nn.Linear(options.hidden, outputs)
        self.query = nn.Sequential(nn.Linear(options.hidden, width), nn.ReLU(), nn.Linear(width, width), nn.Tanh())
        self.value = nn.Sequential(nn.Linear(options.hidden, options.hidden), nn.ReLU())
        self.bag_head = nn.Linear(outputs * options.hidden, outputs)

    def forward(self, patches: Tensor, batch: Batch) -> Pooled:
        """Average the two streams' answers for embeddings [B, N, H]."""
        patch_logits = self.tile_head(patches).float()
        queries = self.query(patches)
        critical = queries.take_along_dim(hide_padding(patch_logits, batch.bias).argmax(1)[..., None], 1)
        attention = queries @ critical.mT / math.sqrt(queries.shape[-1]) + batch.bias[..., None]
        embedding = attention.mT.softmax(-1) @ self.value(patches)
        streams = self._streams(embedding, patch_logits, batch)
        # The mean of the streams' probabilities, as logits.
        output = streams.log_softmax(-1).logsumexp(0) - math.log(2) if streams.shape[-1] > 1 else streams.mean(0)
        salience = (patch_logits.amax(-1) + batch.bias)[..., None]
        return Pooled(output, embedding, attention, patch_logits, salience)

    def _streams(self, embedding: Tensor, patch_logits: Tensor, batch: Batch) -> Tensor:
        """The outputs [2, B, outputs] of the pooled bag and of its critical patches."""
        bag = self.bag_head(embedding.flatten(1)).float()
        return torch.stack([bag, hide_padding(patch_logits, batch.bias).amax(1)])

    def evidence(self, pooled: Pooled) -> Tensor:
        """The patch stream's logits [B, N, outputs]."""
        return pooled.patches

    def loss(self, pooled: Pooled, batch: Batch, objective: Objective, targets: Tensor) -> Tensor:
        """The mean [B] of the two streams' losses."""
        bag, critical = self._streams(pooled.embedding, pooled.patches, batch)
        return (objective.loss(bag, targets) + objective.loss(critical, targets)) / 2
