"""Survival by patient, as journals report it: Kaplan-Meier curves, numbers at risk and hazard ratios.

Tests are stratified by fold. Each fold's risks have a level of their own, and its sites a hazard of their own, so
across folds the two would be associated by accident.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Literal

import numpy as np

from wsipipe.findings import HIGH_AGAINST_LOW, PER_SD, HazardRatio
from wsipipe.results import AtRisk, Cohort, Curve, Estimate, HeldOut, counted
from wsipipe.stats.covariates import Coding
from wsipipe.stats.cox import fit_cox
from wsipipe.stats.intervals import CROSS_VALIDATED_VARIANCE, TAIL
from wsipipe.stats.scored_rows import ScoredRows, by_patient, by_repeat

_Term = tuple[Literal["model", "slide", "covariate"], str]

_MOST_TIMES = 7
_MOST_CENSORING_MARKS = 300
_LARGEST_LOG = 700


def risk_groups(patients: ScoredRows) -> dict[str, ScoredRows]:
    """Low and high risk, as far as there is anyone in them."""
    masks = {"Low risk": ~patients.is_high_risk, "High risk": patients.is_high_risk}
    return {name: patients[mask] for name, mask in masks.items() if mask.any()}


def kaplan_meier(name: str, patients: ScoredRows) -> Curve:
    """With a log-log band, and marks where patients were censored."""
    from scipy import stats  # slow to import, and only survival needs it

    survival = stats.ecdf(stats.CensoredData.right_censored(patients.value, ~patients.event)).sf
    times, surviving = np.append(0, survival.quantiles), np.append(1, survival.probabilities)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # no interval at 0% or 100%
        interval = survival.confidence_interval(method="log-log")
    band = np.array([np.append(1, bound.probabilities) for bound in (interval.low, interval.high)])
    title = f"{name}: {counted(len(patients), 'patient')}, {counted(int(patients.event.sum()), 'event')}"
    censored = np.unique(patients.value[~patients.event])
    marks = censored.tolist() if len(censored) <= _MOST_CENSORING_MARKS else []
    return Curve.thinned(title, times, surviving, *np.where(np.isnan(band), surviving, band), marks=marks)


def log_rank_p(patients: ScoredRows) -> float | None:
    """Of high against low risk. None unless some fold has both groups at risk at an event."""
    by_fold = [_excess_events(patients[members]) for members in patients.fold_members()]
    excess, variance = np.sum(by_fold, axis=0)
    return _p_value(excess / math.sqrt(variance * _variance_factor(patients))) if variance > 0 else None


def _excess_events(patients: ScoredRows) -> tuple[float, float]:
    """The high-risk group's events less those expected of it, and the variance of that by chance."""
    times, events = np.unique(patients.value[patients.event], return_counts=True)

    def at_risk(follow_up: np.ndarray) -> np.ndarray:
        return len(follow_up) - np.searchsorted(np.sort(follow_up), times)

    everyone = at_risk(patients.value)
    high_share = at_risk(patients.value[patients.is_high_risk]) / everyone
    for_ties = (everyone - events) / np.maximum(everyone - 1, 1)
    excess = (patients.event & patients.is_high_risk).sum() - events @ high_share
    return excess, events @ (high_share * (1 - high_share) * for_ties)


def _variance_factor(patients: ScoredRows) -> float:
    """How much more than usual a test of these risks varies, if they say nothing."""
    return CROSS_VALIDATED_VARIANCE if len(patients.fold_members()) > 1 else 1


def _p_value(z: float) -> float:
    return math.erfc(abs(z) / math.sqrt(2))


def numbers_at_risk(groups: Mapping[str, ScoredRows]) -> AtRisk:
    """At a few round times."""
    longest = max(float(group.value.max()) for group in groups.values()) or 1
    power = 10.0 ** math.floor(math.log10(longest / _MOST_TIMES))
    step = next(multiple * power for multiple in (1, 2, 5, 10) if longest / (multiple * power) < _MOST_TIMES)
    times = [float(f"{index * step:.6g}") for index in range(int(longest / step) + 1)]
    return AtRisk(times, {name: [int((group.value >= time).sum()) for time in times] for name, group in groups.items()})


