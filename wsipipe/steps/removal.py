"""Works out what removing slides, a feature set or a model deletes and what depends on them, and then deletes it."""

import os
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path

from wsipipe.errors import WsipipeError
from wsipipe.names import as_system, as_text, file_name, slide_id_in_cell
from wsipipe.results import counted
from wsipipe.steps.crossval.model_folder import renew_comparisons_with
from wsipipe.steps.patches.cohort_page import write_cohort_page
from wsipipe.workspace.arrays import intact_note
from wsipipe.workspace.features import FeatureSet
from wsipipe.workspace.files import discard, read_json
from wsipipe.workspace.given_ids import GivenIds
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.marks import Marks
from wsipipe.workspace.models import CARD_FILE, METRICS_FILE, Metrics, ModelCard
from wsipipe.workspace.outcome import some_of
from wsipipe.workspace.records import VARIANT_SUFFIX, read_records, record_path
from wsipipe.workspace.retiring import drop_rows_of_slides, pages_of_slides

# By what they hold: the folders with files of single slides, and the suffixes of those files
_RESULTS_OF_A_SLIDE = {
    "patch grids": ("tiles/*", (".h5", ".jpg", ".geojson", ".failed")),
    "patch images": ("patches/*", ("",)),
    "features": ("features/*", (".h5", ".failed")),
    "heatmaps": ("heatmaps/*", (".h5", ".png", ".geojson", ".ome.zarr", ".failed")),
    "patterns": ("explanations/*/slides", (".h5",)),
    "predictions": ("predictions/*/slides", (".json",)),
}


