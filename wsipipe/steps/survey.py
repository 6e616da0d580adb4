"""Takes stock of a workspace's slides, features and models."""

from collections import Counter

from wsipipe.errors import DamagedModelError
from wsipipe.mil.config import TRAINING_VERSION
from wsipipe.recipes import AnyFeatureRecipe
from wsipipe.results import counted
from wsipipe.steps.inference.attribution import Attribution
from wsipipe.steps.inference.current import current_heatmaps, still_current
from wsipipe.steps.inference.model import Model
from wsipipe.steps.patches.tiler import slide_row
from wsipipe.steps.selection import extract_command
from wsipipe.views.summary import main_figure
from wsipipe.workspace.copies import same_content
from wsipipe.workspace.features import NOT_EXTRACTED, FeatureSet
from wsipipe.workspace.files import stems
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.layout import RecipeFile, Workspace
from wsipipe.workspace.migrations import training_version_of
from wsipipe.workspace.models import damaged_files, files_of
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.predictions import read_predictions
from wsipipe.workspace.result_folder import grid_results


def _tally(states: dict[str, str]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in Counter(states.values()).most_common()) or "no slides"


class Survey:
    """Gathers the lines, each slide's state in every folder, and the first thing that is left to do."""

    def __init__(self, space: Workspace) -> None:
        self.space, self.inventory = space, Inventory(space)
        self.cohort = [record for record in self.inventory.records.values() if record.in_cohort]
        self._changed = {
            record.slide_id: "changed" for record in self.cohort if record.slide_id in self.inventory.replaced
        }
        self.outcome = Outcome(
            space.root, [f"Workspace {space.root}: {counted(len(self.cohort), 'slide')} given to `tile`"]
        )
        self.columns: dict[str, dict[str, str]] = {}
        self.problems: dict[str, str] = {}
        self.has_features = False
        self.current_models: list[str] = []

    def suggest(self, command: str) -> None:
        """Name the next command, unless an earlier step has already asked for one."""
        self.outcome.next_command = self.outcome.next_command or command

    def add_slides(self) -> None:
        """Name the slides that are outside the cohort, duplicated or changed."""
        records = self.inventory.records.values()
        self.outcome.name_all("Only predicted or drawn", (one.slide_id for one in records if not one.in_cohort))
        self.outcome.name_all("One slide under several ids", same_content(self.cohort))
        self.outcome.name_all("Changed since they were processed", self._changed)

    def add_tilings(self) -> None:
        """Add a line and a column for each tiling that was asked for."""
        for name, tiling in self.space.tilings().items():
            if tiling.origin != "derived":
                grids = grid_results(self.space.folder(tiling.recipe))
                rows = [slide_row(grids, record) for record in self.cohort if record.slide_id not in self._changed]
                self.columns[name] = {row.slide_id: row.status for row in rows} | self._changed
                self.problems |= {row.slide_id: row.remarks for row in rows if row.status not in ("tiled", "waiting")}
                patch_count = sum(row.patch_count for row in rows)
                self.outcome.lines.append(f"Tiles {name}: {_tally(self.columns[name])}; {patch_count:,} patches")

    def add_features(self, name: str, declared: RecipeFile[AnyFeatureRecipe]) -> None:
        """Add a line and a column for one feature set."""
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
        """Add a line with the model's main figure, or with why it cannot be relied on."""
        self.outcome.lines.append(f"Model {name}: {self._describe_model(name)}")

    def _describe_model(self, name: str) -> str:
        folder = self.space.model_folder(name)
        try:
            model = Model(folder)
            figure = None if damaged_files(folder, files_of(model.card)) else main_figure(model.evaluation)
        except DamagedModelError:
            figure = None
        if figure is None:
            return "damaged; copy its folder again, or repeat its `wsipipe train`"
        if model.card.exported:
            self.current_models.append(name)
            return f"exported; {figure}"
        if reason := self.inventory.why_out_of_date(folder, model.card):
            return f"out of date, as {reason}"
        self.current_models.append(name)
        is_older = training_version_of(model.card) < TRAINING_VERSION
        attribution = Attribution(self.space, model.card)
        heatmaps = current_heatmaps(self.space.heatmaps_folder(name), attribution, self.inventory)
        predictions = still_current(read_predictions(self.space.predictions_folder(name)), attribution, self.inventory)
        return (
            f"{figure} on {counted(len(model.card.cohort.slide_ids), 'slide')}; "
            f"{counted(len(heatmaps), 'heatmap')}, {counted(len(predictions), 'prediction')}"
            + ("; from an earlier recipe, which `wsipipe train` would replace" if is_older else "")
        )
