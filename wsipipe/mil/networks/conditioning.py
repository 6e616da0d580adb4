"""Keeps the network from telling slides apart by their overall look, which is mostly stain and scanner."""

import torch
from torch import Tensor, nn

from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.layers import random_integers

_KNEE = 2.0  # a component is damped to about this variance
_INT8_DEVIATION = 256 / 12**0.5


class Conditioner(nn.Module):
    """Centres each bag partly, damps the strongest principal components and, in training, adds noise."""

    components: Tensor  # [count, D], orthonormal
    damping: Tensor  # [count]: the share that is taken off each component
    gain: Tensor  # restores the features' overall variance

    def __init__(self, width: int, hp: Hyperparameters) -> None:
        super().__init__()
        self.hp = hp
        self.register_buffer("components", torch.zeros(min(hp.damped_components, width), width))
        self.register_buffer("damping", torch.zeros(len(self.components)))
        self.register_buffer("gain", torch.tensor(1.0))

    def fit(self, covariance: Tensor) -> None:
        """`covariance` [D, D] is that of the standardised training patches."""
        count, total = len(self.components), covariance.trace()
        vectors, variances, _ = torch.svd_lowrank(covariance, min(2 * count, len(covariance)), niter=3)
        kept = (1 + variances[:count] / _KNEE).rsqrt()
        self.components, self.damping = vectors[:, :count].T.contiguous(), 1 - kept
        self.gain = (total / (total - (variances[:count] * (1 - kept**2)).sum())).sqrt().nan_to_num(1)

    def forward(self, bags: Tensor, means: Tensor) -> Tensor:
        """Change standardised bags [B, N, D] in place. `means` [B, D] are those of the whole bags."""
        hp, patches = self.hp, bags.flatten(0, 1)
        if hp.bag_centring:
            bags.sub_(means[:, None], alpha=hp.bag_centring)
        if len(self.components):
            with torch.autocast(bags.device.type, enabled=False):
                patches.addmm_(patches @ self.components.T * self.damping, self.components, alpha=-1).mul_(self.gain)
        if self.training and hp.bag_noise:
            bags.add_(torch.randn_like(bags[:, :1]), alpha=hp.bag_noise)
        if self.training and hp.tile_noise:
            bags.add_(random_integers(bags, torch.int8).float(), alpha=hp.tile_noise / _INT8_DEVIATION)
        return bags
