"""Evaluates held-out predictions, and writes their metrics and report."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from wsipipe.cohort.evaluation import evaluate
from wsipipe.cohort.sites import audit_sites
from wsipipe.cohort.tables import exclusions_csv
from wsipipe.mil.config import Hyperparameters, describe
from wsipipe.recipes import AnyFeatureRecipe, ImportedRecipe
from wsipipe.results import Cohort, Comparison, HeldOut, SiteAudit
from wsipipe.settings import SYNTHETIC_PREFIX
from wsipipe.views.report import render_report
from wsipipe.workspace.files import write_bytes, write_json
from wsipipe.workspace.models import EXCLUSIONS_FILE, METRICS_FILE, REPORT_FILE, Metrics, ModelCard


def _feature_sentences(recipe: AnyFeatureRecipe, width: int) -> list[str]:
    if isinstance(recipe, ImportedRecipe):
        stated = ", ".join(filter(None, (recipe.encoder and f"encoder {recipe.encoder}", recipe.patch)))
        return [
            f"Patch features of {width:,} values were imported from {recipe.tool} files{stated and f' ({stated})'}."
        ]
    tiling, encoder = recipe.tiling, recipe.encoder
    overlap = f" and overlapping by {tiling.overlap_px} px" if tiling.overlap_px else ""
    left_out = " and ".join(["pen marks"] * (not tiling.keep_ink) + ["blurred patches"] * tiling.drop_blurred)
    weights = "weights from a local file" if recipe.weights_file else f"weights {encoder.hub_repo or encoder.timm_name}"
    details = [weights, *["8-bit quantised"] * (recipe.precision == "int8"), *["colour profiles applied"] * recipe.icc]
    return [
        f"Tissue was detected automatically{left_out and f', leaving out {left_out},'} and cut into patches of "
        f"{tiling.size_px} px at {tiling.mpp:g} µm per pixel ({tiling.side_um:g} µm){overlap}, each at least "
        f"{tiling.min_tissue:.0%} tissue.",
        f"A frozen {encoder.name} encoder ({'; '.join(details)}) gave {width:,} features for each patch.",
    ]


def methods_sentences(card: ModelCard) -> list[str]:
    return [
        f"Slides were processed with wsipipe {card.wsipipe_version}, with seed {card.recipe.seed}.",
        *_feature_sentences(card.recipe.features, card.width),
        describe(msgspec.convert(card.recipe.hyperparameters, Hyperparameters)),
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
