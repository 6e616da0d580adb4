"""A model for others to use: its weights, its recipe and its figures, and nothing about any slide or patient."""

from pathlib import Path

from msgspec.structs import replace

from wsipipe.encoders.catalog import ENCODERS, catalog_name
from wsipipe.errors import DamagedModelError
from wsipipe.recipes import ImportedRecipe
from wsipipe.results import Cohort, Details, Fold, HeldOut, Plan, counted
from wsipipe.steps.inference.model import Model
from wsipipe.steps.reports import methods
from wsipipe.views.model_card import render_model_card
from wsipipe.workspace.files import write_bytes, write_json
from wsipipe.workspace.fold_files import read_fold, write_fold
from wsipipe.workspace.models import (
    CARD_FILE,
    METRICS_FILE,
    MODEL_CARD_FILE,
    NOVELTY_FILE,
    Exported,
    FoldResult,
    Metrics,
    ModelCard,
    exported_key,
    files_of,
    fold_path,
    write_checksums,
)


def anonymous_card(card: ModelCard) -> ModelCard:
    """Built from what may be told, so that a field that is added to a card later stays private by default."""
    key, features = exported_key(card.key), card.recipe.features
    if isinstance(features, ImportedRecipe):
        features = replace(features, cohort="")
    return ModelCard(
        key=key,
        features_key="",
        wsipipe_version=card.wsipipe_version,
        recipe=replace(card.recipe, features=features, labels="", splits=""),
        weights_digest=card.weights_digest,
        width=card.width,
        cohort=Cohort("", card.cohort.target, (), pooled=card.cohort.pooled),
        plan=_anonymous_plan(card.plan),
        results=[_anonymous_result(result, key) for result in card.results],
        training_version=card.training_version,
        slides_with_regions=card.slides_with_regions,
        exported=Exported(card.counts, card.has_validation, card.is_synthetic),
    )


def _anonymous_plan(plan: Plan) -> Plan:
    # A given plan's description names the user's file.
    given = f"{counted(len(plan.folds), 'given split')} into training and test slides"
    folds = tuple(Fold(fold.repeat, fold.fold, [], [], []) for fold in plan.folds)
    return Plan(folds, plan.grouped_by, given if plan.is_given else plan.description, plan.is_given)


def _anonymous_result(result: FoldResult, key: str) -> FoldResult:
    def rule_of(part: HeldOut) -> HeldOut:
        return HeldOut([], [], part.class_shares, part.repeat, part.fold, part.risk_cutoff)

    return FoldResult(
        key=key,
        calibration=result.calibration,
        held_out=rule_of(result.held_out),
        history=[],
        detectors=result.detectors,
        alone={arm: rule_of(part) for arm, part in result.alone.items()},
        covariate_model=result.covariate_model,
    )


def write_release(model: Model, public: ModelCard, name: str, folder: Path) -> None:
    """Write the export of `model`, whose `anonymous_card` is `public`, to `folder`."""
    source, metrics = model.folder, model.findings
    for index, result in enumerate(public.results):
        if (stored := read_fold(fold_path(source, index), model.card.key)) is None:
            raise DamagedModelError(f"{fold_path(source, index)} is damaged. Repeat the model's `wsipipe train`.")
        write_fold(fold_path(folder, index), stored[0], result)
    write_bytes(folder / NOVELTY_FILE, (source / NOVELTY_FILE).read_bytes())
    # Curves and errors show single patients, and sites and subgroups may be as small.
    figures = Metrics(
        splits=public.plan.description,
        evaluation=replace(model.evaluation, details=Details()),
        site_audit=None,
        comparisons=[],
        parts=metrics.parts,
        covariates=metrics.covariates,
        hazard_ratios=[one for one in metrics.hazard_ratios if one.source != "covariate"],
    )
    write_json(folder / METRICS_FILE, figures)
    write_json(folder / CARD_FILE, public)
    site_warning = metrics.site_audit.sentence if metrics.site_audit and metrics.site_audit.confounded else ""
    write_bytes(folder / MODEL_CARD_FILE, _model_card(name, public, figures, site_warning).encode())
    write_checksums(folder, files_of(public))


def encoder_and_licence(card: ModelCard) -> tuple[str, str]:
    """The licence is empty where the catalogue cannot vouch for it."""
    recipe = card.recipe.features
    name = recipe.encoder if isinstance(recipe, ImportedRecipe) else recipe.encoder.name
    row = ENCODERS.get(catalog_name(name))
    has_own_weights = not isinstance(recipe, ImportedRecipe) and recipe.weights_file
    if row and has_own_weights:
        return name, f"{row.licence} for the published weights. These features came from a local file of weights"
    return name, row.licence if row else ""


def _model_card(name: str, card: ModelCard, figures: Metrics, site_warning: str) -> str:
    statistics = methods.statistics_paragraph(
        card,
        is_cross_validated=len(card.results) > 1,
        has_baseline=bool(figures.parts),
        has_tests=bool(figures.covariates),
    )
    encoder, licence = encoder_and_licence(card)
    return render_model_card(
        name=name,
        card=card,
        figures=figures,
        is_imported=isinstance(card.recipe.features, ImportedRecipe),
        encoder=encoder,
        licence=licence,
        site_warning=site_warning,
        decision_rule=methods.decision_rule(card),
        methods=[*methods.training_paragraphs(card), statistics],
        settings=methods.stored_settings(card),
    )
