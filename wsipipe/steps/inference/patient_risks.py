"""A risk group is a patient's, and goes by the mean risk of their slides."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable

from wsipipe.cohort.ids import id_key
from wsipipe.steps.inference.attribution import Attribution
from wsipipe.steps.inference.current import current_predictions
from wsipipe.steps.inference.standings import held_out_scores
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.predictions import Prediction


def patient_risks(model_name: str, attribution: Attribution, inventory: Inventory) -> dict[str, float]:
    """By slide id: the mean risk of its patient. It is empty unless the model gives each slide a risk of its own.

    A training patient's mean is over the slides of the cohort, as in the model's report, and another patient's over
    the slides that have been scored so far.
    """
    card = attribution.trained
    if card.cohort.target.task != "survival" or card.cohort.pooled:
        return {}
    bags = {bag.name: bag for bag in card.cohort.bags}
    of_cohort = {slide_id: score.scores[0] for slide_id, score in held_out_scores(card).items()}
    others = []
    for prediction in current_predictions(model_name, attribution, inventory):
        bag, labelled = bags.get(prediction.slide_id), prediction.labelled
        if bag and labelled and labelled.fingerprints == bag.fingerprints:
            of_cohort[prediction.slide_id] = prediction.score.scores[0]
        else:
            others.append(prediction)
    trained = _means((id_key(bags[slide_id].case_id), risk) for slide_id, risk in of_cohort.items())
    new = _means((_patient_of(prediction), prediction.score.scores[0]) for prediction in others)

    def risk_of(prediction: Prediction) -> float:
        own = new[_patient_of(prediction)]
        return own if prediction.basis == "new" else trained.get(id_key(prediction.patient or ""), own)

    risks = {slide_id: trained[id_key(bags[slide_id].case_id)] for slide_id in of_cohort}
    return risks | {prediction.slide_id: risk_of(prediction) for prediction in others}


def _patient_of(prediction: Prediction) -> Hashable:
    """Cohorts that were imported apart may have the same patient numbers."""
    return (prediction.features, id_key(prediction.patient)) if prediction.patient else prediction.slide_id


def _means(risks: Iterable[tuple[Hashable, float]]) -> dict[Hashable, float]:
    by_patient = defaultdict(list)
    for patient, risk in risks:
        by_patient[patient].append(risk)
    return {patient: statistics.fmean(own) for patient, own in by_patient.items()}
