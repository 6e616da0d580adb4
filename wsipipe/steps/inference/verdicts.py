"""What `predict` and `heatmap` say of the slides that they scored."""

from collections.abc import Sequence

from wsipipe.recipes import FeatureRecipe
from wsipipe.steps.inference.scoring import Scoring
from wsipipe.steps.inference.subject import Subject
from wsipipe.views.verdict import UNKNOWN_TRAINING_SET, verdict
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.predictions import Prediction

_VERDICTS_SHOWN = 10


def describe_scores(
    scoring: Scoring, scored: Sequence[tuple[Subject, Prediction]], where: str, outcome: Outcome
) -> None:
    """Put the verdicts and the tally before the outcome's other lines, and the cautions after them."""
    model, predictions = scoring.model, [prediction for _, prediction in scored]
    shown = predictions if len(predictions) <= _VERDICTS_SHOWN else []
    verdicts = [
        f"{one.slide_id}: {verdict(model.target, one.score.scores, one.score.class_shares)}; {model.basis_text(one)}"
        for one in shown
    ]
    outcome.lines[:0] = [*verdicts, f"Slides: {outcome.tally()}. {where}"]
    guessed = (subject.slide_id for subject, _ in scored if scoring.scorers(subject).kin.is_guess)
    outcome.name_all(
        "Named like a training slide or patient, so taken for that patient; a case_id in `predict --labels` settles it",
        guessed,
    )
    trained_on = (one.slide_id for one in predictions if one.basis == "trained on")
    outcome.name_all("The model trained on these slides or their patients, so their scores flatter it", trained_on)
    unlike = (one.slide_id for one in predictions if one.score.is_unlike_training)
    outcome.name_all("Unlike the training set, so not to be trusted", unlike)
    model.covariates.name_doubts({one.slide_id: one.covariates for one in predictions if one.covariates}, outcome)
    if 2 * (model.card.slides_with_regions or 0) > model.card.counts[-1].slides:
        whole = (one.slide_id for one, _ in scored if one.slide and not one.slide.record.regions)
        outcome.name_all("Scored whole, although the model was trained within regions; give theirs with --roi", whole)
    if any(one.basis == "unknown" for one in predictions):
        outcome.lines.append(UNKNOWN_TRAINING_SET)
    if scoring.features.is_imported and isinstance(model.card.recipe.features, FeatureRecipe):
        outcome.lines.append("These features were imported, so their weights and preprocessing could not be checked.")
    if outcome.next_command and model.option:
        outcome.next_command += f" {model.option}"
