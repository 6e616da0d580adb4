"""MHIM's masks (Tang et al., 2023). Counts are worked out on the host, so nothing here waits for a GPU."""

import math

import torch
from torch import Tensor

from wsipipe.mil.options import MhimOptions
from wsipipe.mil.training.optimiser import cosine


def share_of(count: int, share: float) -> int:
    """The ceiling of share * count, where 0.07 of 100 is 7 although the floats' product is just above it."""
    return math.ceil(round(share * count, 9))


def vote(salience: Tensor, count: int) -> Tensor:
    """Each voter of salience [B, N, voters] nominates its top `count` patches. Return the most nominated, by bag."""
    nominated = salience.topk(count, dim=1).indices
    if salience.shape[2] == 1:
        return nominated[..., 0]
    return torch.zeros_like(salience).scatter_(1, nominated, 1).sum(2).topk(count).indices


def surviving_rows(salience: Tensor, options: MhimOptions, progress: float) -> Tensor:
    """The ascending rows [B, n] that the student sees of B bags, at least one. `progress` runs from 0 to 1."""
    (bag_count, size, _), device = salience.shape, salience.device
    high_share = options.mask_high * (cosine(progress) if options.mask_high_decay else 1)
    candidates = share_of(size, high_share / options.mask_high_share)
    high = share_of(candidates, options.mask_high_share) if candidates <= size else share_of(size, high_share)
    high = min(high, size - 1)
    low = min(share_of(size, options.mask_low), size - 1 - high) if options.masks in ("l-ham", "lr-ham") else 0
    random = share_of(size, options.mask_random) if options.masks in ("r-ham", "lr-ham") else 0

    masked = torch.zeros(bag_count, size, dtype=torch.bool, device=device)
    most_attended = vote(salience, min(candidates, size))
    chosen = torch.rand(most_attended.shape, device=device).topk(high).indices
    masked.scatter_(1, most_attended.gather(1, chosen), True)
    if low:
        masked.scatter_(1, vote((-salience).masked_fill(masked[..., None], -math.inf), low), True)

    # The random mask is drawn from all patches, so only some of it falls on those that are left.
    left = size - high - low
    kept = max(1, left - int((torch.randperm(size)[:random] < left).sum()))
    lots = torch.rand(masked.shape, device=device).masked_fill(masked, -1)
    return lots.topk(kept, sorted=False).indices.sort().values
