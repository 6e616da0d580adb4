"""Evaluates a model on a cohort that it was not trained on."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from wsipipe.cohort.cells import blank_cells
from wsipipe.cohort.labels import load_cohort, read_patients
from wsipipe.cohort.patient_checks import require_same_people, require_unique_case_ids
from wsipipe.cohort.sheets import Sheet, read_sheet
from wsipipe.cohort.targets import target_columns
from wsipipe.cohort.variables import column_names, with_subgroups
from wsipipe.names import file_name, name_as_text
from wsipipe.results import Cohort, HeldOut, LabelledBag, Score, mean_rule
from wsipipe.settings import PredictSettings, listed
from wsipipe.steps.cropping import require_cut_alike
from wsipipe.steps.inference.model import Model
from wsipipe.steps.inference.scoring import Scoring
from wsipipe.steps.inference.subject import Subject
from wsipipe.steps.reports.lines import finding_lines
from wsipipe.user_files import SheetSource
from wsipipe.views.summary import cohort_lines, exclusion_lines
from wsipipe.workspace.bag_files import BagFiles
from wsipipe.workspace.copies import separate_cores
from wsipipe.workspace.files import write_json
from wsipipe.workspace.models import MODEL_CARD_FILE, REPORT_FILE
from wsipipe.workspace.patients import Link
from wsipipe.workspace.predictions import TESTED_FILE, Prediction, TestedSlides


def read_sheet_for(model: Model, source: SheetSource, settings: PredictSettings) -> Sheet:
    """With the model's covariates if it has any, and else with its target. The headings of training are tried too."""
    sheet = read_sheet(
        source,
        model.covariates.names or target_columns(model.target),
        headings=settings.headings,
        likely_headings=model.card.cohort.headings,
        remedy=f"add it: {model.name} needs it as {'a covariate' if model.covariates.names else 'its label'}",
    )
    column_names(sheet, listed(settings.subgroups), "--subgroups")  # a mistake should show before any extraction
    return sheet


def has_labels(model: Model, sheet: Sheet) -> bool:
    """A sheet of covariates need not have any."""
    columns = target_columns(model.target)
    is_labelled = all(map(sheet.has, columns)) and _is_filled(sheet, columns[-1], model.classes)
    return is_labelled or not model.covariates.names


def read_labels(scoring: Scoring, sheet: Sheet, subjects: list[Subject]) -> dict[str, LabelledBag]:
    """The label of each slide that has one. Also stores the patients that the sheet names, for every later command."""
    fingerprints = {subject.name: subject.fingerprint for subject in subjects}
    bags = load_cohort(sheet, scoring.model.target, fingerprints).bags if has_labels(scoring.model, sheet) else ()
    patients, attribution = read_patients(sheet, fingerprints), scoring.attribution
    named = [bag for bag in attribution.trained.cohort.bags if not bag.case_is_assumed]
    require_unique_case_ids(
        sheet,
        (patient for name, patient in patients.items() if not attribution.is_own_scan(name, fingerprints[name])),
        [(bag.case_id, bag.site) for bag in named],
    )
    new_scans = (bag for bag in bags if not attribution.is_own_scan(bag.name, fingerprints[bag.name]))
    require_same_people(sheet, new_scans, named)
    links = (Link(name, fingerprints[name], one.case_id) for name, one in patients.items() if fingerprints[name])
    attribution.patients.add(links)
    return {bag.name: bag for bag in bags}


