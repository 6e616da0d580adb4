"""The report's tables. One without rows is not shown."""

from collections import Counter
from collections.abc import Sequence

from wsipipe.findings import ARM_TITLES, CovariateFindings
from wsipipe.results import METRIC_TITLES, CohortCount, SiteAudit, counted
from wsipipe.views.exhibits.table import Entry, Table
from wsipipe.views.reports.contents import Report
from wsipipe.views.summary import hazard_title
from wsipipe.views.tables import exclusion_rows

_EXCLUSIONS_SHOWN = 30
_SUBGROUP_METRICS = {
    "classification": ("auc", "sensitivity", "specificity"),
    "ordinal": ("quadratic_kappa", "accuracy"),
    "regression": ("r2", "mae"),
    "survival": ("c_index",),
}
_MISTAKE_SIZES = {
    "classification": ("Probability against the label", ""),
    "ordinal": ("Size", "The size is the probability against the label, plus 1 for each class that was skipped."),
    "regression": ("Absolute error", ""),
    "survival": ("Share misranked", "That is the share of the fold's patients who outlived this one at a higher risk."),
}
_NOT_CORRECTED = (
    "The tests cover the choice of patients and the differences between folds, and are not corrected for their number."
)


def metrics_table(report: Report) -> Table:
    """Every metric, by slide and by patient."""
    evaluation = report.evaluation
    rows: dict[str, dict[str, Entry]] = {}
    titles, is_mean = {"metric": ""}, len(evaluation.by_fold) > 1
    for unit, metric_set in evaluation.by_unit.items():
        titles |= {f"by_{unit}": counted(metric_set.count, unit), f"sd_by_{unit}": "SD of folds"}
        for metric, estimate in metric_set.metrics.items():
            row = rows.setdefault(metric, {"metric": METRIC_TITLES[metric]})
            row |= {f"by_{unit}": estimate} | ({f"sd_by_{unit}": estimate.sd} if is_mean else {})
    notes = []
    if mixed := evaluation.mixed_patients:
        notes.append(f"The figures by patient leave out {counted(mixed, 'patient')} whose slides differ in label.")
    if report.is_repeated:
        notes.append(
            f"Metrics, ROC and precision are means over the folds of {len(evaluation.by_repeat)} repeats. "
            "The other figures, counts and errors show the first repeat."
        )
    subject = "Held-out metrics" if report.plan else "Metrics"
    title = f"{subject}{': means of the folds' if is_mean else ''}, with 95% intervals"
    return Table("metrics", title, list(rows.values()), " ".join(notes), titles)


def confusion_table(report: Report) -> Table:
    """Labels down, predictions across."""
    columns = {f"predicted_{name}": f"Predicted {name}" for name in report.target.classes}
    rows: list[dict[str, Entry]] = [
        {"label": name, **dict(zip(columns, counts, strict=True))}
        for name, counts in zip(report.target.classes, report.evaluation.details.confusion, strict=False)
    ]
    title = f"Confusion matrix, by {report.unit}"
    return Table("confusion", title, rows, "Percentages are of each row.", columns, is_shaded=True)


def thresholds_table(report: Report) -> Table:
    """What each fold's predictions were decided by."""
    target, titles = report.target, dict[str, str]()
    if target.is_binary:
        titles["threshold"] = f"Called {target.classes[1]} above a probability of"
    elif target.classes:
        titles = {f"share_{name}": f"Share of {name}" for name in target.classes}
    elif target.task == "survival":
        titles["risk_cutoff"] = "High risk is above"
    rows = []
    for part in report.held_out if titles else ():
        values = (part.class_shares[1:] if target.is_binary else part.class_shares) or [part.risk_cutoff or 0.0]
        position = _position(report, part.repeat, part.fold) if report.plan else {"fold": "All folds together"}
        rows.append(position | dict(zip(titles, values, strict=True)))
    return Table("thresholds", "Thresholds", rows, report.decision_rule, titles, is_exact=True)


