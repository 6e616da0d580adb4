"""The sentences of the methods paragraph that describe the features, the cohort and the statistics."""

from wsipipe.recipes import AnyFeatureRecipe, ImportedRecipe
from wsipipe.results import Cohort, Evaluation, Plan, counted


def statistics_sentences(
    cohort: Cohort, evaluation: Evaluation, plan: Plan | None, compared: bool, is_calibrated: bool
) -> list[str]:
    """`plan` is None for a labelled prediction. `compared` says that the report has paired tests."""
    target, cross_validated = cohort.target, len(evaluation.by_fold) > 1
    slides, patients = len(cohort.slide_ids), len({bag.case_id for bag in cohort.bags})
    sentences = [f"The cohort held {counted(slides, 'slide')} from {counted(patients, 'patient')}."]
    if cohort.pooled:
        sentences.append("Each patient's slides were pooled into one bag.")
    if plan:
        sentences += [
            f"Performance was estimated with {plan.description}.",
            "Each fold set aside a validation set of other patients, and the test slides chose nothing."
            if is_calibrated
            else "Each fold trained on all the slides that it did not test, and the test slides chose nothing.",
        ]
    else:
        sentences.append("The model was applied unchanged, leaving out the slides and patients that it was trained on.")
    if target.task == "classification":
        sentences += [
            "Probabilities were calibrated on each fold's validation set with a regularised temperature and bias."
            if is_calibrated
            else "Probabilities were shifted to the classes' frequencies in training, and not otherwise calibrated.",
            "The predicted class was the one whose probability most exceeded its share of the training set.",
            f"The positive class was {target.classes[1]}."
            if len(target.classes) == 2
            else "AUC, F1, sensitivity and specificity are means over the classes, each against the rest.",
        ]
    if target.task == "survival":
        sentences.append(
            "Discrimination was measured by Harrell's C-index, and patients above and below the median risk "
            f"{'of their fold ' if cross_validated else ''}were compared with a log-rank test."
        )
    intervals = f"95% intervals came from {evaluation.resamples:,} Bayesian bootstrap resamples of patients"
    if cross_validated:
        sentences.append("Metrics were computed within each test fold, and are given as the mean and SD of the folds.")
        intervals += ", were widened for the variation between folds that this leaves unexplained,"
        intervals += " included chance unless a figure was clear of it at twice the variance,"
    sentences.append(f"{intervals} and were never narrower than an exact binomial bound for the number of patients.")
    if compared:
        sentences.append(
            "Models were compared by their differences within folds, with a two-sided test on that interval."
        )
    return sentences


def feature_sentences(recipe: AnyFeatureRecipe, width: int) -> list[str]:
    """How the patches were cut and encoded, or where their features came from."""
    if isinstance(recipe, ImportedRecipe):
        stated = ", ".join(filter(None, (recipe.encoder and f"encoder {recipe.encoder}", recipe.patch)))
        return [
            f"Patch features of {width:,} values were imported from {recipe.tool} files{stated and f' ({stated})'}."
        ]
    tiling, encoder = recipe.tiling, recipe.encoder
    overlap = f" and overlapping by {tiling.overlap_px} px" if tiling.overlap_px else ""
    dropped = {"pen marks": not tiling.keep_ink, "blurred patches": tiling.drop_blurred}
    left_out = " and ".join(name for name, is_dropped in dropped.items() if is_dropped)
    weights = "weights from a local file" if recipe.weights_file else f"weights {encoder.hub_repo or encoder.timm_name}"
    details = ["a custom module" if encoder.probe else weights]
    if recipe.precision == "int8":
        details.append("8-bit quantised")
    if recipe.icc:
        details.append("colour profiles applied")
    return [
        f"Tissue was detected automatically{left_out and f', leaving out {left_out},'} and cut into patches of "
        f"{tiling.size_px} px at {tiling.mpp:g} µm per pixel ({tiling.side_um:g} µm){overlap}, each at least "
        f"{tiling.min_tissue:.0%} tissue.",
        *(
            [f"At most {tiling.max_patches:,} patches of a slide were kept, evenly spread."]
            if tiling.max_patches
            else []
        ),
        f"A frozen {encoder.name} encoder ({'; '.join(details)}) gave {width:,} features for each patch.",
    ]
