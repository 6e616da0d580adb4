"""MHIM's masks (Tang et al., 2023). Counts are worked out on the host, so nothing here waits for a GPU."""

import math

import torch
from torch import Tensor

from wsipipe.mil.config import Hyperparameters


def share_of(count: int, share: float) -> int:
    """The ceiling of share * count, where 0.07 of 100 is 7 although the floats' product is just above it."""
    return math.ceil(round(share * count, 9))


def vote(salience: Tensor, count: int) -> Tensor:
    """Each voter of salience [N, voters] nominates its top `count` patches. Return the `count` most nominated."""
    nominated = salience.topk(count, dim=0).indices
    if salience.shape[1] == 1:
        return nominated[:, 0]
    return torch.zeros_like(salience).scatter_(0, nominated, 1).sum(1).topk(count).indices


def surviving_rows(salience: Tensor, hp: Hyperparameters, decay: float) -> Tensor:
    """Return the ascending rows that the student sees, at least one. `decay` falls from 1 to 0 over the run."""
    size, device = len(salience), salience.device
    high_share = hp.mask_high * (decay if hp.mask_high_decay else 1)
    candidates = share_of(size, high_share / hp.mask_high_share)
    high = share_of(candidates, hp.mask_high_share) if candidates <= size else share_of(size, high_share)
    high = min(high, size - 1)
    low = min(share_of(size, hp.mask_low), size - 1 - high) if hp.masks in ("l-ham", "lr-ham") else 0
    random = share_of(size, hp.mask_random) if hp.masks in ("r-ham", "lr-ham") else 0

    masked = torch.zeros(size, dtype=torch.bool, device=device)
    pool = vote(salience, min(candidates, size))
    masked.index_fill_(0, pool[torch.randperm(len(pool), device=device)[:high]], True)
    if low:
        masked.index_fill_(0, vote((-salience).masked_fill(masked[:, None], -math.inf), low), True)

    # The random mask is drawn from all patches, so only some of it falls on those that are left.
    left = size - high - low
    kept = max(1, left - int((torch.randperm(size)[:random] < left).sum()))
    return torch.rand(size, device=device).masked_fill(masked, -1).topk(kept, sorted=False).indices.sort().values
