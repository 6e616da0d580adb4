"""Deals whole groups into parts so that each part gets its share of every stratum."""

from collections.abc import Sequence

import numpy as np

_SIZE_JITTER = 0.35  # without it, sites of different sizes would fall the same way for every seed


def partition(
    groups: np.ndarray,
    strata: np.ndarray,
    shares: Sequence[float],
    rng: np.random.Generator,
    placed: np.ndarray | None = None,
) -> np.ndarray:
    """The part of each item. Large groups go first, each to the part that most lacks what it holds.

    Groups with the same make-up are dealt together, which keeps 100,000 patients to a few steps.
    `placed` is each item's part, or -1.
    A group goes where over half of its placed items are, and is otherwise dealt anew.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    strata = np.unique(strata, return_inverse=True)[1]
    counts = np.zeros((groups.max() + 1, strata.max() + 1), dtype=np.int32)
    np.add.at(counts, (groups, strata), 1)
    votes = np.zeros((len(counts), len(shares)), dtype=np.int32)
    if placed is not None:
        np.add.at(votes, (groups[placed >= 0], placed[placed >= 0]), 1)
    part_of_group, is_free = votes.argmax(1), 2 * votes.max(1) <= votes.sum(1)
    held, totals = np.zeros((len(shares), counts.shape[1])), counts.sum(0)
    np.add.at(held, part_of_group[~is_free], counts[~is_free])
    if is_free.any():
        part_of_group[is_free] = _deal(counts[is_free], held, totals, np.asarray(shares)[:, None], rng)
    return part_of_group[groups]


def _deal(
    counts: np.ndarray, held: np.ndarray, totals: np.ndarray, share: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The part of each group, given its `counts` of each stratum and what the parts have `held` so far."""
    rows = counts.view(f"V{counts.shape[1] * counts.itemsize}").ravel()
    _, examples, kind_of_group = np.unique(rows, return_index=True, return_inverse=True)
    shuffled = rng.permutation(len(counts))
    by_kind = shuffled[np.argsort(kind_of_group[shuffled], kind="stable")]
    members = np.split(by_kind, np.cumsum(np.bincount(kind_of_group))[:-1])
    kinds = counts[examples]

    part_of_group = np.empty(len(counts), dtype=int)
    for kind in np.argsort(-(kinds / totals).sum(1) * rng.lognormal(0, _SIZE_JITTER, len(kinds))):
        make_up, count = kinds[kind], len(members[kind])
        # Entry [part, n] rates giving that part its (n + 1)th group of this kind.
        taken = np.arange(count) + 0.5
        weights = make_up / totals.astype(float) ** 2
        fullness = ((held @ weights)[:, None] + taken * (make_up @ weights)) / share
        size = (held.sum(1)[:, None] + taken * make_up.sum()) / share
        new_strata = np.zeros_like(size)
        new_strata[:, 0] = (held == 0) @ (make_up > 0).astype(float)
        order = np.lexsort((size.ravel(), fullness.astype(np.float32).ravel(), -new_strata.ravel()))
        parts = order[:count] // count
        part_of_group[members[kind]] = parts
        held += np.outer(np.bincount(parts, minlength=len(share)), make_up)
    return part_of_group
