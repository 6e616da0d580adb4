"""Tells whether features that name no encoder came from the same one.

An encoder's features each have a typical level, a typical spread, and others that they vary with. Another hospital can
change the levels beyond recognition, but hardly all three. Another encoder's features are in an unrelated order, so
they match no better than shuffled ones do.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from wsipipe.errors import SlideError

T = TypeVar("T")

# With fewer features, slides or patches, a match could be missed.
LEAST_WIDTH, _LEAST_SLIDES, _LEAST_PATCHES = 128, 4, 32
_SAMPLED_PATCHES, _PATCHES_OF_A_SLIDE, _MOST_SLIDES = 1024, 128, 128
_FEATURES_IN_PAIRS = 192
_SHUFFLES = 100
# In standard deviations of the shuffled matches
_SLIGHT_MATCH, _CLEAR_MATCH = 3.5, 6


def sample_patches(slides: Sequence[T], read: Callable[[T], np.ndarray]) -> list[np.ndarray]:
    """Some patches [N, width] of each of some slides. A slide that cannot be read fails when it is copied."""
    sample: list[np.ndarray] = []
    for number in np.random.default_rng(0).permutation(len(slides))[:_MOST_SLIDES]:
        with suppress(SlideError):
            features = read(slides[number])
            sample.append(features[:: -(-len(features) // _PATCHES_OF_A_SLIDE)].astype(np.float32))
        if sum(map(len, sample)) >= _SAMPLED_PATCHES:
            break
    return sample


def are_of_another_encoder(known: list[np.ndarray], new: list[np.ndarray]) -> bool:
    """Whether two halves of the `known` sample match clearly, and the `new` one does not match it at all."""
    if len(known) < _LEAST_SLIDES or min(sum(map(len, sample)) for sample in (known, new)) < _LEAST_PATCHES:
        return False
    return not _match(known, new, _SLIGHT_MATCH) and _match(known[::2], known[1::2], _CLEAR_MATCH)


def _match(first: list[np.ndarray], second: list[np.ndarray], least_sds: float) -> bool:
    """Whether any summary of the features agrees between two samples by more than it does once they are shuffled."""
    rng, patches = np.random.default_rng(0), (np.vstack(first), np.vstack(second))
    for summarise in (_levels, _spreads, _correlations):
        ours, theirs = map(summarise, patches)
        orders = (rng.permutation(len(theirs)) for _ in range(_SHUFFLES))
        by_chance = [np.vdot(ours, theirs[np.ix_(*[order] * theirs.ndim)]) for order in orders]
        if np.vdot(ours, theirs) > np.mean(by_chance) + least_sds * np.std(by_chance):
            return True
    return False


def _ranks(values: np.ndarray) -> np.ndarray:
    """So that a few outsized features do not decide."""
    return np.unique(values, return_inverse=True)[1].astype(float)


def _levels(patches: np.ndarray) -> np.ndarray:
    return _ranks(patches.mean(0))


def _spreads(patches: np.ndarray) -> np.ndarray:
    return _ranks(patches.std(0))


def _correlations(patches: np.ndarray) -> np.ndarray:
    some = patches[:, :_FEATURES_IN_PAIRS].astype(float)
    standardised = (some - some.mean(0)) / np.where(some.std(0) > 0, some.std(0), 1)
    return standardised.T @ standardised
