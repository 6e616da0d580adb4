"""Cohorts, folds and their statistics as plain values: `cohort` makes them, `views` draws them, JSON stores them."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

Task = Literal["classification", "regression", "survival"]
Grouping = Literal["patient", "site", "split"]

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
}
MAIN_METRIC: dict[Task, str] = {"classification": "auc", "regression": "r2", "survival": "c_index"}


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


def decide(probabilities: Sequence[float] | np.ndarray, class_shares: Sequence[float] | np.ndarray) -> np.ndarray:
    """The class whose probability most exceeds its share of the training set. This maximises balanced accuracy."""
    return np.divide(probabilities, class_shares).argmax(-1)


def counted(count: int, noun: str) -> str:
    """Such as "1 slide" or "1,200 slides"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Target(Struct, frozen=True):
    """What to predict. For survival, `column` holds the time, and one of `event` and `censored` names a column."""

    task: Task = "classification"
    column: str = "label"
    event: str | None = None
    censored: str | None = None
    positive: str | None = None
    classes: tuple[str, ...] = ()  # filled in from the sheet when empty; of two classes, the second is positive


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

    @property
    def slide_ids(self) -> list[str]:
        """Those of every bag, in order."""
        return [slide_id for bag in self.bags for slide_id in bag.slide_ids]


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

    @property
    def is_unlike_training(self) -> bool:
        """Whether the bag lies so far from the training set that its score should not be trusted."""
        return self.novelty > 1


class Maps(NamedTuple):
    """What a model made of each patch of a bag."""

    attention: np.ndarray  # [N]: higher where the model looked more
    evidence: np.ndarray  # [N, classes or 1]: log-odds for each class, or the push on the value or risk

    def __repr__(self) -> str:
        return f"Maps(attention {list(self.attention.shape)}, evidence {list(self.evidence.shape)})"
