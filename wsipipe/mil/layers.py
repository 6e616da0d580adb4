"""Small layers that the networks share."""

import torch
from torch import Tensor, nn

_COVARIANCE_ROWS = 1024
_BLOCK_VALUES = 2**17  # as float32, a block of this size stays in the CPU's cache


def blocks(features: Tensor) -> tuple[Tensor, ...]:
    """Features [N, D] a few rows at a time on a CPU, and all at once on a GPU."""
    return features.split(max(1, _BLOCK_VALUES // features.shape[1]) if features.is_cpu else len(features))


def mean_patch(features: Tensor) -> Tensor:
    """The float32 mean [D] of stored features [N, D]."""
    return torch.stack([block.float().sum(0) for block in blocks(features)]).sum(0) / len(features)


def random_integers(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Uniform integers in the shape of `values`, cut from 64-bit draws: a CPU pays by the draw, not the bit."""
    count = values.numel()
    words = torch.empty(-(-count * dtype.itemsize // 8), dtype=torch.int64, device=values.device)
    return words.random_(-(2**63), None).view(dtype)[:count].view(values.shape)


class Dropout(nn.Module):
    """Dropout that draws 16 random bits a value, since on a CPU `nn.Dropout` spends most of its time drawing."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, values: Tensor) -> Tensor:
        """In training, zero a share of the values and scale up the rest."""
        if not (self.training and self.rate):
            return values
        draws = random_integers(values, torch.int16)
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

    def fit(self, patches: Tensor) -> None:
        """Take the mean and scale from a sample of training patches [N, D]."""
        self.mean = mean_patch(patches)
        squares = torch.stack([(block - self.mean).square_().sum(0) for block in blocks(patches)])
        deviation = (squares.sum(0) / len(patches)).sqrt()
        # A feature that is constant in training, up to rounding, would otherwise explode on a new slide.
        constant = deviation <= 1e-5 * self.mean.abs() + 1e-3 * deviation.median()
        self.scale = torch.where(constant, 0, 1 / deviation)

    def covariance(self, patches: Tensor) -> Tensor:
        """The second moments [D, D] of stored patches [N, D] after standardising."""
        total = self.mean.new_zeros(len(self.mean), len(self.mean))
        for block in map(self, patches.split(_COVARIANCE_ROWS)):
            total.addmm_(block.T, block)
        return total / len(patches)

    def forward(self, features: Tensor) -> Tensor:
        """A standardised float32 copy of features [..., D]."""
        return (
            features.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            .sub_(self.mean)
            .mul_(self.scale)
        )