def _position(report: Report, repeat: int, fold: int | None) -> dict[str, Entry]:
    of_fold: dict[str, Entry] = {"fold": "mean" if fold is None else str(fold)}
    return {"repeat": str(repeat), **of_fold} if report.is_repeated else of_fold


def at_risk_table(report: Report) -> Table:
    """The numbers under the Kaplan-Meier curves."""
    at_risk = report.evaluation.details.at_risk
    titles = {f"at_{time:g}": f"At {time:g}" for time in at_risk.times} if at_risk else {}
    rows: list[dict[str, Entry]] = [
        {"group": name, **dict(zip(titles, counts, strict=True))}
        for name, counts in (at_risk.counts if at_risk else {}).items()
    ]
    return Table("at_risk", "Patients at risk", rows, titles=titles)


def hazard_table(report: Report) -> Table:
    """Each Cox term."""
    rows: list[dict[str, Entry]] = [
        {
            "term": hazard_title(one, bool(report.covariates)),
            "hazard_ratio": one.ratio,
            "p_value": one.p_value,
            "patients": one.patients,
            "events": one.events,
        }
        for one in report.hazard_ratios
    ]
    note = "Cox regression on each tested patient's risk. A dash marks a ratio that these patients cannot estimate."
    if len(report.held_out) > 1:
        note += (
            " The regression is stratified by fold. The risk's p-values allow for folds that train on each other's "
            "patients, and its interval is extended to 1 where the p-value is not significant."
        )
    if report.covariates:
        note += (
            f" The slide's own risk is adjusted for {', '.join(report.cohort.covariates)}, and each covariate for the "
            "others and for that risk per SD."
        )
    return Table("hazard_ratios", "Hazard ratios, with 95% intervals", rows, note)


def covariate_tables(findings: CovariateFindings, unit: str) -> list[Table]:
    """The three arms, and their differences."""
    arms: list[dict[str, Entry]] = [
        {"scored_from": ARM_TITLES[arm], findings.metric: estimate} for arm, estimate in findings.estimates.items()
    ]
    differences: list[dict[str, Entry]] = [
        {
            "comparison": f"{ARM_TITLES[arm]}, less {ARM_TITLES[paired.other].lower()}",
            "difference": paired.difference,
            "p_value": paired.p_value,
        }
        for arm, comparisons in findings.differences.items()
        for paired in comparisons
    ]
    blanks = ", ".join(f"{name} for {counted(count, unit)}" for name, count in findings.blanks.items() if count)
    note = f"Blanks were filled from the training patients: {blanks}." if blanks else "No value was blank."
    title = f"Paired differences in {METRIC_TITLES[findings.metric]}"
    return [
        Table("covariates", f"By {findings.unit}, with 95% intervals", arms, note),
        Table("covariate_differences", title, differences, _NOT_CORRECTED),
    ]


def subgroup_table(report: Report) -> Table:
    """The leading metrics of each subgroup."""
    rows: list[dict[str, Entry]] = [
        {
            "column": one.column,
            "value": one.value,
            "patients": one.patients,
            **({} if one.positive_patients is None else {"positive_patients": one.positive_patients}),
            **{metric: one.result.metrics[metric] for metric in _SUBGROUP_METRICS[report.target.task]},
            "folds": one.result.metrics[report.metric].folds,
        }
        for one in report.subgroups
    ]
    titles = {"positive_patients": f"With {report.target.classes[-1] if report.target.classes else 'an event'}"}
    note = (
        f"Figures are by {report.unit}, with the whole cohort's models and thresholds. Folds counts those that "
        f"define the subgroup's {METRIC_TITLES[report.metric]}, and a dash marks a figure that none does."
    )
    return Table("subgroups", "Each subgroup, with 95% intervals", rows, note, titles)


