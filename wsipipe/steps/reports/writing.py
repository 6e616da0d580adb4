"""Writes the metrics and the report of a model's predictions for one cohort, with its figures and tables."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wsipipe.results import Comparison, SiteAudit
from wsipipe.steps.reports import methods
from wsipipe.steps.reports.analysis import Tested, analyse
from wsipipe.steps.reports.pages import write_document
from wsipipe.views.reports.contents import Report
from wsipipe.views.reports.page import report_document
from wsipipe.views.tables import exclusions_csv
from wsipipe.views.verdict import SYNTHETIC_WARNING, UNKNOWN_TRAINING_SET
from wsipipe.workspace.files import write_bytes, write_json
from wsipipe.workspace.models import EXCLUSIONS_FILE, METRICS_FILE, REPORT_FILE, Metrics, ModelCard


def write_evaluation(
    folder: Path,
    name: str,
    card: ModelCard,
    for_audit: np.ndarray | SiteAudit | None,
    *,
    comparisons: Sequence[Comparison] = (),
    outside: Tested | None = None,
) -> Metrics:
    """Of the model's own folds, or of its predictions for an `outside` cohort. `for_audit` is as in `analyse`."""
    tested = outside or Tested.in_own_folds(card)
    metrics = analyse(tested, card, for_audit, comparisons)
    write_document(folder, report_document(_report(name, card, tested, metrics)), REPORT_FILE)
    write_bytes(folder / EXCLUSIONS_FILE, exclusions_csv(tested.cohort).encode())
    write_json(folder / METRICS_FILE, metrics)
    return metrics


def _report(name: str, card: ModelCard, tested: Tested, metrics: Metrics) -> Report:
    paragraphs, warnings = methods.training_paragraphs(card), []
    if tested.is_outside:
        paragraphs.append(
            methods.outside_paragraph(card, tested.cohort, tested.slides_with_regions, tested.is_held_out)
        )
    statistics = methods.statistics_paragraph(
        card,
        is_cross_validated=len(tested.held_out) > 1,
        has_baseline=bool(metrics.parts),
        has_tests=bool(metrics.parts or metrics.comparisons or metrics.covariates),
    )
    if tested.cohort.is_synthetic or card.is_synthetic:
        warnings.append(SYNTHETIC_WARNING)
    if not tested.is_held_out:
        warnings.append(UNKNOWN_TRAINING_SET)
    return Report(
        name=name,
        cohort=tested.cohort,
        held_out=tested.held_out,
        evaluation=metrics.evaluation,
        plan=None if tested.is_outside else card.plan,
        audit=metrics.site_audit,
        parts=metrics.parts,
        comparisons=metrics.comparisons,
        covariates=metrics.covariates,
        subgroups=metrics.subgroups,
        hazard_ratios=metrics.hazard_ratios,
        histories=[result.history for result in card.results],
        guided_folds=sum(bool(result.detectors) for result in card.results),
        specificity=card.recipe.specificity,
        training_counts=card.counts if tested.is_outside else (),
        warnings=warnings,
        methods=[*paragraphs, statistics],
        decision_rule=methods.decision_rule(card),
        settings=methods.stored_settings(card),
    )
