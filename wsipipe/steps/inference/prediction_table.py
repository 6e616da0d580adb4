"""The table of all that a model has predicted in a workspace."""

from wsipipe.results import risk_group
from wsipipe.steps.inference.attribution import Attribution
from wsipipe.steps.inference.current import still_current
from wsipipe.steps.inference.patient_risks import patient_risks
from wsipipe.steps.inference.scoring import Scoring
from wsipipe.views.tables import Row, arm_cells, label_cells, prediction_cells
from wsipipe.workspace.predictions import Prediction, read_predictions


def all_current(scoring: Scoring, of_this_run: list[Prediction]) -> list[Prediction]:
    """This run's predictions and those of other runs that still hold, by slide id."""
    space, model = scoring.space, scoring.model
    by_id = {prediction.slide_id: prediction for prediction in of_this_run}
    if others := read_predictions(space.predictions_folder(model.name), leave_out=by_id):
        attribution = Attribution(space, model.card)  # another shard may have named patients meanwhile
        current = still_current(others, attribution, scoring.inventory(just_checked=by_id))
        by_id = {prediction.slide_id: prediction for prediction in current} | by_id
    return [by_id[slide_id] for slide_id in sorted(by_id)]


def prediction_rows(scoring: Scoring, predictions: list[Prediction]) -> list[Row]:
    """A row for each prediction."""
    model = scoring.model
    risks = patient_risks(model.name, scoring.attribution, scoring.inventory())

    def row(prediction: Prediction) -> Row:
        score, bag = prediction.score, prediction.labelled
        held_out = [str(model.card.plan.folds[index].fold) for index in score.folds if prediction.basis == "held out"]
        group = risk_group(risks.get(prediction.slide_id, score.scores[0]), score.risk_cutoff)
        return {
            "slide_id": prediction.slide_id,
            "case_id": prediction.patient,
            "fold": " ".join(held_out),
            **label_cells(model.target, bag),
            **prediction_cells(model.target, score.scores, score.class_shares),
            "spread": score.spread,
            "novelty": score.novelty,
            "unlike_training": int(score.is_unlike_training),
            "basis": prediction.basis,
            "path": prediction.path,
            **({"risk_group": group} if model.target.task == "survival" else {}),
            **arm_cells(model.target, score.alone),
        }

    return [row(prediction) for prediction in predictions]
