"""A few plain lines for the terminal."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from wsipipe.results import (
    MAIN_METRIC,
    METRIC_TITLES,
    Cohort,
    Comparison,
    Evaluation,
    ModelPart,
    SiteAudit,
    counted,
    format_number,
    format_p_value,
)

_NAMES_SHOWN = 5


def cohort_lines(cohort: Cohort) -> list[str]:
    """Who is in, who is out and why."""
    target, bags = cohort.target, cohort.bags
    slides, patients = len(cohort.slide_ids), len({bag.case_id for bag in bags})
    line = f"{counted(slides, 'slide')} of {counted(patients, 'patient')}"
    if target.classes:
        counts = Counter(target.classes[int(bag.value)] for bag in bags for _ in bag.slide_ids)
        line += ": " + ", ".join(f"{name} ({counts[name]:,})" for name in target.classes)
        line += f"; the positive class is {target.classes[1]}" if len(target.classes) == 2 else ""
    elif target.task == "survival":
        line += f", {len({bag.case_id for bag in bags if bag.event}):,} with an event"
    return [line, *exclusion_lines(cohort), *cohort.notes]


def exclusion_lines(cohort: Cohort) -> list[str]:
    """A line for each reason, with the first few names."""
    names_by_reason = defaultdict(list)
    for left in cohort.exclusions:
        names_by_reason[left.reason].append(f"{left.name} ({left.detail})" if left.detail else left.name)
    lines = []
    for reason, names in names_by_reason.items():
        more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"Left out {len(names):,}, {reason}: {', '.join(names[:_NAMES_SHOWN])}{more}")
    return lines


def main_figure(evaluation: Evaluation) -> str:
    """The task's main metric with its interval: by slide, or by patient where slides were pooled."""
    metric, metric_set = MAIN_METRIC[evaluation.target.task], next(iter(evaluation.by_unit.values()))
    return f"{METRIC_TITLES[metric]} {metric_set.metrics[metric]}"


def summary_lines(evaluation: Evaluation) -> list[str]:
    """The leading metrics, by slide and, where that differs, by patient."""
    lines = []
    for unit, metric_set in evaluation.by_unit.items():
        if unit == "patient" and metric_set == evaluation.by_slide:
            continue
        (main, value), *others = list(metric_set.metrics.items())[:4]
        rest = "".join(f", {METRIC_TITLES[name]} {format_number(other.value)}" for name, other in others)
        lines.append(f"Held out, {counted(metric_set.count, unit)}: {METRIC_TITLES[main]} {value}{rest}")
    if evaluation.details.kaplan_meier:
        lines.append(f"High against low risk: log-rank {format_p_value(evaluation.details.log_rank_p)}")
    return lines + evaluation.notes


def finding_lines(
    audit: SiteAudit | None, comparisons: Sequence[Comparison], parts: Sequence[ModelPart] = ()
) -> list[str]:
    """The site audit's verdict, and a line for each paired test."""
    lines = [f"{'Warning' if audit.confounded else 'Sites'}: {audit.sentence}"] if audit else []
    lines += [
        f"A linear model on mean features gets {METRIC_TITLES[part.metric]} {format_number(part.estimate.value)}. "
        f"This model's lead is {part.difference}, {format_p_value(part.p_value)}"
        for part in parts
        if part.difference
    ]
    return lines + [
        f"Against {paired.other}: {METRIC_TITLES[paired.metric]} differs by {paired.difference}, "
        f"{format_p_value(paired.p_value)}"
        for paired in comparisons
    ]
