"""Cohorts, folds and their statistics as plain values: `cohort` makes them, `views` draws them, JSON stores them."""

import math
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

Task = Literal["classification", "ordinal", "regression", "survival"]
CLASS_TASKS = ("classification", "ordinal")
# A cell of a covariate: a number, a category, or a blank
Value = float | str | None
Grouping = Literal["patient", "site", "split"]

SYNTHETIC_PREFIX = "synthetic-"  # of the demo's slide ids
MAX_POINTS = 1000  # of a curve
MOST_PATIENTS_FOR_CUTOFF = 500  # of a fold's risk cut-off. Each costs a read of their slides.
INNER_FOLDS = 3  # of the cross-validation within a fold's training patients

METRIC_TITLES = {
    "auc": "AUC",
    "average_precision": "Average precision",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "f1": "F1",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "brier": "Brier score",
    "ece": "Calibration error",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R²",
    "pearson": "Pearson r",
    "spearman": "Spearman rho",
    "c_index": "C-index",
    "quadratic_kappa": "Quadratic kappa",
}
MAIN_METRIC: dict[Task, str] = {
    "classification": "auc",
    "ordinal": "quadratic_kappa",
    "regression": "r2",
    "survival": "c_index",
}


def format_number(value: float | None) -> str:
    """Three decimals, or none from 1,000 up."""
    if value is None:
        return "undefined"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z.3f}"


def format_p_value(value: float | None) -> str:
    """Such as "p = 0.012" or "p < 0.001"."""
    if value is None:
        return "p undefined"
    return "p < 0.001" if value < 0.001 else f"p = {value:.3f}"


def decide(probabilities: ArrayLike, class_shares: ArrayLike, task: Task = "classification") -> np.ndarray:
    """The class whose probability most exceeds its share of the training set. This maximises balanced accuracy.

    Of ordered classes it is the median of those ratios, which is seldom far off. Two classes' shares may have been
    replaced by (1 - threshold, threshold).
    """
    ratios = np.divide(probabilities, class_shares)
    if task != "ordinal":
        return ratios.argmax(-1)
    running = ratios.cumsum(-1)
    return (running < running[..., -1:] / 2).sum(-1)


def risk_group(patient_risk: float, cutoff: float | None) -> str:
    """Either "high" or "low". A model without a cut-off is split at 0, the risk of its typical training patient."""
    return "high" if patient_risk > (cutoff or 0) else "low"


def counted(count: int, noun: str) -> str:
    """Such as "1 slide" or "1,200 slides"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def natural_order(name: str) -> str:
    """A sort key that puts G2 before G10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


class Target(Struct, frozen=True):
    """What to predict. For survival, `column` holds the time, and one of `event` and `censored` names a column."""

    task: Task = "classification"
    column: str = "label"
    event: str | None = None
    censored: str | None = None
    positive: str | None = None
    classes: tuple[str, ...] = ()  # filled in from the sheet when empty; of two classes, the second is positive

    @property
    def is_binary(self) -> bool:
        """Whether there is a positive class, and a threshold for it."""
        return self.task == "classification" and len(self.classes) == 2


class LabelledBag(Struct, frozen=True):
    """One labelled example: a slide, or all the slides of a patient when they are pooled."""

    name: str
    slide_ids: tuple[str, ...]
    fingerprints: tuple[str, ...]
    case_id: str
    value: float  # class index, regression value or survival time
    event: bool = False
    site: str | None = None
    split: str | None = None
    case_is_assumed: bool = False  # no patient was given, so `case_id` is the slide's id
    group: int = 0  # shared by the bags of one patient, and by copies of one slide


class Exclusion(Struct, frozen=True):
    """A slide or a row of the sheet that is not in the cohort, and why."""

    name: str
    reason: str
    detail: str = ""


class CohortCount(NamedTuple):
    """The size of a cohort, or of its part with one class or outcome."""

    title: str
    slides: int
    patients: int
    sites: int


