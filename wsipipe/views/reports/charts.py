"""Chooses the report's figures."""

from collections.abc import Sequence

from wsipipe.results import MAX_POINTS, METRIC_TITLES, Curve, EpochRecord, format_p_value
from wsipipe.views.exhibits.canvas import Figure
from wsipipe.views.exhibits.digits import estimate_text
from wsipipe.views.exhibits.figures import Labels, curves_figure, forest_figure, kaplan_meier_figure
from wsipipe.views.reports.contents import Report
from wsipipe.views.summary import hazard_title

ROC = Labels("roc", "ROC", "1 − specificity", "Sensitivity")
PRECISION_RECALL = Labels("precision_recall", "Precision and recall", "Recall", "Precision")
SCATTER = Labels(
    "scatter",
    "Predicted against true",
    "True value",
    "Prediction",
    f"The diagonal is ideal. At most {MAX_POINTS:,} points are drawn.",
)
KAPLAN_MEIER = Labels("kaplan_meier", "Kaplan-Meier by risk", "Time", "Share without an event")
_CALIBRATION = Labels(
    "calibration",
    "Calibration",
    "Predicted probability",
    "Observed share",
    "Bars are 95% intervals. The diagonal is ideal.",
)
_LEARNING = {"train_loss": "Training loss", "val_loss": "Validation loss", "val_score": "Validation score"}
_MAX_FOLDS_DRAWN = 10


def result_figures(report: Report) -> list[Figure]:
    """Those that suit the task."""
    details, figures = report.evaluation.details, []
    if details.roc:
        caption = "The mean of the folds' curves. " if len(report.evaluation.by_fold) > 1 else ""
        caption += "Each class is set against the rest. " if len(details.roc) > 1 else ""
        caption += "Any shading is the 95% interval over patients."
        figures.append(curves_figure(ROC._replace(caption=caption), details.roc, unit_axes="xy", diagonal=True))
        figures.append(
            curves_figure(PRECISION_RECALL._replace(caption=caption), details.precision_recall, unit_axes="xy")
        )
    if details.reliability:
        figures.append(curves_figure(_CALIBRATION, details.reliability, kind="points", unit_axes="xy", diagonal=True))
    if details.scatter:
        figures.append(curves_figure(SCATTER, details.scatter, kind="points", diagonal=True))
    if details.kaplan_meier:
        caption = f"{report.decision_rule} Shading is the 95% interval, and any ticks mark censored patients."
        labels = KAPLAN_MEIER._replace(x=f"Time ({report.target.column})", caption=caption)
        remarks = [f"HR {estimate_text(one.ratio)}" for one in report.hazard_ratios[:1] if one.ratio.value]
        remark = "\n".join([*remarks, f"Log-rank {format_p_value(details.log_rank_p)}"])
        figures.append(kaplan_meier_figure(labels, details.kaplan_meier, details.at_risk, remark))
    return figures


def hazard_figure(report: Report) -> Figure:
    """A forest plot of the hazard ratios."""
    ratios = {hazard_title(one, bool(report.covariates)): one.ratio for one in report.hazard_ratios}
    labels = Labels("hazard_ratios", "Hazard ratios", "Hazard ratio", caption="Lines are 95% intervals.")
    return forest_figure(labels, ratios, 1, is_ratio=True)


def subgroup_figure(report: Report) -> Figure:
    """A forest plot of the main metric."""
    title, overall = METRIC_TITLES[report.metric], report.evaluation.by_unit[report.unit].metrics[report.metric]
    estimates = {"All": overall} | {
        f"{one.column}: {one.value} (n = {one.patients:,})": one.result.metrics[report.metric]
        for one in report.subgroups
    }
    caption = "Lines are 95% intervals, and n counts patients."
    return forest_figure(Labels("subgroups", f"{title} by subgroup", title, caption=caption), estimates, overall.value)


def learning_figures(histories: Sequence[Sequence[EpochRecord]]) -> list[Figure]:
    """One line for each fold and stage."""
    caption = "One line for each fold."
    if len(histories) > _MAX_FOLDS_DRAWN:
        caption += f" Only the first {_MAX_FOLDS_DRAWN} of {len(histories)} are drawn."
    figures, stages = [], [record.stage for history in histories for record in history]
    for field, title in _LEARNING.items():
        curves = []
        for history in histories[:_MAX_FOLDS_DRAWN]:
            known = [record for record in history if getattr(record, field) is not None]
            for stage in dict.fromkeys(record.stage for record in known):
                records = [record for record in known if record.stage == stage]
                curves.append(Curve(stage, [one.epoch for one in records], [getattr(one, field) for one in records]))
        if curves:
            labels = Labels(field, title, "Epoch", title, caption)
            figures.append(curves_figure(labels, curves, kind="epochs", colour_order=stages))
    return figures
