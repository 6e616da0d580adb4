"""`wsipipe predict`: score slides, and evaluate the scores if there are labels."""

import hashlib
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from wsipipe.cohort.labels import load_cohort, read_case_ids
from wsipipe.cohort.summary import cohort_lines, exclusion_lines, finding_lines, summary_lines
from wsipipe.cohort.tables import Cell, csv_text, label_cells, prediction_cells
from wsipipe.errors import UsageError
from wsipipe.names import file_name, name_as_text
from wsipipe.results import Bag, HeldOut
from wsipipe.settings import PredictSettings
from wsipipe.stages.attribution import Attribution
from wsipipe.stages.context import PathLike, SlidePaths, as_paths, existing, open_workspace, require_gpu
from wsipipe.stages.currency import Sources
from wsipipe.stages.model import Model, find_model
from wsipipe.stages.scoring import Scoring, Subject
from wsipipe.workspace.bag_files import BagFiles
from wsipipe.workspace.batch import Outcome, for_each_slide
from wsipipe.workspace.files import read_json, write_bytes, write_json
from wsipipe.workspace.models import REPORT_FILE
from wsipipe.workspace.patients import Link
from wsipipe.workspace.predictions import Prediction, prediction_path, read_predictions
from wsipipe.workspace.results import rebuild


def predict(
    slides: SlidePaths = (), *, workspace: PathLike | None = None, config: PathLike | None = None, **options: Any
) -> Outcome:
    """Score slide files or folders, or else a stored feature set. `options` are PredictSettings."""
    space, configured = open_workspace(workspace, config)
    settings = configured.settings(PredictSettings, options)
    require_gpu(settings.gpu)
    sheet = existing(settings.labels, "--labels") if settings.labels else None
    model = find_model(space, configured, settings.model, settings.gpu, settings.threads)
    scoring, folder = Scoring(space, model, settings.features), space.predictions_folder(model.name)
    scoring.refuse_unusable(settings, ["weights", "roi", "slide_mpp", "mpp_sheet"])
    outcome = Outcome(space.predictions_table(model.name), next_command="wsipipe view")
    subjects = _subjects(scoring, as_paths(slides), settings, outcome)
    labels = _read_labels(scoring, sheet, subjects) if sheet and subjects else None
    mine = scoring.with_features(scoring.gather(subjects, labels, settings.shard), settings, configured, outcome)

    def score(subject: Subject) -> Prediction:
        earlier = subject.earlier
        fresh = earlier if earlier and earlier.key == scoring.key(subject) else None
        prediction = replace(fresh, labelled=subject.labelled) if fresh else scoring.explain(subject)[0]
        if prediction != earlier:
            write_json(prediction_path(folder, subject.slide_id), prediction)
        outcome.count(subject.slide_id, reused=bool(fresh))
        return prediction

    scored = list(for_each_slide("Predicting", mine, score, outcome))
    known = {prediction.slide_id: prediction for _, prediction in scored}
    space.create()
    rebuild(folder / "slides", lambda: write_bytes(outcome.path, _table(model, _all_current(scoring, known)).encode()))
    scoring.describe(scored, f"Predictions in {outcome.path}", outcome)
    if sheet and scored:
        lines: list[str] = []
        rebuild(folder / "slides", lambda: _evaluate(scoring, sheet, subjects, outcome.failed, lines))
        outcome.lines += lines
    return outcome


def _subjects(scoring: Scoring, paths: list[Path], settings: PredictSettings, outcome: Outcome) -> list[Subject]:
    if paths:
        # Labels and pooled patients concern slides of other shards too.
        shard = None if settings.labels or scoring.model.card.cohort.pooled else settings.shard
        return scoring.take_in(paths, shard, settings, outcome)
    if not (scoring.features.is_imported and (names := scoring.features.imported(verify=False))):
        raise UsageError(
            "Name the slides to predict. For a model of imported features, import some or give --features."
        )
    return [scoring.stored(name) for name in names]


