"""Works out what removing slides, a feature set or a model deletes and what depends on them, and then deletes it."""

import os
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path

from wsipipe.errors import WsipipeError
from wsipipe.names import as_system, as_text, slide_id_in_cell
from wsipipe.recipes import digest
from wsipipe.results import counted
from wsipipe.steps.crossval.model_folder import renew_comparisons_with, write_findings
from wsipipe.steps.patches.cohort_page import write_cohort_page
from wsipipe.steps.removal.meant import MeantSlide, SlideIndex
from wsipipe.steps.removal.traces import Traces
from wsipipe.workspace.arrays import intact_note
from wsipipe.workspace.files import Stored, discard, finish_discarding, leftovers, read_json, write_bytes, write_json
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.models import CARD_FILE, METRICS_FILE, WITHDRAWAL_FILE, Metrics, ModelCard
from wsipipe.workspace.outcome import some_of
from wsipipe.workspace.patients import Patients
from wsipipe.workspace.records import VARIANT_SUFFIX
from wsipipe.workspace.retiring import drop_rows


class _Unfinished(Stored, frozen=True):
    """A note of the slides that are being removed. Once some of a slide has gone, its id no longer leads to it."""

    slides: list[MeantSlide]


class Removal:
    """Nothing is changed until `carry_out`. `lines` say what goes, and `consequences` what else is affected."""

    def __init__(self, space: Workspace) -> None:
        self._space, self._inventory = space, Inventory(space)
        self._patients = Patients(space)
        self._index = SlideIndex(self._inventory, self._patients)
        self._cards = {name: read_json(space.model_folder(name) / CARD_FILE, ModelCard) for name in space.models()}
        # By feature set and slide: the other tool's file
        self._imported_from = {
            name: {slide_id: Path(as_system(str(header.made_with["source"]))) for slide_id, header in headers.items()}
            for name, headers in self._index.imported.items()
        }
        self._paths: list[Path] = []
        self._rows: dict[Path, set[str]] = {}
        self._shorter_cards: dict[Path, ModelCard] = {}
        self._slides: list[MeantSlide] = []
        self._note: Path | None = None
        self._trained: list[str] = []
        self._model: str | None = None
        self.slide_ids: list[str] = []
        self.lines: list[str] = []
        self.consequences: list[str] = []

    def _add(self, title: str, paths: Iterable[Path]) -> None:
        if found := [path for path in paths if os.path.lexists(path)]:
            self._paths += found
            names = [as_text(path.relative_to(self._space.root)) for path in found]
            self.lines.append(f"  {title}: {some_of(names)}")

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
        wanted = sorted(set(wanted))
        self._note = self._space.root / ".removing" / f"{digest(wanted)}.json"
        unfinished = read_json(self._note, _Unfinished)
        self._slides = slides = unfinished.slides if unfinished else list(map(self._index.find, wanted))
        traces = Traces(self._inventory, self._index, slides)
        if not unfinished:
            for given, slide in zip(wanted, slides, strict=True):
                self._require_found(given, slide, traces)

        shown = sorted({slide.ids[0] for slide in slides})
        self.slide_ids = shown + [
            one + VARIANT_SUFFIX for one in shown if one + VARIANT_SUFFIX in self._inventory.records
        ]
        self.lines.append(f"{counted(len(shown), 'slide')}: {some_of(shown)}")

        self._rows, self._shorter_cards = traces.rows, traces.cards
        for title, paths in traces.paths.items():
            self._paths += [*map(intact_note, paths), *leftovers(*paths)]
            self._add(title, dict.fromkeys(paths))
        self.lines.append(
            "  their rows in tables of predictions and of slides left out, and the notes of whose slides they are"
        )
        self._name_what_stays(slides, traces)

    def _require_found(self, given: str, slide: MeantSlide, traces: Traces) -> None:
        """A slide that has gone already is still found by what a model or an archive holds of it."""
        known = self._index.known_ids
        is_imported = any(slide.name in self._index.imported[name] for name in slide.sets)
        if is_imported or not known.isdisjoint(slide.ids) or slide.name in traces.found_names:
            return
        near = get_close_matches(slide_id_in_cell(given), known)
        remedy = f"Did you mean {' or '.join(near)}?" if near else "`wsipipe status --all` lists them."
        raise WsipipeError(f"{self._space.root} has no slide {given!r}, so nothing was removed. {remedy}")

    def _name_what_stays(self, slides: list[MeantSlide], traces: Traces) -> None:
        self.consequences.append("Your own slides, feature files and sheets stay, and could be taken in again.")
        self._trained = [name for name, card in self._kept_cards().items() if traces.learnt_from(card)]
        if self._trained:
            self.consequences.append(
                f"Models that learnt from these slides, and stay: {some_of(self._trained)}. Their tables and reports "
                "name the slides, and their weights and exports derive from them. To clear that, delete the slides' "
                "rows from the label sheet, and repeat each `wsipipe train` with --overwrite."
            )
        self._affects(
            "Other slides with the same id, which stay", {other for slide in slides for other in slide.namesakes}
        )
        names = {slide.name for slide in slides}
        relatives = self._patients.relatives((slide.name, scan) for slide in slides for scan in slide.fingerprints)
        self._affects("Other slides of the same patients, which stay", (relatives - names) & self._index.known_ids)
        scans = {scan for slide in slides for scan in slide.fingerprints}
        records = self._inventory.records
        # The other cores of a tissue microarray have the same scan, but other regions.
        own = {records[slide_id].content_in_regions for slide_id in records.keys() & self.slide_ids}
        copies = {slide_id for slide_id, record in records.items() if record.content_in_regions in own}
        for headers in self._index.imported.values():
            copies |= {slide_id for slide_id, header in headers.items() if header.fingerprint in scans}
        self._affects("The same scans under other ids, which stay", copies - names - set(self.slide_ids))
        for slide in slides:
            sources = (self._imported_from[name].get(slide.name) for name in slide.sets if name in self._imported_from)
            self._warn_of_only_copies((slide.name, source) for source in sources if source)

    def _warn_of_only_copies(self, sources: Iterable[tuple[str, Path]]) -> None:
        gone = (slide_id for slide_id, source in sources if not source.exists())
        self._affects("These may be the only copy, as the files that they were imported from are gone", gone)

    def _sources(self) -> Iterator[Path]:
        for record in self._inventory.records.values():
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
        if self._note and self._note.exists():
            finish_discarding(self._space.root)
        elif self._note:
            write_json(self._note, _Unfinished(self._slides))
        for table, slide_ids in self._rows.items():
            drop_rows(table, slide_ids)
        for path in self._paths:
            discard(path)
        self._patients.forget(
            scans={(slide.name, scan) for slide in self._slides for scan in slide.fingerprints},
            names={slide.name for slide in self._slides if not slide.namesakes},
        )
        for tiling in self._space.tilings().values() if self._slides else ():
            if tiling.origin != "derived":
                write_cohort_page(self._space, tiling.recipe, {})
        self._rewrite_models()
        self._note_withdrawal()
        if self._model:
            renew_comparisons_with(Inventory(self._space), self._model)
        for note in (*leftovers(self._note), self._note) if self._note else ():
            note.unlink()

    def _rewrite_models(self) -> None:
        """The card comes last of a model's files, so a rewriting that is stopped is done again."""
        for folder, card in self._shorter_cards.items():
            if folder.is_dir():
                metrics = read_json(folder / METRICS_FILE, Metrics)
                audit = metrics.site_audit if metrics else None
                write_findings(self._inventory, folder, as_text(folder.name), card, audit)

    def _note_withdrawal(self) -> None:
        """A model whose features have been cleared away has nothing else to show that it is out of date."""
        inventory = Inventory(self._space)
        for name in self._trained:
            if inventory.has_training_data(self._kept_cards()[name]):
                write_bytes(self._space.model_folder(name) / WITHDRAWAL_FILE, b"")
