"""A few plain lines for the terminal."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from wsipipe.findings import ARM_TITLES, HIGH_AGAINST_LOW, CovariateFindings, HazardRatio, Subgroup
from wsipipe.results import (
    MAIN_METRIC,
    METRIC_TITLES,
    Cohort,
    Comparison,
    Evaluation,
    ModelPart,
    SiteAudit,
    Target,
    Value,
    counted,
    format_number,
    format_p_value,
)
from wsipipe.views.exhibits.digits import estimate_text

_NAMES_SHOWN = 5
_SUBGROUPS_SHOWN = 12


def task_title(target: Target) -> str:
    """Such as "Classification of label"."""
    lead = {"survival": "Survival, from", "ordinal": "Ordinal classification of"}
    return f"{lead.get(target.task, f'{target.task.capitalize()} of')} {target.column}"


def cohort_lines(cohort: Cohort) -> list[str]:
    """Who is in, who is out and why."""
    target, bags = cohort.target, cohort.bags
    slides, patients = len(cohort.slide_ids), len({bag.case_id for bag in bags})
    line = f"{counted(slides, 'slide')} of {counted(patients, 'patient')}"
    if target.classes:
        counts = Counter(target.classes[int(bag.value)] for bag in bags for _ in bag.slide_ids)
        line += ": " + ", ".join(f"{name} ({counts[name]:,})" for name in target.classes)
        line += f"; the positive class is {target.classes[1]}" if target.is_binary else ""
    elif target.task == "survival":
        line += f", {len({bag.case_id for bag in bags if bag.event}):,} with an event"
    read_as = [_covariate_kind(name, values.values()) for name, values in cohort.covariates.items()]
    return [line, *exclusion_lines(cohort), *cohort.notes, *[f"Covariates: {', '.join(read_as)}"] * bool(read_as)]


def _covariate_kind(name: str, values: Iterable[Value]) -> str:
    categories = sorted({value for value in values if isinstance(value, str)})
    listed = ", ".join(categories) if len(categories) <= _NAMES_SHOWN else f"{len(categories)} categories"
    return f"{name} ({listed or 'a number'})"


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
    metric = MAIN_METRIC[evaluation.target.task]
    return f"{METRIC_TITLES[metric]} {evaluation.by_bag.metrics[metric]}"


def summary_lines(evaluation: Evaluation, is_held_out: bool = True) -> list[str]:
    """The leading metrics, by slide and, where that differs, by patient."""
    lines = []
    for unit, metric_set in evaluation.by_unit.items():
        if unit == "patient" and metric_set == evaluation.by_slide:
            continue
        (main, value), *others = list(metric_set.metrics.items())[:4]
        rest = "".join(f", {METRIC_TITLES[name]} {format_number(other.value)}" for name, other in others)
        tested = "Held out" if is_held_out else "Not known to be new to the model"
        lines.append(f"{tested}, {counted(metric_set.count, unit)}: {METRIC_TITLES[main]} {value}{rest}")
    if evaluation.details.kaplan_meier:
        lines.append(f"High against low risk: log-rank {format_p_value(evaluation.details.log_rank_p)}")
    return lines + evaluation.notes


def site_lines(audit: SiteAudit | None) -> list[str]:
    """The site audit's verdict."""
    return [f"{'Warning' if audit.confounded else 'Sites'}: {audit.sentence}"] if audit else []


def comparison_lines(parts: Sequence[ModelPart], comparisons: Sequence[Comparison]) -> list[str]:
    """A line for each paired test."""
    lines = [
        f"A linear model on mean features gets {METRIC_TITLES[part.metric]} {format_number(part.estimate.value)}. "
        f"The network's lead is {part.difference}, {format_p_value(part.p_value)}"
        for part in parts
        if part.difference
    ]
    return lines + [
        f"Against {paired.other}: {METRIC_TITLES[paired.metric]} differs by {paired.difference}, "
        f"{format_p_value(paired.p_value)}"
        for paired in comparisons
    ]


def covariate_lines(findings: CovariateFindings | None) -> list[str]:
    """The three arms, and what the slide adds to the covariates."""
    if not findings:
        return []
    arms = ", ".join(f"{ARM_TITLES[arm].lower()} {format_number(one.value)}" for arm, one in findings.estimates.items())
    added = findings.differences["both"][0]
    return [
        f"{METRIC_TITLES[findings.metric]} by {findings.unit} from {arms}",
        f"To the covariates, the slide adds {estimate_text(added.difference)}, {format_p_value(added.p_value)}",
    ]


def hazard_title(hazard: HazardRatio, has_covariates: bool) -> str:
    """Such as "Slide, per SD of risk, adjusted"."""
    if hazard.source == "covariate":
        return f"{hazard.contrast}, adjusted"
    if not has_covariates:
        return hazard.contrast[0].upper() + hazard.contrast[1:]
    source = "Both together" if hazard.source == "model" else "Slide"
    return f"{source}, {hazard.contrast}{', adjusted' if hazard.is_adjusted else ''}"


def hazard_lines(hazards: Sequence[HazardRatio]) -> list[str]:
    """Those of the risk groups."""
    has_covariates = any(one.is_adjusted for one in hazards)
    return [
        f"{hazard_title(one, has_covariates)}: hazard ratio {estimate_text(one.ratio)}, {format_p_value(one.p_value)}"
        for one in hazards
        if one.contrast == HIGH_AGAINST_LOW and one.ratio.value
    ]


def subgroup_lines(subgroups: Sequence[Subgroup]) -> list[str]:
    """The main metric in each of the first few."""
    lines = []
    for one in subgroups[:_SUBGROUPS_SHOWN]:
        metric, estimate = next(iter(one.result.metrics.items()))
        figure = "undefined" if estimate.value is None else estimate_text(estimate)
        lines.append(f"{one.column} {one.value}, {counted(one.patients, 'patient')}: {METRIC_TITLES[metric]} {figure}")
    more = len(subgroups) - _SUBGROUPS_SHOWN
    return lines + [f"The report has {more:,} more subgroups."] * (more > 0)
