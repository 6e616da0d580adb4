"""Chooses the report's charts."""

from collections.abc import Sequence

from wsipipe.results import Curve, EpochRecord, Evaluation, format_p_value
from wsipipe.views.reports.svg import Chart, draw

_MAX_FOLDS_DRAWN = 10


def result_charts(evaluation: Evaluation) -> list[Chart]:
    """The charts that suit the task."""
    details, cross_validated = evaluation.details, len(evaluation.by_fold) > 1
    charts = []
    if details.roc:
        band = "Shading is the 95% interval over patients."
        if cross_validated:
            band = f"The mean of the folds' curves. {band}"
        rates = ("1 − specificity", "Sensitivity")
        charts.append(draw("ROC", details.roc, rates, band, unit_axes="xy", diagonal=True))
        rates = ("Recall", "Precision")
        charts.append(draw("Precision and recall", details.precision_recall, rates, band, unit_axes="xy"))
    if details.reliability:
        labels = ("Predicted probability", "Observed share")
        caption = "Bars are 95% intervals. The diagonal is ideal."
        charts.append(
            draw("Calibration", details.reliability, labels, caption, kind="points", unit_axes="xy", diagonal=True)
        )
    if details.scatter:
        labels = ("True value", "Prediction")
        caption = "The diagonal is ideal. At most 1,000 points are drawn."
        charts.append(draw("Predicted against true", details.scatter, labels, caption, kind="points", diagonal=True))
    if details.kaplan_meier:
        labels = ("Time", "Share without an event")
        median = "each fold's median" if cross_validated else "the median"
        caption = f"Split at {median} risk, with 95% intervals. Log-rank {format_p_value(details.log_rank_p)}."
        charts.append(draw("Kaplan-Meier by risk", details.kaplan_meier, labels, caption, kind="steps", unit_axes="y"))
    return charts


def learning_charts(histories: Sequence[Sequence[EpochRecord]]) -> list[Chart]:
    """One line for each fold and stage."""
    caption = "One line for each fold" + (f", first {_MAX_FOLDS_DRAWN}." if len(histories) > _MAX_FOLDS_DRAWN else ".")
    charts = []
    for title, field in {
        "Training loss": "train_loss",
        "Validation loss": "val_loss",
        "Validation score": "val_score",
    }.items():
        curves = []
        for history in histories[:_MAX_FOLDS_DRAWN]:
            known = [record for record in history if getattr(record, field) is not None]
            for stage in dict.fromkeys(record.stage for record in known):
                records = [record for record in known if record.stage == stage]
                curves.append(Curve(stage, [one.epoch for one in records], [getattr(one, field) for one in records]))
        if curves:
            stages = [record.stage for history in histories for record in history]
            charts.append(draw(title, curves, ("Epoch", title), caption, kind="epochs", colour_order=stages))
    return charts