class Removal:
    """Nothing is changed until `carry_out`. `lines` say what goes, and `consequences` what else is affected."""

    def __init__(self, space: Workspace) -> None:
        self._space, self._records = space, {record.slide_id: record for record in read_records(space)}
        self._sets = {name: FeatureSet(space, file.recipe) for name, file in space.feature_sets().items()}
        self._cards = {name: read_json(space.model_folder(name) / CARD_FILE, ModelCard) for name in space.models()}
        # By feature set and slide: the other tool's file
        self._imported_from = {
            name: {
                slide_id: Path(as_system(str(file.header.made_with["source"])))
                for slide_id, file in features.imported(verify=False).items()
                if file
            }
            for name, features in self._sets.items()
            if features.is_imported
        }
        self._paths: list[Path] = []
        self._model: str | None = None
        self.slide_ids: list[str] = []
        self.lines: list[str] = []
        self.consequences: list[str] = []

    def _add(self, title: str, paths: Iterable[Path]) -> list[Path]:
        if found := [path for path in paths if os.path.lexists(path)]:
            self._paths += found
            names = [as_text(path.relative_to(self._space.root)) for path in found]
            self.lines.append(f"  {title}: {some_of(names)}")
        return found

    def _affects(self, consequence: str, names: Iterable[str]) -> None:
        if listed := sorted(names):
            self.consequences.append(f"{consequence}: {some_of(listed)}")

    def _kept_cards(self) -> dict[str, ModelCard]:
        return {name: card for name, card in self._cards.items() if card and name != self._model}

    def add_model(self, wanted: str) -> None:
        """With its predictions, heatmaps and atlas. What people said of its predictions stays."""
        space = self._space
        self._model = name = space.choose(self._cards, wanted, flag="--model", made_by="wsipipe train")
        self.lines.append(f"The model {name}")
        self._add("its predictions", [space.predictions_table(name), space.predictions_folder(name)])
        self._add("its heatmaps", [space.heatmaps_folder(name)])
        self._add("its atlas", [space.explanation_folder(name)])
        self._add("its weights and report", [space.model_folder(name)])
        reports = {other: read_json(space.model_folder(other) / METRICS_FILE, Metrics) for other in self._kept_cards()}
        compared = (
            other for other, found in reports.items() if found and name in [one.other for one in found.comparisons]
        )
        self._affects("Reports that lose their comparison with it", compared)

    def add_features(self, wanted: str) -> None:
        """Models that were trained on them stay."""
        sets = self._space.feature_sets()
        recipe = self._space.choose_recipe(sets, wanted, flag="--features", made_by="wsipipe extract").recipe
        self.lines.append(f"The feature set {recipe.name}")
        self._add("its folder", [self._space.folder(recipe)])
        trained = (name for name, card in self._kept_cards().items() if card.recipe.features == recipe)
        self._affects("Models trained on these features, which stay but cannot be trained again without them", trained)
        self._warn_of_only_copies(self._imported_from.get(recipe.name, {}).items())

    def add_slides(self, wanted: Iterable[str]) -> None:
        """With all their results. Models that were trained on them stay."""
        known = set(self._records).union(*self._imported_from.values())
        slide_ids = sorted({self._known_id(given, known) for given in wanted})
        self.slide_ids = slide_ids + [variant for one in slide_ids if (variant := one + VARIANT_SUFFIX) in known]
        self.lines.append(f"{counted(len(slide_ids), 'slide')}: {some_of(slide_ids)}")
        for title, (pattern, suffixes) in _RESULTS_OF_A_SLIDE.items():
            folders = sorted(self._space.root.glob(pattern))
            names = [file_name(slide_id, suffix) for slide_id in self.slide_ids for suffix in suffixes]
            results = self._add(title, (folder / name for folder in folders if folder.name[0] != "." for name in names))
            self._paths += map(intact_note, results)
        self._add("pages that show them, which can be made again", pages_of_slides(self._space, self.slide_ids))
        marks = Marks(self._space)
        self._add("marks and notes", (marks.path(mark) for mark in marks.read() if mark.slide_id in self.slide_ids))
        self._add("copies of regions", self._unshared_regions())
        records = [self._records[slide_id] for slide_id in self.slide_ids if slide_id in self._records]
        self._paths += [note for record in records for note in GivenIds(self._space).notes_of(record.paths)]
        # Last, so that a removal that is stopped can be repeated
        self._add("records", (record_path(self._space, record.slide_id) for record in records))
        trained = (name for name, card in self._kept_cards().items() if set(card.cohort.slide_ids) & set(slide_ids))
        self._affects("Models that stay as they were trained, and name these slides until trained again", trained)
        for sources in self._imported_from.values():
            self._warn_of_only_copies((slide_id, sources[slide_id]) for slide_id in slide_ids if slide_id in sources)

    def _known_id(self, given: str, known: set[str]) -> str:
        if (slide_id := given if given in known else slide_id_in_cell(given)) in known:
            return slide_id
        near = get_close_matches(slide_id, known)
        remedy = f"Did you mean {' or '.join(near)}?" if near else "`wsipipe status --all` lists them."
        raise WsipipeError(f"{self._space.root} has no slide {given!r}, so nothing was removed. {remedy}")

    def _unshared_regions(self) -> list[Path]:
        going = set(self.slide_ids)
        kept = {record.regions for record in self._records.values() if record.slide_id not in going}
        own = {self._records[slide_id].regions for slide_id in going & self._records.keys()}
        return [self._space.regions_folder / as_system(name) for name in sorted(filter(None, own - kept))]

    def _warn_of_only_copies(self, sources: Iterable[tuple[str, Path]]) -> None:
        gone = (slide_id for slide_id, source in sources if not source.exists())
        self._affects("These may be the only copy, as the files that they were imported from are gone", gone)

    def _sources(self) -> Iterator[Path]:
        for record in self._records.values():
            yield from (self._space.root / as_system(hint) for hint in record.paths if hint)
        for sources in self._imported_from.values():
            yield from sources.values()
        for card in filter(None, self._cards.values()):
            if card.sheet_path:
                yield self._space.root / as_system(card.sheet_path)

    def require_no_source(self) -> None:
        """Refuse if a user has put a slide, an imported file or a label sheet inside what would go."""
        going = {path.parent.resolve() / path.name for path in self._paths}
        for source in self._sources():
            real = source.resolve()
            if not going.isdisjoint([real, *real.parents]) and real.exists():
                raise WsipipeError(f"{real} is one of your own files, and would be deleted too. Move it out first.")

    def carry_out(self) -> None:
        """Delete, and bring up to date the tables and pages that named what has gone."""
        drop_rows_of_slides(self._space, self.slide_ids)
        for path in self._paths:
            discard(path)
        for tiling in self._space.tilings().values() if self.slide_ids else ():
            if tiling.origin != "derived":
                write_cohort_page(self._space, tiling.recipe, {})
        if self._model:
            renew_comparisons_with(Inventory(self._space), self._model)