def _read_labels(scoring: Scoring, sheet: Path, subjects: list[Subject]) -> dict[str, Bag]:
    """Also stores the patients that the sheet names, for every later command."""
    target, fingerprints = scoring.model.target, {subject.name: subject.fingerprint for subject in subjects}
    cohort, case_ids = load_cohort(sheet, target, fingerprints), read_case_ids(sheet, target, fingerprints)
    links = (Link(name, fingerprints[name], case_id) for name, case_id in case_ids.items() if fingerprints[name])
    scoring.attribution.patients.add(links)
    return {bag.name: bag for bag in cohort.bags}


def _all_current(scoring: Scoring, known: dict[str, Prediction]) -> list[Prediction]:
    """This run's predictions, and those of other runs that still hold."""
    space, model = scoring.space, scoring.model
    others = read_predictions(space.predictions_folder(model.name), leave_out=known)
    current = (
        Sources(space, just_checked=known).current(model.card, Attribution(space, model.card), others) if others else ()
    )
    by_id = {prediction.slide_id: prediction for prediction in current} | known
    return [by_id[slide_id] for slide_id in sorted(by_id)]


def _table(model: Model, predictions: list[Prediction]) -> str:
    def row(prediction: Prediction) -> dict[str, Cell]:
        score, bag = prediction.score, prediction.labelled
        held_out = [str(model.card.plan.folds[index].fold) for index in score.folds if prediction.basis == "held out"]
        return {
            "slide_id": prediction.slide_id,
            "case_id": bag.case_id if bag else None,
            "fold": " ".join(held_out),
            **label_cells(model.target, bag),
            **prediction_cells(model.target, score.scores, score.class_shares),
            "spread": score.spread,
            "novelty": score.novelty,
            "unlike_training": int(score.novelty > 1),
            "basis": prediction.basis,
            "path": prediction.path,
        }

    return csv_text([row(prediction) for prediction in predictions])


def _evaluate(scoring: Scoring, sheet: Path, subjects: list[Subject], failed: dict[str, str], lines: list[str]) -> None:
    """Evaluate the slides that are predicted so far, by any shard, and put the summary in `lines`."""
    from wsipipe.stages.reporting import write_evaluation  # the plotting library is slow to import

    model, folder = scoring.model, scoring.space.predictions_folder(scoring.model.name)
    for subject in subjects:
        subject.file = subject.file or scoring.stored(subject.name, subject.slide).file
    scored, missing, seen = {}, dict(failed), list(model.card.cohort.bags)
    for subject in subjects:
        prediction = read_json(prediction_path(folder, subject.slide_id), Prediction)
        if not (prediction and prediction.key == scoring.key(subject)):
            missing[subject.name] = failed.get(subject.slide_id, "failed or unfinished in another shard")
            continue
        scored[subject.name] = subject, prediction.score
        seen += [replace(bag, fingerprints=(subject.fingerprint,)) for bag in scoring.scorers(subject).kin.bags]
    if not any(subject.labelled for subject, _ in scored.values()):
        lines[:] = [f"No slide that {sheet} labels has a prediction, so there is nothing to evaluate."]
        return
    fingerprints = {name: subject.fingerprint for name, (subject, _) in scored.items()}
    pooled = model.card.cohort.pooled
    cohort = load_cohort(sheet, model.target, fingerprints, missing, pool_patients=pooled, trained_on=seen)
    if not cohort.bags:
        lines[:] = [*exclusion_lines(cohort), f"Nothing is left to evaluate. See {model.folder / REPORT_FILE}"]
        return
    firsts, scores = zip(*(scored[bag.slide_ids[0]] for bag in cohort.bags), strict=True)
    held_out = HeldOut([bag.name for bag in cohort.bags], [score.scores for score in scores], scores[0].class_shares)
    means = None
    if len({bag.site for bag in cohort.bags if bag.site}) > 1:
        from wsipipe.mil.bags import BagStore  # imports torch

        means = BagStore(BagFiles([scoring.files(subject) for subject in firsts]), memory_budget_bytes=0).means()
    results = folder / file_name(name_as_text(sheet.stem), f"-{hashlib.sha256(sheet.read_bytes()).hexdigest()[:8]}")
    metrics = write_evaluation(results, model.name, model.card, means, external=(cohort, held_out))
    lines[:] = [
        *cohort_lines(cohort),
        *summary_lines(metrics.evaluation),
        *finding_lines(metrics.site_audit, ()),
        f"Report: {results / REPORT_FILE}",
    ]