def hazard_ratios(
    cohort: Cohort,
    held_out: Sequence[HeldOut],
    slide_alone: Sequence[HeldOut] = (),
    codings: Mapping[int, Sequence[Coding]] | None = None,
) -> list[HazardRatio]:
    """Of the first repeat. With covariates, it is the slide's own risk that is adjusted for them.

    `codings` are by fold, so that a blank is filled as its fold's training patients had it.
    """
    patients = _patients(cohort, held_out)
    if not patients.event.any():
        return []
    ratios = [_fit(patients, {("model", name): term})[0] for name, term in _risk_terms(patients).items()]
    if not codings:
        return ratios
    patients = _patients(cohort, slide_alone)
    of_covariates, adjusted = _covariate_terms(cohort, patients, codings), []
    for name, term in _risk_terms(patients).items():
        of_slide: dict[_Term, np.ndarray] = {("slide", name): term}
        adjusted = _fit(patients, of_slide | of_covariates, is_adjusted=True)
        ratios += [*_fit(patients, of_slide), adjusted[0]]
    return ratios + adjusted[1:]


def _patients(cohort: Cohort, held_out: Sequence[HeldOut]) -> ScoredRows:
    return by_patient(cohort, by_repeat(cohort, held_out)[0].once_each())[0]


def _risk_terms(patients: ScoredRows) -> dict[str, np.ndarray]:
    risk = patients.scores[:, 0]
    return {HIGH_AGAINST_LOW: 1.0 * patients.is_high_risk, PER_SD: risk / ((len(risk) > 1 and risk.std(ddof=1)) or 1)}


def _covariate_terms(
    cohort: Cohort, patients: ScoredRows, codings: Mapping[int, Sequence[Coding]]
) -> dict[_Term, np.ndarray]:
    """A number as it is, and each category against the commonest."""
    terms: dict[_Term, np.ndarray] = {}
    for position, (name, by_bag) in enumerate(cohort.covariates.items()):
        given = (by_bag[cohort.bags[bag].name] for bag in patients.bag)
        fills = (codings[fold][position].fill for fold in patients.fold)
        values = np.array([fill if value is None else value for value, fill in zip(given, fills, strict=True)])
        if values.dtype.kind == "f":
            terms["covariate", f"{name}, per unit"] = values
            continue
        categories, counts = np.unique(values, return_counts=True)
        reference = categories[counts.argmax()]
        for category in categories[categories != reference]:
            terms["covariate", f"{name}, {category} against {reference}"] = 1.0 * (values == category)
    return terms


def _fit(patients: ScoredRows, terms: Mapping[_Term, np.ndarray], *, is_adjusted: bool = False) -> list[HazardRatio]:
    fit = fit_cox(np.column_stack(list(terms.values())), patients.value, patients.event, patients.fold_members())
    ratios, events = [], int(patients.event.sum())
    for (source, contrast), coefficient, error in zip(terms, *fit, strict=True):
        variance_factor = 1 if source == "covariate" else _variance_factor(patients)
        ratio, p_value = _ratio(coefficient, error, variance_factor)
        ratios.append(HazardRatio(source, contrast, is_adjusted, ratio, p_value, len(patients), events))
    return ratios


def _ratio(coefficient: float, error: float, variance_factor: float) -> tuple[Estimate, float | None]:
    """Wald's interval and p-value. The interval is extended to 1 where the p-value does not rule that out."""
    reach = -NormalDist().inv_cdf(TAIL) * error
    if not abs(coefficient) + reach < _LARGEST_LOG:
        return Estimate(None), None
    low, high = math.exp(coefficient - reach), math.exp(coefficient + reach)
    p_value = _p_value(coefficient / (error * math.sqrt(variance_factor)))
    if p_value >= 2 * TAIL:
        low, high = min(low, 1.0), max(high, 1.0)
    return Estimate(math.exp(coefficient), low, high), p_value