def baseline_table(report: Report) -> Table:
    """The network beside the linear model."""
    rows: list[dict[str, Entry]] = []
    for part in report.parts:
        name = "The network" if part.name == "network" else "Linear model on each slide's mean features"
        rows.append({"part": name, "weight": f"{part.weight:.0%}", part.metric: part.estimate})
        if part.difference:
            rows[-1] |= {"lead": part.difference, "p_value": part.p_value}
    note = "The linear model is untuned, and is what --model linear trains."
    note += " Neither has the covariates here." if report.covariates else ""
    if report.guided_folds:
        note += (
            f" In {report.guided_folds} of {counted(len(report.held_out), 'fold')}, detectors of a focal finding guide "
            "the network's attention. They have no output of their own."
        )
    titles = {"weight": "Weight in the slide's score", "lead": "The network's lead"}
    return Table("baseline", f"Against a linear model, by {report.unit}", rows, note, titles)


def other_models_table(report: Report) -> Table:
    """Paired tests against the workspace's other models."""
    rows: list[dict[str, Entry]] = [
        {"other_model": one.other, "other_value": one.other_value, "lead": one.difference, "p_value": one.p_value}
        for one in report.comparisons
    ]
    titles = {"other_value": f"Its {METRIC_TITLES[report.metric]}", "lead": "This model's lead"}
    return Table("other_models", "Against other models", rows, _NOT_CORRECTED, titles)


def counts_table(name: str, title: str, counts: Sequence[CohortCount]) -> Table:
    """Slides, patients and sites."""
    rows: list[dict[str, Entry]] = [
        {"group": one.title, "slides": one.slides, "patients": one.patients, "sites": one.sites or None}
        for one in counts
    ]
    return Table(name, title, rows, titles={"group": ""})


def exclusions_table(report: Report) -> Table:
    """The rarest reason first, so that a short list shows every kind."""
    counts = Counter(left.reason for left in report.cohort.exclusions)
    exclusions = sorted(report.cohort.exclusions, key=lambda left: (counts[left.reason], left.reason))
    note = "; ".join(f"{reason}: {count:,}" for reason, count in counts.items())
    return Table(
        "left_out", "Left out", exclusion_rows(exclusions), f"In all, {note}.", most_rows_shown=_EXCLUSIONS_SHOWN
    )


def mistakes_table(report: Report) -> Table:
    """The worst predictions."""
    details, (size_title, note) = report.evaluation.details, _MISTAKE_SIZES[report.target.task]
    is_by_patient = report.cohort.pooled or report.target.task == "survival"
    rows: list[dict[str, Entry]] = [
        {
            **({} if is_by_patient else {"slide_id": one.name}),
            "case_id": one.case_id,
            "label": one.label,
            "prediction": one.prediction,
            "size": one.size,
        }
        for one in details.mistakes
    ]
    title = f"The {len(rows)} worst predictions"
    if details.mistake_count:
        title = (
            f"The {len(rows)} worst of {details.mistake_count:,} errors"
            if details.mistake_count > len(rows)
            else "Every error"
        )
    return Table("worst_errors", title, rows, note, {"size": size_title})


def folds_table(report: Report) -> Table:
    """Every metric in each fold."""
    evaluation = report.evaluation
    rows = [
        _position(report, part.repeat, part.fold) | {f"{report.unit}s": part.count} | part.metrics
        for part in (evaluation.by_repeat if report.is_repeated else []) + evaluation.by_fold
    ]
    return Table("folds", "Results by fold", rows)


def sites_table(report: Report, audit: SiteAudit) -> Table:
    """Each site's labels and results."""
    titles = {f"label_{title}": title for title in audit.label_titles}
    as_shown = float if report.target.task == "regression" else int
    rows: list[dict[str, Entry]] = [
        {
            "site": one.site,
            "patients": one.patients,
            **dict(zip(titles, map(as_shown, one.labels), strict=True)),
            **one.metrics,
        }
        for one in audit.sites
    ]
    note = (
        f"{'Events are by patient, and results' if report.target.task == 'survival' else 'Labels and results are'} by "
        f"{report.unit}. A dash marks a figure that is undefined, such as the AUC of a site with one class."
    )
    return Table("sites", "Labels and results by site", rows, note, titles)


def settings_table(report: Report) -> Table:
    """All that the model's card stores of how it was made."""
    return Table(
        "settings", "Every stored setting", [{"setting": key, "value": value} for key, value in report.settings.items()]
    )
