"""Evaluates held-out predictions, and writes their metrics and report."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from wsipipe.mil.description import LINEAR_MODELS, describe
from wsipipe.results import Cohort, Comparison, Evaluation, HeldOut, ModelPart, SiteAudit
from wsipipe.settings import SYNTHETIC_PREFIX
from wsipipe.stats.evaluation import compare, evaluate, main_estimate
from wsipipe.stats.site_audit import audit_sites
from wsipipe.views.reports.methods import feature_sentences
from wsipipe.views.reports.page import render_report
from wsipipe.views.tables import exclusions_csv
from wsipipe.workspace.files import write_bytes, write_json
from wsipipe.workspace.models import EXCLUSIONS_FILE, METRICS_FILE, REPORT_FILE, Metrics, ModelCard


def methods_sentences(card: ModelCard) -> list[str]:
    """How the features and the model were made, for a report."""
    return [
        f"Slides were processed with wsipipe {card.wsipipe_version}, with seed {card.recipe.seed}.",
        *feature_sentences(card.recipe.features, card.width),
        describe(card.recipe.hyperparameters, card.cohort.target.task, card.recipe.aggregator),
    ]


def _parts(card: ModelCard, evaluation: Evaluation) -> list[ModelPart]:
    """The network, which gives all of the output, and the linear model beside it."""
    linear = [result.linear for result in card.results if result.linear]
    paired = compare(card.cohort, card.held_out, "linear", linear) if linear else None
    if paired is None:
        return []
    own = next(iter(evaluation.by_unit.values())).metrics[paired.metric]
    return [
        ModelPart("network", 1, paired.metric, own),
        ModelPart("linear", 0, paired.metric, main_estimate(card.cohort, linear), paired.difference, paired.p_value),
    ]


def write_evaluation(
    folder: Path,
    name: str,
    card: ModelCard,
    for_audit: np.ndarray | SiteAudit | None,
    *,
    comparisons: Sequence[Comparison] = (),
    external: tuple[Cohort, HeldOut] | None = None,
) -> Metrics:
    """Of the model's own folds, or of its predictions for an `external` cohort.

    `for_audit` is the bags' mean features, or an earlier audit that was made from them.
    """
    cohort, held_out, plan = (external[0], [external[1]], None) if external else (card.cohort, card.held_out, card.plan)
    evaluation = evaluate(cohort, held_out)
    parts = [] if external else _parts(card, evaluation)
    methods = methods_sentences(card)
    if parts:
        methods.append(
            f"The baseline was {LINEAR_MODELS[cohort.target.task]} on each slide's standardised mean features."
        )
    audit = audit_sites(cohort, held_out, for_audit if isinstance(for_audit, np.ndarray) else None)
    if audit and isinstance(for_audit, SiteAudit):
        audit = replace(audit, site_from_features=for_audit.site_from_features, sites_compared=for_audit.sites_compared)
    page = render_report(
        name,
        cohort,
        evaluation,
        plan=plan,
        methods=methods,
        parts=parts,
        guided_folds=sum(bool(result.detectors) for result in card.results),
        is_calibrated=all(fold.val for fold in card.plan.folds),
        histories=[] if external else [result.history for result in card.results],
        audit=audit,
        comparisons=comparisons,
        synthetic=any(bag.slide_ids[0].startswith(SYNTHETIC_PREFIX) for bag in (*cohort.bags, *card.cohort.bags)),
    )
    metrics = Metrics(plan.description if plan else None, evaluation, audit, list(comparisons), parts)
    write_bytes(folder / EXCLUSIONS_FILE, exclusions_csv(cohort).encode())
    write_bytes(folder / REPORT_FILE, page.encode())
    write_json(folder / METRICS_FILE, metrics)
    return metrics
