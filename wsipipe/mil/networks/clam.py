"""CLAM (Lu et al., 2021): attention pooling that also learns to tell its most and least attended patches apart."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from wsipipe.errors import UsageError
from wsipipe.mil.batch import Batch, hide_padding
from wsipipe.mil.networks.abmil import ABMIL
from wsipipe.mil.networks.aggregator import Pooled
from wsipipe.mil.objectives import Objective
from wsipipe.mil.options import ClamOptions


class CLAM(ABMIL):
    """ABMIL with a classifier of patches for each class."""

    options: ClamOptions

    def __init__(self, options: ClamOptions, outputs: int) -> None:
        if outputs < 2:
            raise UsageError("clam clusters patches by class, so it needs a class label. Use --model abmil or mhim.")
        super().__init__(options, outputs, maps=outputs if options.branches == "multi" else 1)
        self.clusters = nn.Linear(options.hidden, outputs * 2)

    def loss(self, pooled: Pooled, batch: Batch, objective: Objective, targets: Tensor) -> Tensor:
        """The bag's loss and the clustering loss, mixed by `cluster_weight`: [B]."""
        weight = self.options.cluster_weight
        of_bag, of_clusters = objective.loss(pooled.output, targets), self.cluster_loss(pooled, batch, targets)
        return (1 - weight) * of_bag + weight * of_clusters

    def cluster_loss(self, pooled: Pooled, batch: Batch, targets: Tensor) -> Tensor:
        """The smooth SVM loss [B] on the extremes of attention. A small bag gives at most half its patches to each."""
        logits = self.clusters(pooled.patches).float().unflatten(-1, (-1, 2))
        margin = logits[..., 1] - logits[..., 0]  # [B, N, classes]
        attention = pooled.attention.detach().expand_as(margin)
        count = min(self.options.cluster_tiles, margin.shape[1])
        top = margin.gather(1, attention.topk(count, 1).indices)
        bottom = margin.gather(1, hide_padding(-attention, batch.bias).topk(count, 1).indices)
        halves = batch.bias.isfinite().sum(1, keepdim=True) // 2
        used = (torch.arange(count, device=margin.device) < halves)[..., None]

        def mean(losses: Tensor) -> Tensor:
            return (losses * used).sum(1) / used.sum(1).clamp(min=1)

        own_class = mean(functional.softplus(1 - top) + functional.softplus(1 + bottom)) / 2
        if self.options.subtyping:
            losses = mean(functional.softplus(1 + top))
            return losses.scatter(1, targets[:, None], own_class.gather(1, targets[:, None])).mean(1)
        return own_class.gather(1, targets[:, None])[:, 0]
