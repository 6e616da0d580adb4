"""`wsipipe status`: account for every slide, feature set and model."""

import shlex
from collections import Counter

from wsipipe.errors import WsipipeError
from wsipipe.mil.config import TRAINING_VERSION
from wsipipe.recipes import AnyFeatureRecipe
from wsipipe.results import MAIN_METRIC, METRIC_TITLES, counted
from wsipipe.stages.attribution import Attribution
from wsipipe.stages.choices import extract_command
from wsipipe.stages.context import PathLike, open_workspace
from wsipipe.stages.currency import Sources
from wsipipe.stages.intake import same_content
from wsipipe.stages.tiling import slide_row
from wsipipe.views.text_table import text_table
from wsipipe.workspace.batch import Outcome
from wsipipe.workspace.features import NOT_EXTRACTED, FeatureSet
from wsipipe.workspace.files import read_json, stems
from wsipipe.workspace.layout import RecipeFile, Workspace
from wsipipe.workspace.migrations import training_version_of
from wsipipe.workspace.models import CARD_FILE, METRICS_FILE, Metrics, ModelCard, damaged_files, files_of
from wsipipe.workspace.predictions import read_drawn, read_predictions
from wsipipe.workspace.results import tile_results

_PROBLEMS_SHOWN = 30


def _tally(states: dict[str, str]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in Counter(states.values()).most_common()) or "no slides"


class _Survey:
    """Gathers the lines, each slide's state in every folder, and the first thing that is left to do."""

    def __init__(self, space: Workspace) -> None:
        self.space, self.sources = space, Sources(space)
        self.cohort = [record for record in self.sources.records.values() if record.in_cohort]
        self._changed = {
            record.slide_id: "changed" for record in self.cohort if record.slide_id in self.sources.replaced
        }
        self.outcome = Outcome(
            space.root, [f"Workspace {space.root}: {counted(len(self.cohort), 'slide')} given to `tile`"]
        )
        self.columns: dict[str, dict[str, str]] = {}
        self.problems: dict[str, str] = {}
        self.has_features = False
        self.current_models: list[str] = []

    def suggest(self, command: str) -> None:
        self.outcome.next_command = self.outcome.next_command or command

    def add_slides(self) -> None:
        records = self.sources.records.values()
        self.outcome.name_all("Only predicted or drawn", (one.slide_id for one in records if not one.in_cohort))
        self.outcome.name_all("One slide under several ids", same_content(self.cohort))
        self.outcome.name_all("Changed since they were processed", self._changed)

    def add_tilings(self) -> None:
        for name, tiling in self.space.tilings().items():
            if tiling.origin != "derived":
                tiles = tile_results(self.space.folder(tiling.recipe))
                rows = [slide_row(tiles, record) for record in self.cohort if record.slide_id not in self._changed]
                self.columns[name] = {row.slide_id: row.status for row in rows} | self._changed
                self.problems |= {row.slide_id: row.remarks for row in rows if row.status not in ("tiled", "waiting")}
                patch_count = sum(row.patch_count for row in rows)
                self.outcome.lines.append(f"Tiles {name}: {_tally(self.columns[name])}; {patch_count:,} patches")

    def add_features(self, name: str, declared: RecipeFile[AnyFeatureRecipe]) -> None:
        features = FeatureSet(self.space, declared.recipe)
        if declared.origin == "derived" and not features.is_imported:
            if count := len(stems(features.folder, ".h5")):
                self.outcome.lines.append(f"Features {name}: {counted(count, 'slide')}, not chosen for training")
            return
        files, obstacles = features.account(self.cohort, verify=False)
        failed = {slide_id: one.reason for slide_id, one in obstacles.items() if one.reason != NOT_EXTRACTED}
        states = {slide_id: "done" if file.header.in_cohort else "for prediction" for slide_id, file in files.items()}
        states |= dict.fromkeys(obstacles, "waiting") | dict.fromkeys(failed, "failed")
        self.columns[name] = states if features.is_imported else states | self._changed
        self.problems, self.has_features = failed | self.problems, True
        self.outcome.lines.append(f"Features {name}: {_tally(self.columns[name])}")
        damaged = (slide_id for slide_id, file in files.items() if file.header.damaged_patches)
        self.outcome.name_all("  With patches left out on damaged tiles", damaged)
        if {"waiting", "changed"} & set(self.columns[name].values()) and not features.is_imported:
            self.suggest(extract_command(declared))

    def add_model(self, name: str) -> None:
        self.outcome.lines.append(f"Model {name}: {self._describe_model(name)}")

    def _describe_model(self, name: str) -> str:
        space, folder = self.space, self.space.model_folder(name)
        card, metrics = read_json(folder / CARD_FILE, ModelCard), read_json(folder / METRICS_FILE, Metrics)
        if not (card and metrics) or damaged_files(folder, files_of(card)):
            return "damaged; copy its folder again, or repeat its `wsipipe train`"
        if not self.sources.has_training_data(card):
            return "out of date, as its slides or their features have changed since it was trained"
        if not self.sources.has_training_labels(card):
            return f"out of date, as the labels in {card.cohort.sheet} have changed since it was trained"
        if training_version_of(card) < TRAINING_VERSION:
            return "out of date, as its training method has been corrected since; repeat its `wsipipe train`"
        self.current_models.append(name)
        evaluation = metrics.evaluation
        if metrics.format_version == 1:  # its figures were pooled over the folds
            from wsipipe.cohort.evaluation import evaluate

            evaluation = evaluate(card.cohort, card.held_out)
        metric, level = MAIN_METRIC[card.cohort.target.task], next(iter(evaluation.levels.values()))
        stored = (
            [header.prediction for header in read_drawn(space.heatmaps_folder(name))],
            read_predictions(space.predictions_folder(name)),
        )
        attribution = Attribution(space, card)
        heatmaps, predictions = (len(list(self.sources.current(card, attribution, found))) for found in stored)
        slide_count = len(card.cohort.slide_ids)
        return (
            f"{METRIC_TITLES[metric]} {level.metrics[metric]} on {counted(slide_count, 'slide')}; "
            f"{counted(heatmaps, 'heatmap')}, {counted(predictions, 'prediction')}"
        )


