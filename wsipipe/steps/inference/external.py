"""Evaluates a model on a cohort that it was not trained on."""

import hashlib
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from wsipipe.cohort.labels import load_cohort, read_case_ids
from wsipipe.cohort.sheets import Sheet
from wsipipe.names import file_name, name_as_text
from wsipipe.results import Cohort, HeldOut, LabelledBag, Score
from wsipipe.steps.inference.scoring import Scoring
from wsipipe.steps.inference.subject import Subject
from wsipipe.views.summary import cohort_lines, exclusion_lines, finding_lines, summary_lines
from wsipipe.workspace.bag_files import BagFiles
from wsipipe.workspace.models import REPORT_FILE
from wsipipe.workspace.patients import Link
from wsipipe.workspace.predictions import Prediction


def read_labels(scoring: Scoring, sheet: Sheet, subjects: list[Subject]) -> dict[str, LabelledBag]:
    """The label of each slide that has one. Also stores the patients that the sheet names, for every later command."""
    fingerprints = {subject.name: subject.fingerprint for subject in subjects}
    cohort, case_ids = load_cohort(sheet, scoring.model.target, fingerprints), read_case_ids(sheet, fingerprints)
    links = (Link(name, fingerprints[name], case_id) for name, case_id in case_ids.items() if fingerprints[name])
    scoring.attribution.patients.add(links)
    return {bag.name: bag for bag in cohort.bags}


def evaluate_predictions(
    scoring: Scoring, sheet: Sheet, subjects: list[Subject], predictions: list[Prediction], failed: dict[str, str]
) -> list[str]:
    """Write the report on those `subjects` that have `predictions` so far, from any shard. Return its summary."""
    from wsipipe.steps.report import write_evaluation  # the plotting library is slow to import

    model = scoring.model
    scored, missing = _split_by_progress(scoring, subjects, predictions, failed)
    if not any(subject.labelled for subject, _ in scored.values()):
        return [f"No slide that {sheet.path} labels has a prediction, so there is nothing to evaluate."]
    cohort = _unseen_cohort(scoring, sheet, [subject for subject, _ in scored.values()], missing)
    if not cohort.bags:
        return [*exclusion_lines(cohort), f"Nothing is left to evaluate. See {model.folder / REPORT_FILE}"]

    # The slides of a pooled bag share one score.
    first_slides, scores = zip(*(scored[bag.slide_ids[0]] for bag in cohort.bags), strict=True)
    held_out = HeldOut([bag.name for bag in cohort.bags], [score.scores for score in scores], scores[0].class_shares)
    has_sites = len({bag.site for bag in cohort.bags if bag.site}) > 1
    means = _mean_features(first_slides) if has_sites else None
    sheet_hash = hashlib.sha256(sheet.path.read_bytes()).hexdigest()[:8]
    folder = scoring.space.predictions_folder(model.name) / file_name(name_as_text(sheet.path.stem), f"-{sheet_hash}")
    metrics = write_evaluation(folder, model.name, model.card, means, external=(cohort, held_out))
    return [
        *cohort_lines(cohort),
        *summary_lines(metrics.evaluation),
        *finding_lines(metrics.site_audit, ()),
        f"Report: {folder / REPORT_FILE}",
    ]


def _split_by_progress(
    scoring: Scoring, subjects: list[Subject], predictions: list[Prediction], failed: dict[str, str]
) -> tuple[dict[str, tuple[Subject, Score]], dict[str, str]]:
    """By name: the slides that have a score, and why the others have none."""
    for subject in subjects:  # another shard may have extracted it meanwhile
        subject.file = subject.file or scoring.stored(subject.name, subject.slide).file
    by_id = {prediction.slide_id: prediction for prediction in predictions}
    scored, missing = {}, dict(failed)
    for subject in subjects:
        prediction = by_id.get(subject.slide_id)
        if prediction and prediction.key == scoring.key(subject):
            scored[subject.name] = subject, prediction.score
        else:
            missing[subject.name] = failed.get(subject.slide_id, "failed or unfinished in another shard")
    return scored, missing


def _unseen_cohort(scoring: Scoring, sheet: Sheet, scored: list[Subject], missing: dict[str, str]) -> Cohort:
    """The labelled slides, less those of the training patients."""
    training = scoring.model.card.cohort
    seen = list(training.bags)
    for subject in scored:
        seen += [replace(bag, fingerprints=(subject.fingerprint,)) for bag in scoring.scorers(subject).kin.bags]
    fingerprints = {subject.name: subject.fingerprint for subject in scored}
    return load_cohort(sheet, training.target, fingerprints, missing, pool_patients=training.pooled, trained_on=seen)


def _mean_features(subjects: Sequence[Subject]) -> np.ndarray:
    from wsipipe.mil.bags import BagStore  # imports torch

    return BagStore(BagFiles([subject.files for subject in subjects]), memory_budget_bytes=0).means()
