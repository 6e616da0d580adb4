"""Finds all that a workspace holds of some slides: their own files, and the tables, pages and archives with them."""

import html
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from wsipipe.cohort.ids import id_key
from wsipipe.names import as_system, file_name, name_as_text, slide_id_in_cell
from wsipipe.steps.removal.meant import MeantSlide, SlideIndex
from wsipipe.steps.reports.pages import PAGE_FILE
from wsipipe.workspace.explanations import COHORT_FILES
from wsipipe.workspace.files import read_json
from wsipipe.workspace.given_ids import GivenIds
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.layout import REPLACED
from wsipipe.workspace.marks import Marks
from wsipipe.workspace.models import EXCLUSIONS_FILE, ModelCard
from wsipipe.workspace.predictions import (
    DETECTIONS_FILE,
    GLIMPSES_FOLDER,
    INDEX_FILE,
    LOCALISATION_FILE,
    TESTED_FILE,
    Prediction,
    TestedSlides,
    prediction_path,
    read_drawn,
    read_predictions,
)
from wsipipe.workspace.records import record_path, without_id_suffix
from wsipipe.workspace.retiring import table_rows

_PARAGRAPH = re.compile(r"<p\b[^>]*>([^<]*)")


class Traces:
    """`paths` are by what they hold. `rows` has, for each table, the ids whose rows go.

    `cards` are, by folder, those of the models that listed the slides as left out, as they are to be rewritten.

    The paths are in the order of deletion: a page comes before the results by which it was found.
    """

    def __init__(self, inventory: Inventory, index: SlideIndex, slides: Sequence[MeantSlide]) -> None:
        self._inventory, self._root, self._index, self._slides = inventory, inventory.space.root, index, slides
        self._by_name = defaultdict(list)
        for slide in slides:
            self._by_name[slide.name].append(slide)
        self._ids = {slide_id for slide in slides for slide_id in slide.ids}
        # The plain ids that no other slide shares, so that text which has one speaks of a slide that goes
        self._unshared_names = {slide.name for slide in slides if slide.name in slide.ids and not slide.namesakes}
        self._slide_files: set[str] = set()
        # The names of the slides that have a prediction, a heatmap or features anywhere, or that a model learnt from
        self.found_names: set[str] = set()
        self.cards: dict[Path, ModelCard] = {}
        self.rows: dict[Path, set[str]] = {}
        self.paths: dict[str, list[Path]] = {"pages and reports that show them, which can be made again": []}
        (self._pages,) = self.paths.values()

        self._add_predictions()
        self._add_heatmaps()
        self._add_atlases()
        self._add_comparisons()
        marks = Marks(inventory.space)
        self._add("marks and notes", (marks.path(mark) for mark in marks.read() if mark.slide_id in self._ids))
        self._add_features()
        self._add_grids_and_records()
        self._add_models()

    def _add(self, title: str, paths: Iterable[Path]) -> None:
        self.paths.setdefault(title, []).extend(paths)

    def _owns(self, slide_id: str, set_name: str) -> bool:
        candidates = (*self._by_name.get(slide_id, ()), *self._by_name.get(without_id_suffix(slide_id), ()))
        return any(self._index.owns(slide, slide_id, set_name) for slide in candidates)

    def _folders(self, kind: str) -> list[Path]:
        """Each model's folder of this kind of result, and those of the models that were replaced."""
        return [*sorted(self._root.glob(f"{kind}/[!.]*/")), *sorted(self._root.glob(f"{kind}/{REPLACED}/*/*/"))]

    def _going(self, predictions: Iterable[Prediction]) -> tuple[set[str], set[str]]:
        """Of one folder: the ids of the results that go, and all the ids that stand for the slides there.

        The score of a pooled patient's other slide goes too, since it was made from this one.
        """
        going, of_others = set(), set()
        for prediction in predictions:
            is_own = self._owns(prediction.slide_id, prediction.features)
            if is_own or any(self._owns(member, prediction.features) for member in prediction.members):
                going.add(prediction.slide_id)
            else:
                of_others.add(prediction.slide_id)
            if is_own:
                self._slide_files.add(prediction.path)
                self.found_names |= {prediction.slide_id, without_id_suffix(prediction.slide_id)}
        return going, (self._ids - of_others) | going

    def _add_predictions(self) -> None:
        for table in (*self._root.glob("predictions/*.csv"), *self._root.glob(f"predictions/{REPLACED}/*/*.csv")):
            self.rows[table] = self._ids
        for folder in self._folders("predictions"):
            stored = read_predictions(folder)
            going, ids = self._going(stored)
            self.rows[folder.with_name(f"{folder.name}.csv")] = ids
            was_labelled = any(one.labelled for one in stored if one.slide_id in going)
            reports = (report for report in folder.glob("[!.]*/") if report.name != "slides")
            self._pages += [report for report in reports if self._is_in_report(report, ids, was_labelled)]
            self._add("predictions", (prediction_path(folder, slide_id) for slide_id in sorted(going | ids)))

    def _is_in_report(self, report: Path, ids: set[str], was_labelled: bool) -> bool:
        """A report without a list of its slides may have counted any that had a label."""
        tested = read_json(report / TESTED_FILE, TestedSlides)
        left_out = {slide_id_in_cell(row[0]) for row in table_rows(report / EXCLUSIONS_FILE)[1:]}
        is_counted = not ids.isdisjoint(tested.slide_ids) if tested else was_labelled
        return is_counted or bool(left_out & self._unshared_names)

    def _add_heatmaps(self) -> None:
        for folder in self._folders("heatmaps"):
            drawn = read_drawn(folder)
            going, ids = self._going(header.prediction for header in drawn)
            self.rows |= dict.fromkeys((folder / LOCALISATION_FILE, folder / DETECTIONS_FILE), ids)
            if going:
                self._pages += [folder / INDEX_FILE, folder / GLIMPSES_FOLDER]
            if any(header.is_judged for header in drawn if header.prediction.slide_id in going):
                self._pages += folder.glob("froc.*")
            self._add("heatmaps", _files(folder, ids, ".png", ".geojson", ".ome.zarr", ".failed", ".h5"))

    def _add_atlases(self) -> None:
        for folder in self._folders("explanations"):
            card = self._index.cards.get(self._inventory.space.model_folder(name_as_text(folder.name)))
            set_name = card.recipe.features.name if card else ""
            own = [name for name in self._by_name if self._owns(name, set_name)]
            if patterns := [path for path in _files(folder / "slides", own, ".h5") if path.exists()]:
                self._pages += [folder / name for name in COHORT_FILES]
                self._add("patterns", patterns)

    def _add_comparisons(self) -> None:
        """Their tables have no slides, but their text may name some."""
        for page in self._root.glob(f"comparisons/[!.]*/{PAGE_FILE}"):
            text = html.unescape(" ".join(_PARAGRAPH.findall(page.read_text("utf-8", errors="replace"))))
            names = (name for name in self._ids & self._by_name.keys() if name in text)
            if any(re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-]|\.\d)", text) for name in names):
                self._pages.append(page.parent)

    def _add_features(self) -> None:
        for folder in sorted(self._root.glob("features/[!.]*/")):
            set_name = name_as_text(folder.name)
            candidates = self._by_name if set_name in self._index.imported else self._ids
            own = [slide_id for slide_id in candidates if self._owns(slide_id, set_name)]
            self._add("features", _files(folder, own, ".failed", ".h5"))
            if set_name in self._inventory.recipes:
                features = self._inventory.feature_set(set_name)
                self._add("earlier features", (path for slide_id in own for path in features.kept_copies(slide_id)))
                self.found_names |= set(filter(features.kept_copies, own))
            self.found_names |= {slide_id for slide_id in own if (folder / file_name(slide_id, ".failed")).exists()}

    def _add_grids_and_records(self) -> None:
        """A slide that was only drawn has a record under an id of its own, which its heatmaps lead to."""
        space, records = self._inventory.space, self._inventory.records
        going = {
            slide_id: record
            for slide_id, record in records.items()
            if slide_id in self._ids or (not record.facts and record.paths[0] in self._slide_files - {""})
        }
        for folder in sorted(self._root.glob("tiles/[!.]*/")):
            self._add("patch grids", _files(folder, self._ids, ".jpg", ".geojson", ".failed", ".h5"))
        for folder in sorted(self._root.glob("patches/[!.]*/")):
            self._add("patch images", _files(folder, self._ids, ""))
        self._add("copies of regions", self._regions(going.keys()))
        given_ids = GivenIds(space)
        own_notes = (note for one in going.values() for note in given_ids.notes_that_give(one.paths, one.slide_id))
        self._add("records", (*own_notes, *(record_path(space, slide_id) for slide_id in going)))

    def _regions(self, going: Iterable[str]) -> list[Path]:
        """Its present regions, and the earlier ones that are named after it, unless another slide has them."""
        folder, records = self._inventory.space.regions_folder, self._inventory.records
        kept = {folder / as_system(records[slide_id].regions or "") for slide_id in records.keys() - going}
        present = {folder / as_system(name) for slide_id in going if (name := records[slide_id].regions)}
        earlier = {path for path in folder.glob("*/*") if slide_id_in_cell(path.stem) in self._unshared_names}
        return sorted((present | earlier) - kept)

    def _add_models(self) -> None:
        for folder, card in self._index.cards.items():
            self.found_names |= self._learnt_by(card)
            is_deleted = folder.parent.name == REPLACED and self.learnt_from(card)
            if not is_deleted and (shorter := self._without_left_out(card)) != card:
                self.cards[folder] = shorter
        replaced = (folder for folder in self._index.cards if folder.parent.name == REPLACED)
        trained = (folder for folder in replaced if self.learnt_from(self._index.cards[folder]))
        self._add("replaced models that learnt from them", trained)
        if any(slide.name in slide.ids for slide in self._slides) or any(
            map(self.learnt_from, self._index.cards.values())
        ):
            self._add("checkpoints of unfinished training", self._root.glob("models/.*.tmp/"))

    def _learnt_by(self, card: ModelCard) -> set[str]:
        set_name = card.recipe.features.name
        return {name for name in self._by_name.keys() & card.cohort.slide_ids if self._owns(name, set_name)}

    def learnt_from(self, card: ModelCard) -> bool:
        """Whether the model's cohort has any of the slides."""
        return bool(self._learnt_by(card))

    def _without_left_out(self, card: ModelCard) -> ModelCard:
        """The card without the slides among those that the model lists as left out."""
        own = {id_key(name): name for name in self._by_name if self._owns(name, card.recipe.features.name)}
        cohort, spare_rows = card.cohort, card.cohort.spare_rows
        listed = {left: own.get(id_key(slide_id_in_cell(left.name))) for left in cohort.exclusions}
        self.found_names |= set(filter(None, listed.values()))
        cohort = replace(
            cohort,
            exclusions=tuple(left for left in cohort.exclusions if not listed[left]),
            spare_rows=spare_rows and {key: case_id for key, case_id in spare_rows.items() if key not in own},
        )
        return replace(card, cohort=cohort)


def _files(folder: Path, slide_ids: Iterable[str], *suffixes: str) -> Iterator[Path]:
    return (folder / file_name(slide_id, suffix) for slide_id in sorted(slide_ids) for suffix in suffixes)
