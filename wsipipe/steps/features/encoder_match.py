"""Tells whether features that name no encoder came from the same one.

Every encoder has features that are high or low on almost any tissue, so its slides' means rank the features alike.
Another encoder's features are in an unrelated order, and the rank correlation is then near 0.
"""

import math
from collections.abc import Sequence

import numpy as np

SLIDES_COMPARED = 8
# With fewer features or slides, chance alone could explain any correlation.
LEAST_WIDTH, _LEAST_SLIDES = 128, 3
_CHANCE_SDS = 3.5
_LEAST_AGREEMENT = 0.3


def are_of_another_encoder(known_means: Sequence[np.ndarray], new_means: Sequence[np.ndarray]) -> bool:
    """Whether the known slides agree with each other, and the new ones with them no more than by chance.

    Each item is a slide's mean features [width].
    """
    if len(known_means) < _LEAST_SLIDES or not new_means:
        return False
    by_chance = _CHANCE_SDS / math.sqrt(len(known_means[0]))
    among_known = _rank_correlations(known_means)[np.triu_indices(len(known_means), 1)]
    between = _rank_correlations([np.mean(known_means, 0), np.mean(new_means, 0)])[0, 1]
    return bool(np.median(among_known) >= max(_LEAST_AGREEMENT, 2 * by_chance) and abs(between) < by_chance)


def _rank_correlations(means: Sequence[np.ndarray]) -> np.ndarray:
    ranks = np.argsort(np.argsort(means, 1, kind="stable"), 1)
    return np.atleast_2d(np.corrcoef(ranks))
