"""A model's answer for one slide, in words."""

from collections.abc import Sequence

from wsipipe.results import LabelledBag, Target, decide, format_number

BASES = {
    "held out": "scored by the fold that held this patient out",
    "new": "a new patient, scored by all folds",
    "trained on": "the model trained on this patient",
}
UNKNOWN_TRAINING_SET = (
    "An exported model does not know whom it was trained on. If any of these patients were, their scores flatter it."
)


def verdict(target: Target, scores: Sequence[float], class_shares: Sequence[float]) -> str:
    """Such as "tumor (p = 0.981)" or "risk 0.310"."""
    if target.classes:
        index = int(decide(scores, class_shares, target.task))
        return f"{target.classes[index]} (p = {scores[index]:.3f})"
    return f"{'risk' if target.task == 'survival' else target.column} {format_number(scores[0])}"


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
