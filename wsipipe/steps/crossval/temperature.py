"""The temperature of a classifier that has many classes and no validation set.

Brief, noisy training and a strong ridge leave its probabilities too timid, the more so the more classes share them.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from wsipipe.cohort.splits import inner_test_sets
from wsipipe.results import EpochRecord, Fold
from wsipipe.stats.calibration import best_scale
from wsipipe.steps.crossval.decisions import Scorer
from wsipipe.steps.crossval.study import Study
from wsipipe.steps.labelling import target_array

_MOST_SCORED_BAGS = 500  # plenty for one number
_SURE_LOSS = 0.1  # below it, the true class has a mean probability over 0.9 even under training's noise


def is_sure(history: Sequence[EpochRecord]) -> bool:
    """Whether training ended so near to certainty that a second fit would have little to sharpen."""
    return bool(history) and (history[-1].train_loss or 0) < _SURE_LOSS


def inner_scale(study: Study, fold: Fold, train_outputs: Callable[[list[int], int], Scorer]) -> float:
    """The factor for the fold's logits, from a second model that leaves out some of its training patients.

    It is 1 for two classes or for grades, on which it made real tasks no better.
    """
    target = study.cohort.target
    if fold.val or target.task != "classification" or len(target.classes) <= 2:
        return 1.0
    test_sets = inner_test_sets(study.cohort, fold, study.plan.grouped_by == "site")
    if not test_sets:
        return 1.0
    labels, train, is_left_out = target_array(study.cohort), np.array(fold.train), test_sets[0]
    scored = train[is_left_out][:: math.ceil(is_left_out.sum() / _MOST_SCORED_BAGS)].tolist()
    logits = train_outputs(train[~is_left_out].tolist(), 0)(scored)
    return best_scale(logits, labels[scored], np.bincount(labels[train]) / len(train))