class Cohort(Struct, frozen=True):
    """The labelled bags of a study. With `pooled`, each bag is a patient."""

    sheet: str
    target: Target
    bags: tuple[LabelledBag, ...]
    exclusions: tuple[Exclusion, ...] = ()
    notes: tuple[str, ...] = ()
    pooled: bool = False
    # The case_id of each row that gave no bag, by the row's slide id. None if the sheet labels patients, not slides.
    spare_rows: dict[str, str] | None = {}
    # The headings that the user gave for "slide_id", "case_id" and "site"
    headings: dict[str, str] = {}
    # By column, and then by bag
    covariates: dict[str, dict[str, Value]] = {}
    subgroups: dict[str, dict[str, str]] = {}

    @property
    def slide_ids(self) -> list[str]:
        """Those of every bag, in order."""
        return [slide_id for bag in self.bags for slide_id in bag.slide_ids]

    @property
    def is_synthetic(self) -> bool:
        """Whether it has any of the demo's slides."""
        return any(bag.slide_ids[0].startswith(SYNTHETIC_PREFIX) for bag in self.bags)

    @property
    def counts(self) -> list[CohortCount]:
        """For each class or outcome, and last for all."""
        parts = [(name, [bag for bag in self.bags if bag.value == at]) for at, name in enumerate(self.target.classes)]
        if self.target.task == "survival":
            outcomes = (("Event", True), ("Censored", False))
            parts = [(name, [bag for bag in self.bags if bag.event == event]) for name, event in outcomes]
        return [
            CohortCount(
                title,
                slides=sum(len(bag.slide_ids) for bag in bags),
                patients=len({bag.case_id for bag in bags}),
                sites=len({bag.site for bag in bags if bag.site}),
            )
            for title, bags in (*parts, ("All", list(self.bags)))
        ]


class Fold(Struct, frozen=True):
    """Indices into `Cohort.bags`. Repeats count from 0, and so do folds unless the user numbered them."""

    repeat: int
    fold: int
    train: list[int]
    val: list[int]
    test: list[int]


class Plan(Struct, frozen=True):
    """The folds of all repeats, and what they keep whole."""

    folds: tuple[Fold, ...]
    grouped_by: Grouping
    description: str
    is_given: bool = False
    # The numbers of the folds whose validation set the user chose
    given_validation: tuple[int, ...] = ()


class EpochRecord(Struct, frozen=True, array_like=True):
    """Epochs count from 1 in each stage. A figure that is undefined or not finite is None."""

    stage: str
    epoch: int
    train_loss: float | None
    val_loss: float | None
    val_score: float | None


class Calibration(Struct, frozen=True):
    """Probabilities are softmax(scale * logits + bias). The class predicted is the one most above its share."""

    scale: float
    bias: tuple[float, ...]
    class_shares: tuple[float, ...]


class HeldOut(Struct, frozen=True):
    """What one model says of bags that it never saw: per bag, the class probabilities, or one value or risk."""

    bag_names: list[str]
    scores: list[list[float]]
    class_shares: tuple[float, ...] = ()
    repeat: int = 0
    fold: int = 0
    # The training patients' median risk. Older models have none, and a risk of 0 is their typical training patient.
    risk_cutoff: float | None = None


def mean_rule(folds: Sequence[HeldOut]) -> tuple[tuple[float, ...], float | None]:
    """The class shares and the risk cut-off that go with the mean of these folds' scores."""
    cutoffs = [fold.risk_cutoff for fold in folds if fold.risk_cutoff is not None]
    shares = np.mean([fold.class_shares for fold in folds], axis=0).tolist()
    return tuple(shares), float(np.mean(cutoffs)) if cutoffs else None


class Estimate(Struct, frozen=True):
    """A mean over `folds` folds, its 95% interval, and the standard deviation between them. None is undefined."""

    value: float | None
    low: float | None = None
    high: float | None = None
    sd: float | None = None
    folds: int = 0

    @property
    def interval(self) -> str:
        """Rounded outwards, so that a narrow interval is not shown as a point."""
        if self.low is None or self.high is None:
            return "undefined"
        low, high = math.floor(self.low * 1000 + 1e-9) / 1000, math.ceil(self.high * 1000 - 1e-9) / 1000
        return f"{format_number(low)} to {format_number(high)}"

    def __str__(self) -> str:
        remarks = []
        if self.low is not None:
            remarks.append(f"95% CI {self.interval}")
        if self.sd is not None:
            remarks.append(f"mean of {self.folds} folds, SD {format_number(self.sd)}")
        return format_number(self.value) + (f" ({'; '.join(remarks)})" if remarks else "")


class MetricSet(Struct, frozen=True):
    """Metrics by slide or by patient, as means over the folds."""

    count: int
    metrics: dict[str, Estimate]


class FoldMetrics(Struct, frozen=True):
    """Metrics of one fold, or their means over one repeat, whose `fold` is None."""

    repeat: int
    fold: int | None
    count: int
    metrics: dict[str, float | None]


class Curve(Struct, frozen=True):
    """Points to draw, with the edges of a 95% band if it has one."""

    name: str
    x: list[float]
    y: list[float]
    low: list[float] = []
    high: list[float] = []
    # The times at which patients were censored
    marks: list[float] = []

    @classmethod
    def thinned(cls, name: str, *series: np.ndarray, marks: Sequence[float] = ()) -> "Curve":
        """From x and y, and perhaps low and high: at most MAX_POINTS of them, to five digits."""
        kept = np.unique(np.linspace(0, len(series[0]) - 1, MAX_POINTS).astype(int))
        x, y, *band = ([float(f"{value:.5g}") for value in values[kept]] for values in series)
        low, high = band or ([], [])
        return cls(name, x, y, low, high, list(marks))


