"""Takes slide files into a workspace: who each one is, its resolution and its regions."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import starmap
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from wsipipe.errors import SlideError, UsageError, WsipipeError
from wsipipe.names import name_as_text, slide_id_in_cell
from wsipipe.resources import cpu_allowance
from wsipipe.settings import PathLike, ScoreSettings, TileSettings
from wsipipe.slides.discovery import FoundSlide, find_slides, listed_slide
from wsipipe.slides.fingerprint import Stamp, fingerprint, stamp
from wsipipe.steps.annotation_files import AnnotationFolder
from wsipipe.steps.context import existing, given_sheet
from wsipipe.user_files import Watchdog, regular_file_status
from wsipipe.workspace.batch import for_each_slide
from wsipipe.workspace.files import write_bytes
from wsipipe.workspace.freshness import KnownSlide, forget_scores, guarded_locate, reconciled, stamp_all
from wsipipe.workspace.given_ids import SEVERAL_SLIDES, GivenIds
from wsipipe.workspace.hashes import remembered_hash
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.records import VARIANT_SUFFIX, SlideRecord, path_hints, read_record, read_records, write_record

if TYPE_CHECKING:
    from wsipipe.cohort.manifest import Manifest


class Intake:
    """Builds records for slide files. Slides from `tile` join the cohort; those from other commands stay outside.

    A slide keeps its regions and its row of --mpp-sheet until that option is given again.
    A manifest's columns count as those options, which overrule them.
    """

    def __init__(self, workspace: Workspace, settings: TileSettings | ScoreSettings) -> None:
        self._workspace, self._settings = workspace, settings
        self._for_cohort = isinstance(settings, TileSettings)
        self._regions = AnnotationFolder(settings.roi, "--roi") if settings.roi else None
        # Slides whose file, resolution or regions differ from those in their record
        self.changed: list[str] = []
        self._taken: list[SlideRecord] = []
        self._sheet_mpps: dict[str, float] = {}
        if settings.mpp_sheet:
            from wsipipe.cohort.slide_mpp import read_slide_mpp

            self._sheet_mpps = read_slide_mpp(given_sheet(settings.mpp_sheet, "--mpp-sheet"))
        self._manifest: Manifest | None = None
        self._given_ids = GivenIds(workspace)
        if settings.manifest:
            from wsipipe.cohort.manifest import read_manifest

            self._manifest = read_manifest(given_sheet(settings.manifest, "--manifest"))
        self._listed_mpps = self._manifest.mpps if self._manifest else None
        self._listed_regions = self._manifest.regions if self._manifest else None
        self._gives_mpps = bool(settings.mpp_sheet) or self._listed_mpps is not None
        self._gives_regions = bool(settings.roi) or self._listed_regions is not None

    def discover(self, paths: Sequence[Path], outcome: Outcome) -> tuple[list[FoundSlide], list[str]]:
        """The manifest's slides or those under `paths`, and what was passed over."""
        if bool(paths) == bool(self._manifest):
            raise UsageError(f"Give slide files or folders, or --manifest{', but not both' * bool(paths)}.")
        if self._manifest:
            return sorted(starmap(listed_slide, self._manifest.paths.items())), []
        found, skipped = find_slides(paths, self._given_ids.of)
        for file in [file for file in found if self._given_ids.of(file.path) == SEVERAL_SLIDES]:
            found.remove(file)
            outcome.failed[file.slide_id] = f"{file.path} holds several slides of a manifest. Give it by --manifest."
        for entry in skipped:
            if entry.remedy:
                outcome.failed[entry.path] = f"Passed over {entry}. {entry.remedy}"
        harmless = [str(entry) for entry in skipped if not entry.remedy]
        if not self._for_cohort:  # `tile` names them after its own figures
            outcome.name_all("Passed over", harmless)
        return found, harmless

    def take_in(self, found: Sequence[FoundSlide], outcome: Outcome) -> dict[str, KnownSlide]:
        """Store a record for each file that can be read, and return the slides by their files' ids."""
        stamps = dict(filter(None, stamp_all(found, attrgetter("path"))))

        listed = self._manifest.paths if self._manifest else {}
        uses = Counter(listed.values())
        shared = {slide_id for slide_id, path in listed.items() if uses[path] > 1}

        def take(file: FoundSlide, stored: SlideRecord | None) -> KnownSlide:
            now = stamps.get(file.path) or stamp(file.path)
            record = (self._for_tiling if self._for_cohort else self._for_scoring)(file, stored, now)
            if self._manifest and (self._for_cohort or not self._given_ids.of(file.path)):
                self._given_ids.remember(file.path, SEVERAL_SLIDES if file.slide_id in shared else file.slide_id)
            return KnownSlide(self._workspace, record, file.path, now)

        self._workspace.create()
        records = {file: read_record(self._workspace, file.slide_id) for file in found}
        # Threads pay only where there is something to read.
        is_idle = all(record and record.stamp == stamps.get(file.path) for file, record in records.items())
        threads = 1 if is_idle else self._settings.threads or cpu_allowance()
        taken = for_each_slide("Checking", found, lambda file: take(file, records[file]), outcome, threads)
        slides = {file.slide_id: slide for file, slide in taken}
        forget_scores(self._workspace, self.changed)
        self._taken += [slide.record for slide in slides.values()]
        return slides

    def _for_tiling(self, found: FoundSlide, stored: SlideRecord | None, now: Stamp) -> SlideRecord:
        record = stored
        if stored and self._is_another_slide(stored, found.path):
            self._require_replaced(stored, found)
            record = stored if stored.in_cohort else None
        current = reconciled(self._workspace, record or self._unseen(found.slide_id), found.path, now)
        return self._store(self._with_options(replace(current, in_cohort=True), found.slide_id), stored)

    def _for_scoring(self, found: FoundSlide, stored: SlideRecord | None, now: Stamp) -> SlideRecord:
        slide_id = found.slide_id
        if stored and stored.in_cohort and (own := self._cohort_record(stored, found.path, now)):
            return self._adjusted(own)
        if stored and (stored.in_cohort or (stored.facts and self._is_another_slide(stored, found.path))):
            slide_id = f"{slide_id}~{fingerprint(found.path)[:8]}"
            stored = read_record(self._workspace, slide_id)
        current = reconciled(self._workspace, stored or self._unseen(slide_id), found.path, now)
        return self._store(self._with_options(current, found.slide_id), stored)

    def _cohort_record(self, stored: SlideRecord, path: Path, now: Stamp) -> SlideRecord | None:
        """The cohort slide's record if this file is that slide, or has replaced it."""
        if self._is_at(stored, path):
            return self._store(reconciled(self._workspace, stored, path, now), stored)
        if fingerprint(path) != stored.fingerprint:
            return None
        current = reconciled(self._workspace, stored, path, now, partial(remembered_hash, self._workspace))
        if current.inputs != stored.inputs:
            return None
        has_moved = guarded_locate(self._workspace, stored) is None
        return self._store(current, stored) if has_moved else stored

    def _adjusted(self, own: SlideRecord) -> SlideRecord:
        """Other regions or another resolution make a slide of its own, and leave the training features alone."""
        if not (self._gives_regions or self._gives_mpps or self._settings.slide_mpp):
            return own
        given = self._with_options(own, own.slide_id)
        given = replace(given, sheet_mpp=given.sheet_mpp or own.sheet_mpp, regions=given.regions or own.regions)
        if own.resolution[0] is None:  # it has no results yet
            own = self._store(replace(given, regions=own.regions), own)
        if given.inputs == own.inputs:
            return own
        variant = replace(given, slide_id=own.slide_id + VARIANT_SUFFIX, in_cohort=False)
        return self._store(variant, read_record(self._workspace, variant.slide_id))

    @staticmethod
    def _unseen(slide_id: str) -> SlideRecord:
        return SlideRecord(slide_id=slide_id, fingerprint="", paths=("", ""), in_cohort=False, predates_hashes=False)

    def _is_at(self, record: SlideRecord, path: Path) -> bool:
        absolute, relative = record.paths
        return absolute == name_as_text(str(path)) or relative == path_hints(self._workspace, path)[1]

    def _is_another_slide(self, stored: SlideRecord, path: Path) -> bool:
        return not self._is_at(stored, path) and fingerprint(path) != stored.fingerprint

    def _with_options(self, record: SlideRecord, name: str) -> SlideRecord:
        mpp = self._sheet_mpps.get(name) or (self._listed_mpps or {}).get(name)
        regions = (self._regions and self._regions.file_of(name)) or (self._listed_regions or {}).get(name)
        return replace(
            record,
            sheet_mpp=mpp if self._gives_mpps else record.sheet_mpp,
            fallback_mpp=self._settings.slide_mpp or record.fallback_mpp,
            regions=self._store_regions(regions) if self._gives_regions else record.regions,
        )

    def _store(self, record: SlideRecord, stored: SlideRecord | None) -> SlideRecord:
        if record != stored:
            write_record(self._workspace, record)
        if stored and stored.facts and stored.resolution[0] and stored.inputs != record.inputs:
            self.changed.append(record.slide_id)
        return record

    def _require_replaced(self, stored: SlideRecord, found: FoundSlide) -> None:
        old = guarded_locate(self._workspace, stored)
        if stored.in_cohort and stored.facts and old and fingerprint(old) == stored.fingerprint:
            raise SlideError(
                f"{found.path} has the id {found.slide_id!r}, which the cohort's {old} already has. Rename one; "
                "or, if it replaces the other, move the other away."
            )

    def _store_regions(self, path: Path | None) -> str | None:
        """Keep a copy, so that the slide can be tiled again under any recipe."""
        if path is None:
            return None
        content = Watchdog(path).read(lambda: regular_file_status(path) and path.read_bytes())
        copy = self._workspace.regions_folder / hashlib.sha256(content).hexdigest()[:16] / path.name
        if not (copy.exists() and copy.read_bytes() == content):
            write_bytes(copy, content)
        return name_as_text(f"{copy.parent.name}/{copy.name}")

    def describe_options(self, all_found: Sequence[FoundSlide], outcome: Outcome) -> None:
        """Say where --roi and --mpp-sheet did not apply, and where earlier ones still do."""
        names = {file.slide_id for file in all_found}
        outcome.name_all("Rows of --mpp-sheet that match none of these slides", sorted(self._sheet_mpps.keys() - names))
        if self._regions:
            with_file = self._regions.by_slide.keys() | self._regions.unreadable.keys()
            outcome.name_all("No file in --roi", sorted(names - with_file))
            self._regions.name_unread((file.path for file in all_found), outcome)
            outcome.name_all(
                "Files in --roi that match none of these slides", sorted(self._regions.by_slide.keys() - names)
            )
        elif not self._gives_regions:
            outcome.name_all("An earlier --roi still holds", (one.slide_id for one in self._taken if one.regions))
        if not self._gives_mpps:
            outcome.name_all(
                "An earlier --mpp-sheet still holds", (one.slide_id for one in self._taken if one.sheet_mpp)
            )
        adjusted = (one.slide_id for one in self._taken if one.name + VARIANT_SUFFIX == one.slide_id)
        outcome.name_all("Cohort slides with another --roi or resolution, kept apart from the training ones", adjusted)


