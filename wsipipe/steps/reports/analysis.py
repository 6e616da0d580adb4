"""Works out everything that is reported of a model's predictions for one cohort."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from wsipipe.findings import ARM_TITLES, CovariateFindings
from wsipipe.results import Cohort, Comparison, HeldOut, ModelPart, SiteAudit
from wsipipe.stats.comparison import Contender
from wsipipe.stats.covariates import Coding
from wsipipe.stats.evaluation import evaluate
from wsipipe.stats.hazards import hazard_ratios
from wsipipe.stats.site_audit import audit_sites
from wsipipe.stats.subgroups import evaluate_subgroups
from wsipipe.workspace.models import Metrics, ModelCard


class Tested(NamedTuple):
    """A cohort, and what a model said of it: in its own folds, or as one ensemble for an outside cohort."""

    cohort: Cohort
    held_out: Sequence[HeldOut]
    # With covariates: from "slide" and from "covariates" alone, and how each fold filled blanks
    alone: Mapping[str, Sequence[HeldOut]]
    codings: Mapping[int, Sequence[Coding]]
    linear: Sequence[HeldOut] = ()
    is_outside: bool = False
    slides_with_regions: int = 0
    # False where an exported model cannot tell whether it was trained on these patients
    is_held_out: bool = True

    @classmethod
    def in_own_folds(cls, card: ModelCard) -> "Tested":
        """From the card alone."""
        of_folds = zip(card.plan.folds, card.codings, strict=False)
        codings = {fold.fold: codings for fold, codings in of_folds if fold.repeat == 0}
        return cls(card.cohort, card.held_out, card.alone, codings, [one.linear for one in card.results if one.linear])


def analyse(
    tested: Tested, card: ModelCard, for_audit: np.ndarray | SiteAudit | None, comparisons: Sequence[Comparison]
) -> Metrics:
    """`for_audit` is the bags' mean features, or an earlier audit that was made from them."""
    cohort, held_out = tested.cohort, tested.held_out
    audit = audit_sites(cohort, held_out, for_audit if isinstance(for_audit, np.ndarray) else None)
    if audit and isinstance(for_audit, SiteAudit):
        audit = replace(audit, site_from_features=for_audit.site_from_features, sites_compared=for_audit.sites_compared)
    of_slide = tested.alone.get("slide", held_out)
    evaluation, is_survival = evaluate(cohort, held_out), cohort.target.task == "survival"
    # A death is one event, however many slides the patient has.
    by_patients = cohort.pooled or (is_survival and evaluation.by_patient is not None)
    return Metrics(
        splits=None if tested.is_outside else card.plan.description,
        evaluation=evaluation,
        site_audit=audit,
        comparisons=list(comparisons),
        parts=_parts(cohort, of_slide, tested.linear) if tested.linear else [],
        covariates=_covariate_findings(tested, by_patients) if tested.alone else None,
        subgroups=evaluate_subgroups(cohort, held_out),
        hazard_ratios=hazard_ratios(cohort, held_out, of_slide, tested.codings) if is_survival else [],
    )


def _parts(cohort: Cohort, of_network: Sequence[HeldOut], of_linear: Sequence[HeldOut]) -> list[ModelPart]:
    """The network, which gives all of the slide's score, and the linear model beside it."""
    network, linear = Contender("network", cohort, of_network), Contender("linear", cohort, of_linear)
    paired = network.minus(linear)
    return [
        ModelPart("network", 1, paired.metric, network.estimate),
        ModelPart("linear", 0, paired.metric, linear.estimate, paired.difference, paired.p_value),
    ]


def _covariate_findings(tested: Tested, by_patients: bool) -> CovariateFindings:
    cohort, arms = tested.cohort, {**tested.alone, "both": tested.held_out}
    slide, covariates, both = (Contender(arm, cohort, arms[arm], by_patients=by_patients) for arm in ARM_TITLES)
    return CovariateFindings(
        metric=both.metric,
        unit="patient" if by_patients else "slide",
        estimates={arm.name: arm.estimate for arm in (slide, covariates, both)},
        differences={"both": [both.minus(covariates), both.minus(slide)], "slide": [slide.minus(covariates)]},
        blanks={name: list(values.values()).count(None) for name, values in cohort.covariates.items()},
    )