def evaluate_predictions(
    scoring: Scoring,
    sheet: Sheet,
    subjects: list[Subject],
    predictions: list[Prediction],
    failed: dict[str, str],
    settings: PredictSettings,
) -> list[str]:
    """Write the report on those `subjects` that have `predictions` so far, from any shard. Return its summary."""
    from wsipipe.steps.reports.analysis import Tested
    from wsipipe.steps.reports.writing import write_evaluation  # the plotting library is slow to import

    model = scoring.model
    scored, missing = _split_by_progress(scoring, subjects, predictions, failed)
    if not any(subject.labelled for subject, _ in scored.values()):
        return [f"No slide that {sheet.path} labels has a prediction, so there is nothing to evaluate."]
    cohort = _unseen_cohort(scoring, sheet, [subject for subject, _ in scored.values()], missing)
    if not cohort.bags:
        own_figures = model.folder / (MODEL_CARD_FILE if model.card.exported else REPORT_FILE)
        return [*exclusion_lines(cohort), f"Nothing is left to evaluate. See {own_figures}"]

    records = [slide.record for slide_id in cohort.slide_ids if (slide := scored[slide_id][0].slide)]
    if not settings.mixed_roi:
        require_cut_alike(scoring.space, scoring.features.recipe, records)

    # The slides of a pooled bag share one score.
    first_slides, scores = zip(*(scored[bag.slide_ids[0]] for bag in cohort.bags), strict=True)
    names, card = [bag.name for bag in cohort.bags], model.card
    covariates = {name: subject.covariates or {} for name, subject in zip(names, first_slides, strict=True)}
    cohort = replace(
        cohort,
        covariates={column: {name: covariates[name][column] for name in names} for column in model.covariates.names},
    )
    cohort = with_subgroups(
        cohort, sheet, listed(settings.subgroups) or [name for name in card.cohort.subgroups if _is_filled(sheet, name)]
    )

    def as_one_fold(values: list[list[float]], folds: list[HeldOut]) -> list[HeldOut]:
        class_shares, risk_cutoff = mean_rule(folds)
        return [HeldOut(names, values, class_shares, risk_cutoff=risk_cutoff)]

    tested = Tested(
        cohort,
        held_out=as_one_fold([score.scores for score in scores], card.held_out),
        alone={arm: as_one_fold([score.alone[arm] for score in scores], folds) for arm, folds in card.alone.items()},
        codings=dict(enumerate(card.codings[:1])),
        is_outside=True,
        is_held_out=not scoring.attribution.trained.exported,
        slides_with_regions=sum(bool(record.regions) for record in records),
    )
    has_sites = len({bag.site for bag in cohort.bags if bag.site}) > 1
    means = _mean_features(first_slides) if has_sites else None
    folder = scoring.space.predictions_folder(model.name) / file_name(name_as_text(sheet.path.stem), f"-{sheet.digest}")
    write_json(folder / TESTED_FILE, TestedSlides([subject.slide_id for subject in subjects]))
    metrics = write_evaluation(folder, model.name, card, means, outside=tested)
    return [*cohort_lines(cohort), *finding_lines(metrics, tested.is_held_out), f"Report: {folder / REPORT_FILE}"]


def _is_filled(sheet: Sheet, column: str, classes: Sequence[str] = ()) -> bool:
    return not all(blank_cells(sheet.column(column), classes))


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
        if prediction and scoring.is_current(prediction, subject):
            scored[subject.name] = subject, prediction.score
        else:
            missing[subject.name] = failed.get(subject.slide_id, "failed or unfinished in another shard")
    return scored, missing


def _unseen_cohort(scoring: Scoring, sheet: Sheet, scored: list[Subject], missing: dict[str, str]) -> Cohort:
    """The labelled slides, less those of the training patients."""
    training, fingerprints = scoring.model.card.cohort, {subject.name: subject.fingerprint for subject in scored}
    files = {subject.name: subject.file for subject in scored if subject.file}
    return load_cohort(
        sheet,
        training.target,
        fingerprints,
        missing,
        pool_patients=training.pooled,
        trained_on={subject.name for subject in scored if scoring.scorers(subject).kin.bags},
        cores=None if scoring.features.is_imported else separate_cores(fingerprints, files),
    )


def _mean_features(subjects: Sequence[Subject]) -> np.ndarray:
    from wsipipe.mil.bags import BagStore  # imports torch

    return BagStore(BagFiles([subject.files for subject in subjects]), memory_budget_bytes=0).means()
