"""CLAM (Lu et al., 2021): attention pooling that also learns to tell its most and least attended patches apart."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from wsipipe.errors import UsageError
from wsipipe.mil.batch import Batch, hide_padding
from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.networks.abmil import ABMIL
from wsipipe.mil.networks.aggregator import Pooled
from wsipipe.mil.objectives import Objective


class CLAM(ABMIL):
    """ABMIL with a classifier of patches for each class."""

    def __init__(self, hp: Hyperparameters, outputs: int) -> None:
        if outputs < 2:
            raise UsageError("clam clusters patches by class, so it needs a class label. Use --model abmil or mhim.")
        super().__init__(hp, outputs, maps=outputs if hp.branches == "multi" else 1)
        self.clusters = nn.Linear(hp.hidden, outputs * 2)

    def loss(self, pooled: Pooled, batch: Batch, objective: Objective, targets: Tensor) -> Tensor:
        """The bag's loss and the clustering loss, mixed by `cluster_weight`: [B]."""
        weight = self.hp.cluster_weight
        return (1 - weight) * objective.training_loss(pooled.output, targets) + weight * self.cluster_loss(
            pooled, batch, targets
        )

    def cluster_loss(self, pooled: Pooled, batch: Batch, targets: Tensor) -> Tensor:
        """The smooth SVM loss [B] on the extremes of attention. A small bag gives at most half its patches to each."""
        logits = self.clusters(pooled.patches).float().unflatten(-1, (-1, 2))
        margin = logits[..., 1] - logits[..., 0]  # [B, N, classes]
        attention = pooled.attention.detach().expand_as(margin)
        count = min(self.hp.cluster_tiles, margin.shape[1])
        top = margin.gather(1, attention.topk(count, 1).indices)
        bottom = margin.gather(1, hide_padding(-attention, batch.bias).topk(count, 1).indices)
        halves = batch.bias.isfinite().sum(1, keepdim=True) // 2
        used = (torch.arange(count, device=margin.device) < halves)[..., None]

        def mean(losses: Tensor) -> Tensor:
            return (losses * used).sum(1) / used.sum(1).clamp(min=1)

        own_class = mean(functional.softplus(1 - top) + functional.softplus(1 + bottom)) / 2
        if self.hp.subtyping:
            losses = mean(functional.softplus(1 + top))
            return losses.scatter(1, targets[:, None], own_class.gather(1, targets[:, None])).mean(1)
        return own_class.gather(1, targets[:, None])[:, 0]
