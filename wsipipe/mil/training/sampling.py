"""Importance sampling of patches, so that a step costs the same on a bag of any size."""

import torch
from torch import Tensor


def draw(prior: Tensor, count: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
    """Choose `count` of more than `count` patches, half by softmax(prior [N]) and half uniformly.

    Returns ascending rows, and the log of the number of patches that each stands for. This is priority sampling
    (Duffield, Lund and Thorup, 2007): weighted sums are unbiased, and the fixed size needs no wait for a GPU.
    """
    share = prior.softmax(0) + 1 / len(prior)
    priority = share / (1 - torch.rand(len(prior), device=prior.device, generator=generator))
    best = priority.topk(count + 1)
    rows = best.indices[:-1].sort().values
    return rows, (best.values[-1] / share[rows]).clamp(min=1).log()
