"""Lays out the report of a training run or a labelled prediction."""

from wsipipe.findings import ARM_TITLES
from wsipipe.results import METRIC_TITLES, SiteAudit, format_p_value
from wsipipe.views.exhibits.digits import rough
from wsipipe.views.exhibits.document import Document, Headline, Section
from wsipipe.views.reports import charts, tables
from wsipipe.views.reports.contents import Report
from wsipipe.views.summary import task_title

_HEADLINE_METRICS = 4
_NOTES_SHOWN = 10
_SITE_ADVICE = {
    "site": " These folds keep sites whole, so every result comes from a site that its model never saw.",
    "patient": " These folds share sites, so the results may not hold at a new one.",
}


def report_document(report: Report) -> Document:
    """The page, with its figures and tables."""
    sections = [_results(report)]
    if report.hazard_ratios:
        sections.append(
            Section("Hazard ratios", figures=[charts.hazard_figure(report)], tables=[tables.hazard_table(report)])
        )
    if report.covariates:
        sections.append(
            Section("The slide and the covariates", tables=tables.covariate_tables(report.covariates, report.unit))
        )
    if report.subgroups:
        sections.append(
            Section("Subgroups", figures=[charts.subgroup_figure(report)], tables=[tables.subgroup_table(report)])
        )
    if report.parts or report.comparisons:
        compared = [tables.baseline_table(report), tables.other_models_table(report)]
        sections.append(Section("Other models on the same folds", tables=compared))
    sections.append(_cohort(report))
    if report.evaluation.details.mistakes:
        sections.append(Section("Worst errors", tables=[tables.mistakes_table(report)]))
    if report.plan:
        sections.append(
            Section("Training", figures=charts.learning_figures(report.histories), tables=[tables.folds_table(report)])
        )
    if report.audit:
        sections.append(_sites(report, report.audit))
    sections.append(Section("Methods", paragraphs=report.methods, tables=[tables.settings_table(report)]))

    inputs = f", using the slide and {', '.join(report.cohort.covariates)}" if report.covariates else ""
    tested = f"with {report.plan.description}" if report.plan else f"on the outside cohort of {report.cohort.sheet}"
    return Document(
        report.name, f"{task_title(report.target)}{inputs}, tested {tested}.", sections, "figures/", "tables/"
    )


def _results(report: Report) -> Section:
    warnings = [*report.warnings, *report.evaluation.notes]
    if report.audit and report.audit.confounded:
        warnings.append(report.audit.sentence + (_SITE_ADVICE.get(report.plan.grouped_by, "") if report.plan else ""))
    shown = (tables.metrics_table, tables.confusion_table, tables.at_risk_table, tables.thresholds_table)
    return Section(
        "", warnings, (), _headlines(report), charts.result_figures(report), [make(report) for make in shown]
    )


def _headlines(report: Report) -> list[Headline]:
    headlines, main_title = [], METRIC_TITLES[report.metric]
    for metric, estimate in list(report.evaluation.by_unit[report.unit].metrics.items())[:_HEADLINE_METRICS]:
        remarks = [] if estimate.sd is None else [f"Mean of {estimate.folds} folds, SD {rough(estimate.sd)}"]
        if report.specificity and metric in ("sensitivity", "specificity"):
            remarks.append(f"At a threshold set for {100 * report.specificity:g}% specificity in training")
        headlines.append(Headline.of(f"{METRIC_TITLES[metric]} by {report.unit}", estimate, *remarks))
    by_patient = report.evaluation.by_patient
    if report.target.task == "survival" and by_patient and by_patient != report.evaluation.by_unit[report.unit]:
        headlines.append(Headline.of(f"{main_title} by patient", by_patient.metrics[report.metric]))
    for hazard in report.hazard_ratios[:1]:
        log_rank = f"Log-rank {format_p_value(report.evaluation.details.log_rank_p)}, by patient"
        headlines.append(Headline.of("Hazard ratio, high against low risk", hazard.ratio, log_rank))
    if report.covariates:
        estimates = report.covariates.estimates
        return headlines + [
            Headline.of(f"{main_title} from {ARM_TITLES[arm].lower()}", estimates[arm], f"By {report.covariates.unit}")
            for arm in ("slide", "covariates")
        ]
    linear = (part.estimate for part in report.parts if part.difference)
    return headlines + [
        Headline.of(f"{main_title} of a linear model", one, "On mean features, with the same folds") for one in linear
    ]


def _cohort(report: Report) -> Section:
    cohort = report.cohort
    notes, more = list(cohort.notes[:_NOTES_SHOWN]), len(cohort.notes) - _NOTES_SHOWN
    shown = [
        tables.counts_table("cohort", f"Included from {cohort.sheet}", cohort.counts),
        tables.exclusions_table(report),
        tables.counts_table("training_cohort", "The cohort that the model was trained on", report.training_counts),
    ]
    complete = (
        [] if cohort.exclusions else ["Nothing was left out: every row has a slide, and every slide has a label."]
    )
    return Section(
        "Cohort", notes + [f"The command printed {more:,} more such notes."] * (more > 0), complete, tables=shown
    )


def _sites(report: Report, audit: SiteAudit) -> Section:
    chance = 0 if report.target.task in ("regression", "ordinal") else 0.5
    of_label = f"{METRIC_TITLES[report.metric]} on held-out patients; chance is {chance}"
    of_site = "This needs features, and two sites with five patients each"
    if audit.sites_compared:
        of_site = f"Balanced accuracy among {audit.sites_compared} sites; chance is {rough(1 / audit.sites_compared)}"
    headlines = [
        Headline("The label, from the site alone", rough(audit.label_from_site), [of_label]),
        Headline("The site, from a slide's mean features", rough(audit.site_from_features), [of_site]),
    ]
    return Section("Site audit", (), [audit.sentence], headlines, tables=[tables.sites_table(report, audit)])
