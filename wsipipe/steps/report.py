"""Evaluates held-out predictions, and writes their metrics and report."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from wsipipe.mil.config import Hyperparameters, describe
from wsipipe.results import Cohort, Comparison, HeldOut, SiteAudit
from wsipipe.settings import SYNTHETIC_PREFIX
from wsipipe.stats.evaluation import evaluate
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
        describe(msgspec.convert(card.recipe.hyperparameters, Hyperparameters), card.recipe.aggregator),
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
    audit = audit_sites(cohort, held_out, for_audit if isinstance(for_audit, np.ndarray) else None)
    if audit and isinstance(for_audit, SiteAudit):
        audit = replace(audit, site_from_features=for_audit.site_from_features, sites_compared=for_audit.sites_compared)
    page = render_report(
        name,
        cohort,
        evaluation,
        plan=plan,
        methods=methods_sentences(card),
        histories=[] if external else [result.history for result in card.results],
        audit=audit,
        comparisons=comparisons,
        synthetic=any(bag.slide_ids[0].startswith(SYNTHETIC_PREFIX) for bag in (*cohort.bags, *card.cohort.bags)),
    )
    metrics = Metrics(plan.description if plan else None, evaluation, audit, list(comparisons))
    write_bytes(folder / EXCLUSIONS_FILE, exclusions_csv(cohort).encode())
    write_bytes(folder / REPORT_FILE, page.encode())
    write_json(folder / METRICS_FILE, metrics)
    return metrics
