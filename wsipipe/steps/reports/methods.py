"""The methods paragraphs of a report or a model card. Each sentence is chosen by what the model's card stores."""

from collections.abc import Iterator
from typing import Any

import msgspec

from wsipipe.mil.description import LINEAR_MODELS, describe
from wsipipe.recipes import FeatureRecipe, ImportedRecipe
from wsipipe.results import INNER_FOLDS, MOST_PATIENTS_FOR_CUTOFF, Cohort, CohortCount, counted
from wsipipe.stats.bootstrap import RESAMPLES
from wsipipe.workspace.models import ModelCard

_REGRESSIONS = {
    "classification": "logistic regression",
    "ordinal": "multinomial logistic regression",
    "regression": "linear regression",
    "survival": "Cox regression",
}
_INNER = f"a {INNER_FOLDS}-fold cross-validation within that fold's training patients"


def _size(count: CohortCount) -> str:
    sites = f" at {counted(count.sites, 'site')}" if count.sites else ""
    return f"{counted(count.slides, 'slide')} from {counted(count.patients, 'patient')}{sites}"


def training_paragraphs(card: ModelCard) -> list[str]:
    """How the features, the folds and the model were made."""
    recipe = card.recipe.features
    features = _imported(recipe, card.width) if isinstance(recipe, ImportedRecipe) else _extracted(recipe, card)
    opening = f"Slides were processed with wsipipe {card.wsipipe_version}, with seed {card.recipe.seed}."
    target = card.cohort.target
    network = describe(card.recipe.hyperparameters, target.task, card.recipe.aggregator, len(target.classes))
    paragraphs = (
        [opening, *features],
        [*_folds(card), network],
        [*_covariates(card), *_calibration(card), decision_rule(card)],
    )
    return list(filter(None, (" ".join(filter(None, sentences)) for sentences in paragraphs)))


def _imported(recipe: ImportedRecipe, width: int) -> list[str]:
    stated = ", ".join(filter(None, (recipe.encoder and f"encoder {recipe.encoder}", recipe.patch)))
    kind = "Slide embeddings" if recipe.is_slide_level else "Patch features"
    source = {"Table": "a table", "Python": "arrays"}.get(recipe.tool, f"{recipe.tool} files")
    return [f"{kind} of {width:,} values were imported from {source}{stated and f' ({stated})'}."]


def _extracted(recipe: FeatureRecipe, card: ModelCard) -> Iterator[str]:
    tiling, encoder = recipe.tiling, recipe.encoder
    overlap = f" and overlapping by {tiling.overlap_px} px" if tiling.overlap_px else ""
    dropped = {"pen marks": not tiling.keep_ink, "blurred patches": tiling.drop_blurred}
    left_out = " and ".join(name for name, is_dropped in dropped.items() if is_dropped)
    yield (
        f"Tissue was detected automatically{left_out and f', leaving out {left_out},'} and cut into patches of "
        f"{tiling.size_px} px at {tiling.mpp:g} µm per pixel ({tiling.side_um:g} µm){overlap}, each at least "
        f"{tiling.min_tissue:.0%} tissue."
    )
    yield _regions(card.slides_with_regions, card.counts[-1].slides, "training slides")
    if tiling.max_patches:
        yield f"At most {tiling.max_patches:,} patches of a slide were kept, evenly spread."
    weights = "weights from a local file" if recipe.weights_file else f"weights {encoder.hub_repo or encoder.timm_name}"
    details = ["a custom module" if encoder.probe else weights]
    if recipe.precision == "int8":
        details.append("8-bit quantised")
    if recipe.icc:
        details.append("colour profiles applied")
    yield f"A frozen {encoder.name} encoder ({'; '.join(details)}) gave {card.width:,} features for each patch."


def _regions(count: int | None, total: int, which: str) -> str:
    return f"On {count:,} of the {total:,} {which}, supplied regions set which tissue was used." if count else ""


def _folds(card: ModelCard) -> Iterator[str]:
    yield f"The training cohort held {_size(card.counts[-1])}."
    if card.cohort.pooled:
        yield "Each patient's slides were pooled into one bag."
    yield f"Models were trained and tested with {card.plan.description}."
    if card.has_validation:
        yield "Each fold had a validation set of other patients, and its test slides chose nothing."
    else:
        slides = "its given training slides" if card.plan.is_given else "all the slides that it did not test"
        yield f"Each fold trained on {slides}, and its test slides chose nothing."


def _covariates(card: ModelCard) -> Iterator[str]:
    if not card.codings:
        return
    named = ", ".join(f"{one.name} ({'categories' if one.categories else 'a number'})" for one in card.codings[0])
    yield (
        f"In each fold, {_REGRESSIONS[card.cohort.target.task]} with a ridge penalty of 1 was fitted to the covariates "
        f"{named}: once alone, and once with the slide's score, which gave the model's output. For that fit, the "
        f"slide's scores came from {_INNER}. Patients counted equally. "
        "Blanks were filled with the training slides' median or commonest category."
    )


