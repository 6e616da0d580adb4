"""What a fold chooses once its network is trained: a threshold, a risk cut-off, and the weight of covariates."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from wsipipe.cohort.splits import inner_test_sets
from wsipipe.errors import TooFewPatientsError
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
    def _inner_test_sets(self) -> list[np.ndarray]:
        if test_sets := inner_test_sets(self._cohort, self._fold, self._study.plan.grouped_by == "site"):
            return test_sets
        raise TooFewPatientsError(
            f"{self._cohort.sheet}: --covariates and --specificity cross-validate within each fold's training "
            f"patients, and fold {self._fold.fold} has too few in a class or with an event. Add patients, or use "
            "more --folds."
        )

    @cached_property
    def _inner_scores(self) -> np.ndarray:
        """Each training bag's score from a network that did not learn from it. The fold's own would flatter them."""
        train = np.array(self._fold.train)
        scores = np.empty((len(train), len(self._cohort.target.classes) or 1))
        for number, is_left_out in enumerate(self._inner_test_sets):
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
        if self._study.recipe.specificity:
            train_alone, train_both = self._inner_covariate_scores()
        else:  # a median risk does not depend on who had the events, so a fit cannot flatter it
            train_alone, train_both = model.alone(trained), model.with_slide(trained, self._inner_scores)
        return replace(
            result,
            held_out=self._with_rule(of_both, train_both),
            alone={"slide": of_slide, "covariates": self._with_rule(of_covariates, train_alone)},
            covariate_model=model,
        )

    def _inner_covariate_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """Each training bag's scores, without and with the slide, from regressions that were not fitted to it."""
        train, of_slide = np.array(self._fold.train), self._inner_scores
        alone, both = np.empty_like(of_slide), np.empty_like(of_slide)
        for is_left_out in self._inner_test_sets:
            kept, left_out = ~is_left_out, covariates_of(self._cohort, train[is_left_out].tolist())
            model = fit_covariate_model(self._cohort, train[kept].tolist(), self._targets[kept], of_slide[kept])
            alone[is_left_out] = model.alone(left_out)
            both[is_left_out] = model.with_slide(left_out, of_slide[is_left_out])
        return alone, both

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