class AtRisk(Struct, frozen=True):
    """For each risk group, the patients who were still followed at each of the times."""

    times: list[float]
    counts: dict[str, list[int]]


class Mistake(Struct, frozen=True):
    """One of the worst predictions, in words."""

    name: str
    case_id: str
    label: str
    prediction: str
    size: float  # 1 - probability of the label, absolute error, or share of patients who lived longer at higher risk


class Details(Struct, frozen=True):
    """What the charts show. ROC and precision are means over all folds; the rest is from the first repeat."""

    mistakes: list[Mistake] = []
    roc: list[Curve] = []
    precision_recall: list[Curve] = []
    reliability: list[Curve] = []
    confusion: list[list[int]] = []  # [label][prediction]
    scatter: list[Curve] = []
    kaplan_meier: list[Curve] = []
    log_rank_p: float | None = None
    at_risk: AtRisk | None = None
    # All of them, of which `mistakes` are the worst
    mistake_count: int = 0


class Evaluation(Struct, frozen=True):
    """How a model did on bags that it never saw."""

    target: Target
    by_slide: MetricSet | None  # None when slides are pooled
    by_patient: MetricSet | None  # None when no patient's slides agree in label
    mixed_patients: int  # left out of `by_patient` because their slides differ in label
    by_fold: list[FoldMetrics]
    by_repeat: list[FoldMetrics]
    resamples: int
    details: Details
    notes: list[str] = []  # on folds that lack a class or an event

    @property
    def by_unit(self) -> dict[str, MetricSet]:
        """The metrics by "slide" and by "patient", as far as there are any."""
        named = {"slide": self.by_slide, "patient": self.by_patient}
        return {unit: metric_set for unit, metric_set in named.items() if metric_set}

    @property
    def by_bag(self) -> MetricSet:
        """The metrics of what the model scored: slides, or patients where their slides were pooled."""
        return next(iter(self.by_unit.values()))


class Comparison(Struct, frozen=True):
    """This model's main metric minus that of `other`, on the same folds."""

    other: str
    metric: str
    value: float | None
    other_value: float | None
    difference: Estimate
    p_value: float | None
    other_key: str = ""  # tells when `other` has been replaced


class ModelPart(Struct, frozen=True):
    """A held-out main metric, and the share of the model's output that this part gives."""

    name: str
    weight: float
    metric: str
    estimate: Estimate
    # The model's main metric minus this part's, where they differ
    difference: Estimate | None = None
    p_value: float | None = None


class SiteRow(Struct, frozen=True):
    """One site's labels, and the model's figures on its slides."""

    site: str
    patients: int
    labels: list[float]  # one for each of `SiteAudit.label_titles`
    metrics: dict[str, float | None]


class SiteAudit(Struct, frozen=True):
    """Whether a model could score well by recognising the site."""

    sentence: str
    confounded: bool
    label_titles: list[str]
    sites: list[SiteRow]
    label_from_site: float | None  # the task's main metric
    site_from_features: float | None  # balanced accuracy among `sites_compared` sites
    sites_compared: int


class Score(Struct, frozen=True):
    """A model's answer for one bag."""

    # The class probabilities, or one value or risk: the mean over `folds`
    scores: list[float]
    class_shares: tuple[float, ...]
    # The standard deviation between the folds, of the predicted class's probability. None for one fold.
    spread: float | None
    # The bag's distance from the training set, as a multiple of the threshold
    novelty: float
    folds: list[int]
    # For survival: a risk above it is high
    risk_cutoff: float | None = None
    # Where `scores` are from the slide and covariates together: those from "slide" and from "covariates" alone
    alone: dict[str, list[float]] = {}

    @property
    def is_unlike_training(self) -> bool:
        """Whether the bag lies so far from the training set that its score should not be trusted."""
        return self.novelty > 1


class Maps(NamedTuple):
    """What a model made of each patch of a bag."""

    attention: np.ndarray  # [N]: higher where the model looked more
    evidence: np.ndarray  # [N, classes or 1]: log-odds for each class, or the push on the value or risk

    def attention_shares(self) -> np.ndarray:
        """float64 [N]: each patch's weight in the pooling. They sum to 1."""
        weights = np.exp(self.attention.astype(float) - self.attention.max())
        return weights / weights.sum()

    def __repr__(self) -> str:
        return f"Maps(attention {list(self.attention.shape)}, evidence {list(self.evidence.shape)})"
