"""All that a report is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from wsipipe.findings import CovariateFindings, HazardRatio, Subgroup
from wsipipe.results import (
    MAIN_METRIC,
    Cohort,
    CohortCount,
    Comparison,
    EpochRecord,
    Evaluation,
    HeldOut,
    ModelPart,
    Plan,
    SiteAudit,
    Target,
)


@dataclass(frozen=True)
class Report:
    """Of a training run or, without a `plan`, of a labelled prediction."""

    name: str
    cohort: Cohort
    held_out: Sequence[HeldOut]
    evaluation: Evaluation
    plan: Plan | None = None
    audit: SiteAudit | None = None
    parts: Sequence[ModelPart] = ()
    comparisons: Sequence[Comparison] = ()
    covariates: CovariateFindings | None = None
    subgroups: Sequence[Subgroup] = ()
    hazard_ratios: Sequence[HazardRatio] = ()
    # A list of epochs for each fold, and the number of folds that have detectors
    histories: Sequence[Sequence[EpochRecord]] = ()
    guided_folds: int = 0
    specificity: float | None = None
    # For a labelled prediction
    training_counts: Sequence[CohortCount] = ()
    warnings: Sequence[str] = ()
    # Paragraphs, the sentence on how a class or a risk group is chosen, and every stored setting
    methods: Sequence[str] = ()
    decision_rule: str = ""
    settings: Mapping[str, str] = field(default_factory=dict)

    @property
    def target(self) -> Target:
        """What was predicted."""
        return self.cohort.target

    @property
    def metric(self) -> str:
        """The main one."""
        return MAIN_METRIC[self.target.task]

    @property
    def unit(self) -> str:
        """What a bag is."""
        return "patient" if self.cohort.pooled else "slide"

    @property
    def is_repeated(self) -> bool:
        """Whether the cross-validation was run several times."""
        return len(self.evaluation.by_repeat) > 1
