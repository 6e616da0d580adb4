"""A risk group is a patient's, and goes by the mean risk of their slides."""

import statistics
from collections import defaultdict

from wsipipe.steps.inference.attribution import Attribution
from wsipipe.steps.inference.current import current_predictions
from wsipipe.steps.inference.standings import held_out_scores
from wsipipe.workspace.inventory import Inventory


def patient_risks(model_name: str, attribution: Attribution, inventory: Inventory) -> dict[str, float]:
    """By slide id: the mean risk of its patient. It is empty unless the model gives each slide a risk of its own.

    A training patient's mean is over the slides of the cohort, as in the model's report, and another patient's over
    the slides that have been scored so far.
    """
    card = attribution.trained
    if card.cohort.target.task != "survival" or card.cohort.pooled:
        return {}
    held_out, bags = held_out_scores(card), {bag.name: bag for bag in card.cohort.bags}
    risks = {slide_id: score.scores[0] for slide_id, score in held_out.items()}
    patients: dict[str, object] = {slide_id: bags[slide_id].case_id for slide_id in held_out}
    for prediction in current_predictions(model_name, attribution, inventory):
        slide_id, bag, labelled = prediction.slide_id, bags.get(prediction.slide_id), prediction.labelled
        risks[slide_id] = prediction.score.scores[0]
        if bag and labelled and labelled.fingerprints == bag.fingerprints:
            patients[slide_id] = bag.case_id
        else:
            patients[slide_id] = prediction.features, labelled and labelled.site, prediction.patient or (slide_id,)
    of_patient = defaultdict(list)
    for slide_id, risk in risks.items():
        of_patient[patients[slide_id]].append(risk)
    return {slide_id: statistics.fmean(of_patient[patient]) for slide_id, patient in patients.items()}
