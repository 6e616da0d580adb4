"""Small layers that the networks share."""

import torch
from torch import Tensor, nn

_LEAST_VARIANCE = 1e-4
_BLOCK_VALUES = 2**19  # as float32, a block of this size stays in the CPU's cache


def blocks(features: Tensor) -> tuple[Tensor, ...]:
    """Features [N, D] a few rows at a time on a CPU, and all at once on a GPU."""
    return features.split(max(1, _BLOCK_VALUES // features.shape[1]) if features.is_cpu else len(features))


def mean_patch(features: Tensor) -> Tensor:
    """The float32 mean [D] of stored features [N, D]."""
    return torch.stack([block.sum(0, dtype=torch.float32) for block in blocks(features)]).sum(0) / len(features)


def project(features: Tensor, mean: Tensor, axes: Tensor) -> Tensor:
    """Stored features [N, D] less `mean`, along `axes` [D, count] and in their dtype. Centring is in float32."""
    centred = (block.to(torch.float32, copy=True).sub_(mean) for block in blocks(features))
    return torch.cat([block.to(axes.dtype) @ axes for block in centred])


def random_integers(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Uniform integers in the shape of `values`, cut from 64-bit draws: a CPU pays by the draw, not the bit."""
    count = values.numel()
    words = torch.empty(-(-count * dtype.itemsize // 8), dtype=torch.int64, device=values.device)
    return words.random_(-(2**63), None).view(dtype)[:count].view(values.shape)


class Dropout(nn.Module):
    """Draws 16 random bits a value. On a CPU, a step of the paper's ABMIL takes 37 ms, and 59 with `nn.Dropout`."""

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


def mean_and_deviation(patches: Tensor, weights: Tensor) -> Tensor:
    """[..., maps, 2H] in float32, from patches [..., N, H] and weights [..., maps, N] that sum to 1."""
    with torch.autocast(patches.device.type, enabled=False):  # a variance is a small difference of large numbers
        patches, weights = patches.float(), weights.float()
        mean = weights @ patches
        variance = (weights @ patches.square() - mean.square()).relu()
        return torch.cat([mean, (variance + _LEAST_VARIANCE).sqrt()], -1)
