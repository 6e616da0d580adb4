"""What is found beside a model's own figures: with covariates, in subgroups, and for survival."""

from typing import Literal

from msgspec import Struct

from wsipipe.results import Comparison, Estimate, MetricSet

# What a model with covariates is scored from
ARM_TITLES = {"slide": "The slide alone", "covariates": "The covariates alone", "both": "Both together"}
HIGH_AGAINST_LOW, PER_SD = "high against low risk", "per SD of risk"


class CovariateFindings(Struct, frozen=True):
    """The main metric from the slide, the covariates and both, on the same folds."""

    metric: str
    unit: Literal["slide", "patient"]
    estimates: dict[str, Estimate]
    # By the arm that the `other` is subtracted from
    differences: dict[str, list[Comparison]]
    # The number of bags for which each covariate was filled in
    blanks: dict[str, int]


class Subgroup(Struct, frozen=True):
    """The held-out figures of the bags that have one value in a column."""

    column: str
    value: str
    patients: int
    # The patients who have an event, or a slide of the positive one of two classes
    positive_patients: int | None
    result: MetricSet


class HazardRatio(Struct, frozen=True):
    """One term of a Cox model over held-out patients, with Wald's interval and test."""

    # Whose term it is. Without covariates, there is only the model's risk.
    source: Literal["model", "slide", "covariate"]
    contrast: str
    is_adjusted: bool
    ratio: Estimate
    p_value: float | None
    patients: int
    events: int