def relocate(workspace: Workspace, folder: PathLike) -> int:
    """Point the records at the slides in `folder` that have the same id and content. Return how many are there."""
    found, count = dict(find_slides([existing(folder, "--slides", folder=True)])[0]), 0
    for record in read_records(workspace):
        # A manifest may have given the slide another id than its file has.
        if path := found.get(record.name) or found.get(slide_id_in_cell(record.paths[0])):
            count += 1
            hints = path_hints(workspace, path)
            with suppress(SlideError):  # it fails by name when it is needed
                if hints != record.paths and fingerprint(path) == record.fingerprint:
                    write_record(workspace, replace(record, paths=hints))
    return count


def no_slide_there(folder: PathLike) -> WsipipeError:
    """The error for a --slides folder that `relocate` found nothing in."""
    return WsipipeError(f"--slides {folder} holds none of the workspace's slides. Check the path.")


def find_slides_to_show(workspace: Workspace, folder: PathLike, outcome: Outcome) -> None:
    """As `relocate`, and also take in the slides of imported features, which have no record yet."""
    count = relocate(workspace, folder)
    if imported := set(Inventory(workspace).imported_ids()):
        found, _ = find_slides([existing(folder, "--slides", folder=True)])
        with_features = [file for file in found if file.slide_id in imported]
        count += len(Intake(workspace, ScoreSettings()).take_in(with_features, outcome))
    if not count:
        raise no_slide_there(folder)
