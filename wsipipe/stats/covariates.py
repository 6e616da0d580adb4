"""Regression on covariates, alone and beside a slide's score. All that it needs comes from the training bags."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct

from wsipipe.results import CLASS_TASKS, Cohort, Task, Value

# A slide's or a bag's values, by column
Covariates = Mapping[str, Value]

_PENALTY = 1.0  # on standardised numbers and on 0/1 indicators: enough to keep a rare category finite
_FAR_SDS = 8
_LEAST_PROBABILITY = 1e-12


class Coding(Struct, frozen=True):
    """How one covariate becomes numbers. A blank becomes `fill`: the median, or the commonest category."""

    name: str
    fill: float | str
    # Empty for a number
    categories: tuple[str, ...] = ()
    mean: float = 0
    sd: float = 1

    def filled(self, value: Value) -> float | str:
        """A category that training never saw counts as a blank."""
        return self.fill if value is None or (self.categories and value not in self.categories) else value

    def is_far(self, value: Value) -> bool:
        """Whether a number is so unlike those of training that it may be in another unit."""
        return isinstance(value, float) and abs(value - self.mean) > _FAR_SDS * self.sd

    def terms(self, values: Sequence[Value]) -> np.ndarray:
        """[rows, 1] for a standardised number, or [rows, categories] of 0 and 1."""
        filled = np.array([self.filled(value) for value in values])[:, None]
        return 1.0 * (filled == np.array(self.categories)) if self.categories else (filled - self.mean) / self.sd


class LinearRule(Struct, frozen=True):
    """Outputs are `terms @ weight.T + bias`: logits, a value or a risk."""

    weight: list[list[float]]
    bias: list[float]

    def scores(self, terms: np.ndarray) -> np.ndarray:
        """[rows, classes] of probabilities, or [rows, 1]."""
        from scipy.special import softmax

        outputs = terms @ np.transpose(self.weight) + self.bias
        return softmax(outputs, 1) if len(self.bias) > 1 else outputs


class CovariateModel(Struct, frozen=True):
    """One fold's regressions: on the covariates, and on those and the slide's score."""

    codings: list[Coding]
    on_covariates: LinearRule
    on_both: LinearRule

    def alone(self, rows: Sequence[Covariates]) -> np.ndarray:
        """Scores [rows, outputs] without the slide."""
        return self.on_covariates.scores(_terms(self.codings, rows))

    def with_slide(self, rows: Sequence[Covariates], slide_scores: np.ndarray) -> np.ndarray:
        """Scores [rows, outputs] from the covariates and the slides' own scores."""
        return self.on_both.scores(np.hstack([_slide_terms(slide_scores), _terms(self.codings, rows)]))


def covariates_of(cohort: Cohort, bags: Sequence[int]) -> list[dict[str, Value]]:
    """A row for each of these bags."""
    return [{name: values[cohort.bags[bag].name] for name, values in cohort.covariates.items()} for bag in bags]


def _coding(name: str, values: list[Value], is_number: bool) -> Coding:
    if is_number:
        numbers = np.array([value for value in values if value is not None] or [0], float)
        return Coding(name, float(np.median(numbers)), (), float(numbers.mean()), float(numbers.std()) or 1.0)
    counts = Counter(sorted(value for value in values if isinstance(value, str)) or [""])
    return Coding(name, counts.most_common(1)[0][0], tuple(counts))


def _terms(codings: Sequence[Coding], rows: Sequence[Covariates]) -> np.ndarray:
    return np.hstack([coding.terms([row[coding.name] for row in rows]) for coding in codings])


def _slide_terms(scores: np.ndarray) -> np.ndarray:
    if scores.shape[1] == 1:
        return scores
    logits = np.log(scores.clip(min=_LEAST_PROBABILITY))
    return logits - logits.mean(1, keepdims=True)


def _fit_rule(terms: np.ndarray, scales: np.ndarray, targets: np.ndarray, counts: np.ndarray, task: Task) -> LinearRule:
    from wsipipe.stats.linear import fit_centred  # scikit-learn is slow to import

    weight, bias = fit_centred((terms - terms.mean(0)) / scales, targets, task, _PENALTY, counts)
    weight = weight / scales
    if task in CLASS_TASKS:  # the fit weighed them equally
        bias = bias + np.log(np.bincount(targets) / len(targets))
    return LinearRule(weight.tolist(), (bias - weight @ terms.mean(0)).tolist())


def fit_covariate_model(
    cohort: Cohort, train: Sequence[int], targets: np.ndarray, slide_scores: np.ndarray
) -> CovariateModel:
    """`targets` and `slide_scores` have a row for each of `train`.

    The scores must come from networks that did not learn from those bags, or the slide would get too much weight.
    """
    rows, task = covariates_of(cohort, train), cohort.target.task
    codings = [
        _coding(name, [row[name] for row in rows], any(isinstance(value, float) for value in values.values()))
        for name, values in cohort.covariates.items()
    ]
    terms, of_slide = _terms(codings, rows), _slide_terms(slide_scores)
    _, patient, bags_of_patient = np.unique(
        [cohort.bags[bag].group for bag in train], return_inverse=True, return_counts=True
    )
    counts = 1 / bags_of_patient[patient]  # a patient's age is one observation, however many slides they have
    unscaled = np.ones(terms.shape[1])
    scales = np.append(np.where(of_slide.std(0) > 0, of_slide.std(0), 1), unscaled)
    return CovariateModel(
        codings,
        _fit_rule(terms, unscaled, targets, counts, task),
        _fit_rule(np.hstack([of_slide, terms]), scales, targets, counts, task),
    )
