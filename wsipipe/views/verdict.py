"""A model's answer for one slide, in words."""

from collections.abc import Sequence
from typing import NamedTuple

from wsipipe.results import LabelledBag, Score, Target, decide, format_number, risk_group

BASES = {
    "held out": "scored by the fold that held this patient out",
    "new": "a new patient, scored by all folds",
    "trained on": "the model trained on this patient",
    "unknown": "scored by an exported model",
}
SYNTHETIC_WARNING = (
    "These slides are synthetic. The figures show that the pipeline runs, and say nothing about real tissue."
)
UNKNOWN_TRAINING_SET = (
    "An exported model does not know whom it was trained on. If any of these patients were, their scores flatter it."
)


class Standing(NamedTuple):
    """A slide's prediction beside its label, in words. It is empty for a slide that has no prediction."""

    slide_id: str
    prediction: str = ""
    label: str = ""
    wrong: bool = False
    unlike_training: bool = False
    # How far off it is: 0 for the right class, and None without a label
    error: float | None = None
    # How unsure the model is
    doubt: float = 0

    @property
    def urgency(self) -> tuple[bool, float, float, str]:
        """Sorts the largest errors first, then the least sure, and last those without a prediction."""
        return not self.prediction, -(self.error or 0), -self.doubt, self.slide_id


def verdict(target: Target, scores: Sequence[float], class_shares: Sequence[float]) -> str:
    """Such as "tumor (p = 0.981)" or "risk 0.310"."""
    if target.classes:
        index = int(decide(scores, class_shares, target.task))
        return f"{target.classes[index]} (p = {scores[index]:.3f})"
    return f"{'risk' if target.task == 'survival' else target.column} {format_number(scores[0])}"


def score_details(target: Target, score: Score, patient_risk: float | None = None) -> list[str]:
    """Every class's probability, and the rule that turned the score into a call.

    `patient_risk` is the mean risk of the patient's slides, where that may differ from this slide's.
    """
    if target.task == "survival":
        risk = score.scores[0] if patient_risk is None else patient_risk
        by_patient = f", by the patient's mean of {format_number(risk)}" if risk != score.scores[0] else ""
        return [
            f"{risk_group(risk, score.risk_cutoff).capitalize()} risk{by_patient}",
            f"Threshold: high above {format_number(score.risk_cutoff or 0)}",
        ]
    if not target.classes:
        return [] if score.spread is None else [f"The folds differ by an SD of {format_number(score.spread)}"]

    def by_class(values: Sequence[float]) -> str:
        return ", ".join(f"{name} {value:.3f}" for name, value in zip(target.classes, values, strict=True))

    if target.is_binary:
        rule = f"Threshold: {target.classes[1]} above {score.class_shares[1]:.3f}"
    else:
        rule = f"Thresholds, which each probability is divided by: {by_class(score.class_shares)}"
    return [f"Probabilities: {by_class(score.scores)}", rule]


def label_text(target: Target, bag: LabelledBag | None) -> str:
    """The bag's class, value or outcome. Empty without a bag."""
    if bag is None:
        return ""
    if target.task == "survival":
        return f"{'event' if bag.event else 'censored'} at {bag.value:g}"
    return target.classes[int(bag.value)] if target.classes else f"{bag.value:g}"


def evidence_names(target: Target) -> list[str]:
    """What each column of the evidence speaks for."""
    return list(target.classes) or ["higher risk" if target.task == "survival" else f"higher {target.column}"]