def status(*, every_slide: bool = False, workspace: PathLike | None = None, config: PathLike | None = None) -> Outcome:
    """Describe the workspace, and change nothing. With `every_slide`, add a row for each."""
    space = open_workspace(workspace, config)[0]
    if not space.root.is_dir():
        raise WsipipeError(f"There is no workspace at {space.root}. Run `wsipipe tile SLIDES`, or give --workspace.")
    survey, models = _Survey(space), space.models()
    survey.add_slides()
    survey.add_tilings()
    for name, declared in space.feature_sets().items():
        survey.add_features(name, declared)
    for name in models:
        survey.add_model(name)

    outcome, problems, columns = survey.outcome, survey.problems, survey.columns
    shown = sorted(problems.items())[: None if every_slide else _PROBLEMS_SHOWN]
    outcome.lines += [f"Failed: {slide_id}: {reason}" for slide_id, reason in shown]
    if len(shown) < len(problems):
        outcome.lines.append(f"{len(problems) - len(shown):,} more failed; --all lists them.")
    if every_slide:
        slide_ids = sorted({record.slide_id for record in survey.cohort}.union(*columns.values()))
        table = ([slide_id, *(states.get(slide_id, "") for states in columns.values())] for slide_id in slide_ids)
        outcome.lines += text_table(["Slide", *columns], table)
    usable = survey.current_models
    view = "view" + (f" --model {shlex.quote(usable[0])}" if usable and len(models) > 1 else "")
    step = "extract" if not survey.has_features else view if usable else "train"
    survey.suggest(f"wsipipe {step if columns else 'tile SLIDES'}")
    return outcome
