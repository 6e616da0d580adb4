"""Lays out the pages that set several models side by side: on one target, or one on each."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from wsipipe.results import MAIN_METRIC, METRIC_TITLES, Comparison, Curve, Estimate, Evaluation, Target
from wsipipe.views.exhibits.canvas import Figure
from wsipipe.views.exhibits.document import Document, Section
from wsipipe.views.exhibits.figures import Labels, curves_figure, forest_figure, kaplan_meier_figure
from wsipipe.views.exhibits.table import Entry, Table
from wsipipe.views.reports.charts import KAPLAN_MEIER, PRECISION_RECALL, ROC, SCATTER
from wsipipe.views.summary import task_title

_METRICS_SHOWN = 4
_INTERVALS = "Lines are 95% intervals."


class ComparedModel(NamedTuple):
    """A model's figures on the patients that all models tested."""

    name: str
    network: str
    inputs: str
    folds: str
    evaluation: Evaluation


class PairedTest(NamedTuple):
    """One model against the `other` of its comparison."""

    name: str
    comparison: Comparison
    p_holm: float | None
    has_same_folds: bool


def models_table(models: Sequence[ComparedModel]) -> Table:
    """A row for each model."""
    rows: list[dict[str, Entry]] = []
    for model in models:
        metrics = model.evaluation.by_bag.metrics
        leading = dict(list(metrics.items())[:_METRICS_SHOWN])
        rows.append(
            {"model": model.name, **leading, "network": model.network, "inputs": model.inputs, "folds": model.folds}
        )
    return Table("comparison", "Held out, with 95% intervals", rows)


def differences_table(tests: Sequence[PairedTest]) -> Table:
    """A row for each pair of models."""
    rows: list[dict[str, Entry]] = [
        {
            "model": test.name,
            "other_model": test.comparison.other,
            "difference": test.comparison.difference,
            "p_value": test.comparison.p_value,
            "p_holm": test.p_holm,
            "folds": "the same" if test.has_same_folds else "different",
        }
        for test in tests
    ]
    note = "A difference is the model's figure less the other's. The correction is Holm's, for the number of pairs."
    return Table("differences", f"Paired differences in {METRIC_TITLES[tests[0].comparison.metric]}", rows, note)


def comparison_document(
    name: str,
    subtitle: str,
    models: Sequence[ComparedModel],
    tests: Sequence[PairedTest],
    warnings: Sequence[str],
    methods: str,
) -> Document:
    """The page of `wsipipe compare`."""
    target = models[0].evaluation.target
    title = METRIC_TITLES[MAIN_METRIC[target.task]]
    differences = {f"{test.name} − {test.comparison.other}": test.comparison.difference for test in tests}
    forest = forest_figure(
        Labels("differences", "Paired differences", f"Difference in {title}", "", _INTERVALS), differences, 0
    )
    sections = [
        Section("", warnings, figures=_overlaid(target, models), tables=[models_table(models)]),
        Section("Differences", figures=[forest], tables=[differences_table(tests)]),
        Section("Methods", paragraphs=[methods]),
    ]
    return Document(name, f"{task_title(target)}, {subtitle}.", sections)


def _overlaid(target: Target, models: Sequence[ComparedModel]) -> list[Figure]:
    details = {model.name: model.evaluation.details for model in models}
    if target.task == "survival":
        curves = [
            replace(curve, name=f"{name}, {curve.name.partition(':')[0].lower()}")
            for name, own in details.items()
            for curve in own.kaplan_meier
        ]
        labels = KAPLAN_MEIER._replace(x=f"Time ({target.column})", caption="Each model has its own risk groups.")
        return [kaplan_meier_figure(labels, curves, None)] if curves else []
    if target.task == "regression":
        curves = [replace(own.scatter[0], name=name) for name, own in details.items()]
        return [curves_figure(SCATTER, curves, kind="points", diagonal=True)]
    caption = "The mean over the folds" + (
        ". Any shading is the 95% interval." if len(target.classes) == 2 else " and the classes, each against the rest."
    )
    rocs = [_mean_curve(name, own.roc) for name, own in details.items() if own.roc]
    precisions = [_mean_curve(name, own.precision_recall) for name, own in details.items() if own.roc]
    if not rocs:
        return []
    return [
        curves_figure(ROC._replace(caption=caption), rocs, unit_axes="xy", diagonal=True),
        curves_figure(PRECISION_RECALL._replace(caption=caption), precisions, unit_axes="xy"),
    ]


def _mean_curve(name: str, of_classes: Sequence[Curve]) -> Curve:
    if len(of_classes) == 1:
        return replace(of_classes[0], name=name)
    return Curve(name, of_classes[0].x, np.mean([curve.y for curve in of_classes], axis=0).tolist())


def targets_document(name: str, table: Table, metric: str, warnings: Sequence[str], methods: str) -> Document:
    """The page of a `train` with several targets. `table` has a row for each."""
    title = METRIC_TITLES[metric]
    estimates: Mapping[str, Estimate] = {
        str(row["target"]): estimate for row in table.rows if isinstance(estimate := row[metric], Estimate)
    }
    chance = 0.5 if metric == "auc" else 0
    figure = forest_figure(Labels("targets", f"{title} by target", title, "", _INTERVALS), estimates, chance)
    sections = [Section("", warnings, figures=[figure], tables=[table]), Section("Methods", paragraphs=[methods])]
    return Document(name, f"One model for each of {len(table.rows):,} targets.", sections)
