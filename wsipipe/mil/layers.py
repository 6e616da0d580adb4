"""Small layers that the networks share."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

BLOCK_TILES = 512  # as float32, a block of this many tiles stays in the CPU's cache


class Dropout(nn.Module):
    """Dropout that draws 16 random bits a value, since on a CPU `nn.Dropout` spends most of its time drawing."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and self.rate):
            return values
        words = torch.empty((values.numel() + 3) // 4, dtype=torch.int64, device=values.device)
        draws = words.random_(-(2**63), None).view(torch.int16)[: values.numel()].view(values.shape)
        kept = draws.ge_(int(self.rate * 2**16) - 2**15).to(values.dtype)
        return values * kept.div_(1 - self.rate)


class Standardiser(nn.Module):
    """Gives each feature zero mean and unit variance, in float32. It is the identity until fitted."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, bags: Iterable[Tensor]) -> None:
        counts, means, variances = [], [], []
        for bag in bags:
            mean = bag.float().mean(0)
            counts.append(len(bag))
            means.append(mean)
            variances.append((bag - mean).square_().mean(0))
        shares = torch.tensor(counts, device=self.mean.device) / sum(counts)
        self.mean = shares @ torch.stack(means)
        deviation = (shares @ (torch.stack(variances) + (torch.stack(means) - self.mean).square())).sqrt()
        # A feature that is constant in training, up to rounding, would otherwise explode on a new slide.
        constant = deviation <= 1e-5 * self.mean.abs() + 1e-3 * deviation.median()
        self.scale = torch.where(constant, 0, 1 / deviation)

    def forward(self, features: Tensor) -> Tensor:
        return features.to(torch.float32, copy=True).sub_(self.mean).mul_(self.scale)