def _calibration(card: ModelCard) -> Iterator[str]:
    target = card.cohort.target
    if not target.classes:
        return
    if card.has_validation:
        yield "The network was calibrated on each fold's validation set, with a regularised temperature and bias."
    elif any(one.calibration and one.calibration.scale != 1 for one in card.results):
        yield (
            "Probabilities were shifted to the classes' frequencies in training. Unless a fold's training loss was "
            f"near zero, its temperature was fitted on 1/{INNER_FOLDS} of its training patients, as scored by a second "
            "model that was trained on the rest."
        )
    else:
        yield "Probabilities were shifted to the classes' frequencies in training, and not otherwise calibrated."
    if target.task == "ordinal":
        yield f"The classes' order was {' < '.join(target.classes)}."
    elif len(target.classes) == 2:
        yield f"The positive class was {target.classes[1]}."


def decision_rule(card: ModelCard) -> str:
    """How a class or a risk group is chosen, and which slides set that."""
    target, slides = card.cohort.target, "training and validation slides" if card.has_validation else "training slides"
    if specificity := card.recipe.specificity:
        return f"Each fold's threshold was set for {100 * specificity:g}% specificity in {_INNER}."
    if target.task == "ordinal":
        return f"The predicted class was the median of the probabilities, each over its share of the fold's {slides}."
    if target.classes:
        return f"The predicted class was the one whose probability most exceeded its share of the fold's {slides}."
    if target.task != "survival":
        return ""
    if card.held_out[0].risk_cutoff is None:
        return "Risk was called high above 0, which is that of a typical training patient."
    sample = f" (at most {MOST_PATIENTS_FOR_CUTOFF}, drawn at random)" * (
        card.counts[-1].patients > MOST_PATIENTS_FOR_CUTOFF
    )
    return f"Risk was called high above the median risk of the fold's training patients{sample}."


def outside_paragraph(card: ModelCard, cohort: Cohort, slides_with_regions: int, is_held_out: bool) -> str:
    """How the model was applied to another cohort."""
    folds, count = len(card.results), cohort.counts[-1]
    sentences = [f"The model was applied unchanged to an outside cohort of {_size(count)}."]
    if is_held_out:
        sentences.append("Slides and patients that it was trained on were left out.")
    sentences.append(_regions(slides_with_regions, count.slides, "outside slides"))
    if folds > 1:
        thresholds = (
            "" if cohort.target.task == "regression" else ", and was judged against the mean of their thresholds"
        )
        sentences.append(f"Each score was the mean of an ensemble of the {folds} folds' models{thresholds}.")
    return " ".join(filter(None, sentences))


def statistics_paragraph(card: ModelCard, *, is_cross_validated: bool, has_baseline: bool, has_tests: bool) -> str:
    """How the figures and their intervals were computed."""
    target, sentences = card.cohort.target, []
    if len(target.classes) > 2:
        sentences.append("AUC, F1, sensitivity and specificity are means over the classes, each against the rest.")
    if target.task == "ordinal":
        sentences.append("Agreement was measured by Cohen's kappa with quadratic weights.")
    if target.task == "survival":
        sentences.append(
            "Discrimination was measured by Harrell's C-index. Each patient's risk was the mean of their slides'. Risk "
            "groups were compared with a log-rank test, and hazard ratios came from Cox regression, with Efron's "
            "rule for ties and Wald's intervals."
        )
        if is_cross_validated:
            sentences.append(
                "Both were stratified by fold. Since folds train on each other's patients, the risk was tested at "
                "twice the usual variance, and a ratio's interval was extended to 1 unless that was significant."
            )
    sentences.append(intervals_sentence(is_cross_validated))
    if has_baseline:
        sentences.append(f"The baseline was {LINEAR_MODELS[target.task]} on each slide's standardised mean features.")
    if has_tests:
        sentences.append("Models were compared by their paired differences, with a two-sided test on that interval.")
    return " ".join(sentences)


def intervals_sentence(is_cross_validated: bool) -> str:
    """How a metric and its interval are computed."""
    text = f"The metrics' 95% intervals came from {RESAMPLES:,} Bayesian bootstrap resamples of patients"
    if is_cross_validated:
        text = (
            f"Metrics were computed within each test fold, and are given as their mean. {text}, were widened "
            "for the variation between folds that this leaves unexplained, included chance unless a figure was clear "
            "of it at twice the variance,"
        )
    return f"{text} and were never narrower than an exact binomial bound for the number of patients."


def stored_settings(card: ModelCard) -> dict[str, str]:
    """The whole recipe, by dotted names, less what is not set."""
    return dict(_flattened(msgspec.to_builtins(card.recipe), ""))


def _flattened(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value not in (None, "", (), []):
            yield prefix + key, value if isinstance(value, str) else msgspec.json.encode(value).decode()


def inputs_text(card: ModelCard) -> str:
    """The features and the covariates, in a few words."""
    recipe = card.recipe.features
    features = (
        f"{recipe.encoder or recipe.tool} features"
        if isinstance(recipe, ImportedRecipe)
        else f"{recipe.encoder.name} at {recipe.tiling.side_um:g} µm"
    )
    return ", ".join((features, *card.recipe.covariates))
