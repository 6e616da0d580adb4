"""`wsipipe predict`: score slides, and evaluate the scores if there are labels."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from wsipipe.errors import UsageError, WsipipeError
from wsipipe.resources import cpu_allowance
from wsipipe.settings import PredictSettings
from wsipipe.steps.context import (
    Context,
    OwnAggregator,
    OwnEncoder,
    Places,
    SlidePaths,
    as_paths,
    command,
    given_sheet,
    require_gpu,
)
from wsipipe.steps.inference.external import evaluate_predictions, has_labels, read_labels, read_sheet_for
from wsipipe.steps.inference.model import Model, find_model
from wsipipe.steps.inference.prediction_table import all_current, prediction_rows
from wsipipe.steps.inference.scoring import Scoring
from wsipipe.steps.inference.subject import Subject
from wsipipe.steps.inference.verdicts import describe_scores
from wsipipe.user_files import SheetSource
from wsipipe.views.frames import data_frame
from wsipipe.views.tables import Row, csv_text
from wsipipe.workspace.batch import for_each_slide
from wsipipe.workspace.files import write_bytes, write_json
from wsipipe.workspace.outcome import Outcome, some_of
from wsipipe.workspace.predictions import Prediction, prediction_path
from wsipipe.workspace.result_folder import rebuild

if TYPE_CHECKING:
    import pandas

_ABOUT_THE_SHEET = ("subgroups", "slide_column", "case_column", "site_column", "mixed_roi")


@dataclass
class PredictArguments(PredictSettings, OwnAggregator, OwnEncoder, Places):
    """What `predict` takes."""

    slides: SlidePaths = ()


@dataclass(repr=False)
class PredictOutcome(Outcome):
    """What `predict` made."""

    rows: list[Row] = field(default_factory=list)

    @property
    def predictions(self) -> "pandas.DataFrame":
        """The table at `path`: this run's slides, and those of earlier runs that still hold."""
        return data_frame(self.rows)


@command(PredictArguments, PredictSettings)
def predict(settings: PredictArguments, context: Context) -> PredictOutcome:
    """Score slide files or folders, or else the model's imported features."""
    space, config, _ = context
    require_gpu(settings.gpu)
    sheet_path = given_sheet(settings.labels, "--labels") if settings.labels else None
    if not sheet_path and (given := [name for name in _ABOUT_THE_SHEET if name in context.given]):
        raise UsageError(f"--{given[0].replace('_', '-')} needs a sheet. Add --labels, or leave it out.")
    model = find_model(
        space, config, settings.model, gpu=settings.gpu, threads=settings.threads, aggregator=settings.aggregator
    )
    model.require_aggregator()
    has_slides = bool(settings.slides or settings.manifest)
    scoring, folder = (
        Scoring(space, model, settings.features, settings.encoder, has_slides),
        space.predictions_folder(model.name),
    )
    scoring.refuse_unusable(settings, ["weights", "roi", "slide_mpp", "mpp_sheet"])
    outcome = PredictOutcome(space.predictions_table(model.name), next_command="wsipipe view")

    subjects = _subjects(scoring, as_paths(settings.slides), settings, outcome)
    sheet = read_sheet_for(model, sheet_path, settings) if sheet_path and subjects else None
    labels = read_labels(scoring, sheet, subjects) if sheet else None
    in_shard = scoring.gather(subjects, labels, settings.shard, regroup=True)
    if sheet and model.covariates.names:
        scoring.read_covariates(sheet, subjects)
    in_shard = _with_covariates(model, in_shard, sheet_path, outcome)
    in_shard = scoring.with_features(in_shard, settings, config, outcome)
    scored = list(for_each_slide("Predicting", in_shard, lambda one: _score(scoring, one, folder, outcome), outcome))
    named, aside = {subject.slide_id for subject in subjects}, Outcome(folder, failed=outcome.failed)
    others = [other for other in scoring.affected_by(in_shard) if other.slide_id not in named]
    rescored = list(for_each_slide("Predicting", others, lambda one: _score(scoring, one, folder, aside), aside))

    def write_table_and_report() -> list[str]:
        current = all_current(scoring, [prediction for _, prediction in scored])
        outcome.rows = prediction_rows(scoring, current)
        write_bytes(outcome.path, csv_text(outcome.rows).encode())
        if not (sheet and scored and has_labels(model, sheet)):
            return []
        return evaluate_predictions(scoring, sheet, subjects, current, outcome.failed, settings)

    space.create()
    evaluation_lines = rebuild(folder / "slides", write_table_and_report)
    describe_scores(scoring, scored, f"Predictions in {outcome.path}", outcome)
    changed = [prediction for subject, prediction in (*scored, *rescored) if prediction != subject.earlier]
    if changed and space.heatmaps_folder(model.name).is_dir():
        from wsipipe.steps.inference.heatmap_index import follow_predictions  # the image libraries are slow to import

        follow_predictions(scoring, changed, settings.threads or cpu_allowance(), outcome)
    outcome.lines += evaluation_lines
    return outcome


def _subjects(scoring: Scoring, paths: list[Path], settings: PredictSettings, outcome: Outcome) -> list[Subject]:
    if paths or settings.manifest:
        # Labels and pooled patients concern slides of other shards too.
        shard = None if settings.labels or scoring.model.card.cohort.pooled else settings.shard
        return scoring.take_in(paths, shard, settings, outcome)
    imported = scoring.features.imported(verify=False) if scoring.features.is_imported else {}
    if not imported:
        raise UsageError(
            "Name the slides to predict. For a model of imported features, import some or give --features."
        )
    return [scoring.stored(name) for name in imported]


def _with_covariates(
    model: Model, subjects: list[Subject], sheet: SheetSource | None, outcome: Outcome
) -> list[Subject]:
    """Those that can be scored. A slide's score alone would pass for the model's."""
    if not model.covariates.names:
        return subjects
    remedy = f"Give it a row in {sheet}" if sheet else "Give a sheet that has them with --labels"
    reason = f"{model.name} needs the covariates {', '.join(model.covariates.names)} of each slide. {remedy}."
    lacking = [subject.slide_id for subject in subjects if subject.covariates is None]
    if lacking and len(lacking) == len(subjects):
        raise WsipipeError(f"{some_of(lacking)}: {reason}")
    outcome.failed |= dict.fromkeys(lacking, reason)
    return [subject for subject in subjects if subject.covariates is not None]


def _score(scoring: Scoring, subject: Subject, folder: Path, outcome: Outcome) -> Prediction:
    earlier = subject.earlier
    fresh = earlier if earlier and scoring.is_current(earlier, subject) else None
    prediction = scoring.with_identity(fresh, subject) if fresh else scoring.predict(subject)
    if prediction != earlier:
        write_json(prediction_path(folder, subject.slide_id), prediction)
    outcome.count(subject.slide_id, reused=bool(fresh))
    return prediction
