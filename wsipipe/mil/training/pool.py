"""The few hundred patches of each bag that training samples from, so that its cost does not grow with the bags."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from wsipipe.hardware import has_bfloat16
from wsipipe.mil.bags import BagStore
from wsipipe.mil.memory import BEST_PATCHES, kept_patches
from wsipipe.mil.networks.reducer import Reducer
from wsipipe.mil.options import SampledOptions

_BLOCK_PATCHES = 4096


def uniform_rows(size: int, count: int) -> Tensor:
    """Up to `count` ascending rows of a bag, without repeats."""
    return torch.randperm(size)[:count].sort().values


@dataclass
class Pool:
    """The kept patches of `bag_count` bags, one bag after another."""

    patches: Tensor  # [P, width], reduced
    owners: Tensor  # [P]: the bag that each belongs to, counting from 0
    shares: Tensor  # [P]: the share of its bag that each stands for
    bag_count: int
    dtype: torch.dtype  # the one to compute in

    def blocks(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The patches, owners and shares, a few thousand at a time."""
        parts = (values.split(_BLOCK_PATCHES) for values in (self.patches, self.owners, self.shares))
        for patches, owners, shares in zip(*parts, strict=True):
            yield patches.to(self.dtype), owners, shares

    def per_patch(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """[P, ...], from a function of patches [n, width]."""
        return torch.cat([function(patches) for patches, _, _ in self.blocks()])

    def means(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """float32 [bags, K]: each bag's mean of a function from patches [n, width] to [n, K]."""
        totals = None
        for patches, owners, shares in self.blocks():
            values = function(patches) * shares[:, None]
            totals = values.new_zeros(self.bag_count, values.shape[1]) if totals is None else totals
            totals.index_add_(0, owners, values)
        assert totals is not None
        return totals

    def replace_patches(self, function: Callable[[Tensor], Tensor]) -> None:
        """Apply a function to the patches [n, width], in place."""
        for block in self.patches.split(_BLOCK_PATCHES):
            block.copy_(function(block.to(self.dtype)))

    def reweighted(self, log_weights: Tensor) -> "Pool":
        """The same patches, with each one's share of its bag multiplied by exp(log_weights [P])."""
        weights = self.shares * log_weights.exp()
        totals = weights.new_zeros(self.bag_count).index_add_(0, self.owners, weights)
        return Pool(self.patches, self.owners, weights / totals[self.owners], self.bag_count, self.dtype)


class Choice(NamedTuple):
    """The patches that a pool keeps of one bag."""

    bag: int
    rows: Tensor  # ascending
    counts: Tensor  # how many of the bag's patches each stands for


class PoolReader:
    """Chooses and reads patches. `cohort_size`, the number of training bags, sets how many each bag keeps."""

    def __init__(self, store: BagStore, reducer: Reducer, options: SampledOptions, cohort_size: int) -> None:
        self._store, self._reducer, self.kept = store, reducer, kept_patches(options, cohort_size)
        self._stored_dtype = torch.bfloat16 if options.mixed_precision else torch.float32
        self._dtype = self._stored_dtype if has_bfloat16(store.device) else torch.float32

    def uniform(self, bag: int) -> Choice:
        """A sample."""
        rows = uniform_rows(self._store.sizes[bag], self.kept)
        return Choice(bag, rows, torch.ones(len(rows)))

    def unusual(self, bag: int, *, with_sample: bool) -> Choice:
        """The bag's unusual patches. Beside a sample they count like any other, far beyond their share."""
        rows = self._store.atypical_rows(bag).few
        if with_sample:
            rows = torch.cat([rows, self.uniform(bag).rows]).unique()
        return Choice(bag, rows, torch.ones(len(rows)))

    def best(self, bag: int, axes: Tensor, response: Callable[[Tensor], Tensor]) -> Choice:
        """The patches with the highest `response` along `axes`, and a sample that stands for all the others."""
        size, best_count = self._store.sizes[bag], min(self.kept, BEST_PATCHES)
        if size <= self.kept + best_count:
            return Choice(bag, torch.arange(size), torch.ones(size))
        searched = self._store.atypical_rows(bag).wide
        responses = response(self._reducer(self._store.read(bag, searched), axes, self._dtype))
        best = searched[responses.topk(best_count).indices.cpu()]
        others = torch.ones(size, dtype=torch.bool).index_fill_(0, best, False).nonzero()[:, 0]
        rows, order = torch.cat([best, others[uniform_rows(len(others), self.kept)]]).sort()
        return Choice(bag, rows, torch.where(order < best_count, 1, (size - best_count) / self.kept))

    def read(self, choices: Sequence[Choice], axes: Tensor | None) -> Pool:
        """The chosen patches along `axes` [D, width], or as the reducer gives them."""
        device, sizes = self._store.device, torch.tensor([len(choice.rows) for choice in choices])
        width = self._reducer.width if axes is None else axes.shape[1]
        # Filled in place, since joining the pieces would take twice the memory
        pooled, filled = torch.empty(int(sizes.sum()), width, dtype=self._stored_dtype, device=device), 0
        bags_at_once = max(1, _BLOCK_PATCHES // int(sizes.max()))
        for start in range(0, len(choices), bags_at_once):
            features = torch.cat(
                [self._store.read(bag, rows) for bag, rows, _ in choices[start : start + bags_at_once]]
            )
            pooled[filled : filled + len(features)] = self._reducer(features, axes, self._dtype)
            filled += len(features)
        shares = torch.cat([choice.counts / choice.counts.sum() for choice in choices])
        return Pool(pooled, torch.repeat_interleave(sizes).to(device), shares.to(device), len(choices), self._dtype)
