"""What a fold chooses once its network is trained: a threshold, a risk cut-off, and the weight of covariates."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from wsipipe.cohort.splits import inner_test_sets
from wsipipe.errors import WsipipeError
from wsipipe.results import MOST_PATIENTS_FOR_CUTOFF, Fold, HeldOut
from wsipipe.stats.calibration import threshold_for
from wsipipe.stats.covariates import covariates_of, fit_covariate_model
from wsipipe.steps.crossval.study import Study
from wsipipe.steps.labelling import target_array
from wsipipe.workspace.models import FoldResult

# Gives the probabilities, values or risks [bags, outputs] of some bags
Scorer = Callable[[Sequence[int]], np.ndarray]


class FoldDecisions:
    """It looks at the labels of `fold.train` alone. `train_scorer` trains another network, given bags and a number."""

    def __init__(self, study: Study, fold: Fold, train_scorer: Callable[[list[int], int], Scorer]) -> None:
        self._study, self._cohort, self._fold, self._train_scorer = study, study.cohort, fold, train_scorer
        self._targets = target_array(study.cohort)[fold.train]

    @cached_property
    def _inner_scores(self) -> np.ndarray:
        """Each training bag's score from a network that did not learn from it. The fold's own would flatter them."""
        train = np.array(self._fold.train)
        scores = np.empty((len(train), len(self._cohort.target.classes) or 1))
        by_site = self._study.plan.grouped_by == "site"
        if not (test_sets := inner_test_sets(self._cohort, self._fold, by_site)):
            raise WsipipeError(
                f"{self._cohort.sheet}: --covariates and --specificity cross-validate within each fold's training "
                f"patients, and fold {self._fold.fold} has too few in a class or with an event. Add patients, or use "
                "more --folds."
            )
        for number, is_left_out in enumerate(test_sets):
            scorer = self._train_scorer(train[~is_left_out].tolist(), number)
            scores[is_left_out] = scorer(train[is_left_out].tolist())
        return scores

    def apply(self, result: FoldResult, scorer: Scorer) -> FoldResult:
        """Complete a result whose `held_out` is the network's, with the plain rule."""
        cohort, fold, plain = self._cohort, self._fold, result.held_out
        if cohort.target.task == "survival":
            bags = self._bags_for_cutoff()
            of_slide = replace(plain, risk_cutoff=self._median_patient(bags, scorer(bags)))
        else:
            of_slide = self._with_rule(plain, self._inner_scores) if self._study.recipe.specificity else plain
        if not cohort.covariates:
            return replace(result, held_out=of_slide)

        model = fit_covariate_model(cohort, fold.train, self._targets, self._inner_scores)
        trained, tested = covariates_of(cohort, fold.train), covariates_of(cohort, fold.test)
        of_covariates = replace(plain, scores=model.alone(tested).tolist())
        of_both = replace(plain, scores=model.with_slide(tested, np.array(plain.scores)).tolist())
        return replace(
            result,
            held_out=self._with_rule(of_both, model.with_slide(trained, self._inner_scores)),
            alone={"slide": of_slide, "covariates": self._with_rule(of_covariates, model.alone(trained))},
            covariate_model=model,
        )

    def _with_rule(self, held_out: HeldOut, train_scores: np.ndarray) -> HeldOut:
        if self._cohort.target.task == "survival":
            return replace(held_out, risk_cutoff=self._median_patient(self._fold.train, train_scores))
        if specificity := self._study.recipe.specificity:
            threshold = threshold_for(specificity, train_scores[self._targets == 0, 1])
            return replace(held_out, class_shares=(1 - threshold, threshold))
        return held_out

    def _bags_for_cutoff(self) -> list[int]:
        groups = np.array([self._cohort.bags[bag].group for bag in self._fold.train])
        chosen = np.random.default_rng(0).permutation(np.unique(groups))[:MOST_PATIENTS_FOR_CUTOFF]
        return np.array(self._fold.train)[np.isin(groups, chosen)].tolist()

    def _median_patient(self, bags: Sequence[int], risks: np.ndarray) -> float:
        patient = np.unique([self._cohort.bags[bag].case_id for bag in bags], return_inverse=True)[1]
        return float(np.median(np.bincount(patient, risks[:, 0]) / np.bincount(patient)))
