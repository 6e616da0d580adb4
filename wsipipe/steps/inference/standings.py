"""How far off, and how unsure, each prediction is. The viewer and the pages that list slides share this order."""

from collections import defaultdict

import numpy as np

from wsipipe.results import HeldOut, LabelledBag, Score, decide, mean_rule
from wsipipe.views.verdict import Standing, label_text, verdict
from wsipipe.workspace.models import ModelCard


def held_out_scores(card: ModelCard) -> dict[str, Score]:
    """By bag, as training found them: the mean over the folds that tested it. Their novelty is not known."""
    tests: dict[str, list[tuple[int, list[float]]]] = defaultdict(list)
    parts: list[HeldOut] = card.held_out
    for fold, part in enumerate(parts):
        for name, scores in zip(part.bag_names, part.scores, strict=True):
            tests[name].append((fold, scores))

    def mean(of_bag: list[tuple[int, list[float]]]) -> Score:
        folds, scores = zip(*of_bag, strict=True)
        if len(folds) == 1:  # the usual case, which NumPy would slow down
            return Score(scores[0], parts[folds[0]].class_shares, None, 0, list(folds), parts[folds[0]].risk_cutoff)
        class_shares, risk_cutoff = mean_rule([parts[fold] for fold in folds])
        return Score(np.mean(scores, 0).tolist(), class_shares, None, 0, list(folds), risk_cutoff)

    return {name: mean(of_bag) for name, of_bag in tests.items()}


class Standings:
    """Sets a model's scores beside labels."""

    def __init__(self, card: ModelCard) -> None:
        self._target = card.cohort.target
        self._times = np.sort([bag.value for bag in card.cohort.bags])
        self._risks = np.sort([scores[0] for part in card.held_out for scores in part.scores])

    def of(self, slide_id: str, score: Score, bag: LabelledBag | None) -> Standing:
        """`bag` has the label, if there is one."""
        target = self._target
        error, doubt = self._of_classes(score, bag) if target.classes else (self._miss(score, bag), score.spread or 0)
        return Standing(
            slide_id,
            verdict(target, score.scores, score.class_shares),
            label_text(target, bag),
            wrong=bool(target.classes and error),
            unlike_training=score.is_unlike_training,
            error=error,
            doubt=doubt,
        )

    def _of_classes(self, score: Score, bag: LabelledBag | None) -> tuple[float | None, float]:
        """Both are measured from the threshold, which need not be a probability of a half."""
        ratios = [probability / share for probability, share in zip(score.scores, score.class_shares, strict=True)]
        called = int(decide(score.scores, score.class_shares, self._target.task))
        doubt = 1 - ratios[called] / sum(ratios)
        if bag is None or called == bag.value:
            return 0 if bag else None, doubt
        grades_off = abs(called - bag.value) if self._target.task == "ordinal" else 1
        return grades_off - ratios[int(bag.value)] / sum(ratios), doubt

    def _miss(self, score: Score, bag: LabelledBag | None) -> float | None:
        """For survival, the gap between the risk's rank in the cohort and the rank that the time calls for."""
        if bag is None:
            return None
        if self._target.task == "regression":
            return abs(score.scores[0] - bag.value)
        if not len(self._risks):  # an exported model
            return None
        risk_rank = float(self._risks.searchsorted(score.scores[0])) / len(self._risks)
        outlived_by = 1 - float(self._times.searchsorted(bag.value)) / len(self._times)
        return abs(risk_rank - outlived_by) if bag.event else max(0, risk_rank - outlived_by)
