"""Takes slide files into a workspace: who each one is, its resolution and its regions."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from wsipipe.errors import SlideError
from wsipipe.resources import cpu_allowance
from wsipipe.settings import ScoreSettings, TileSettings
from wsipipe.slides.discovery import FoundSlide, find_slides, slide_id_of
from wsipipe.slides.fingerprint import fingerprint
from wsipipe.stages.context import existing
from wsipipe.workspace.batch import Outcome, for_each_slide
from wsipipe.workspace.files import write_bytes
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.records import SlideFacts, SlideRecord, path_hints, read_record, read_records, write_record

if TYPE_CHECKING:
    from wsipipe.slides.slide import Slide

_ANNOTATION_SUFFIXES = (".geojson", ".json", ".xml")


class AnnotationFolder:
    """Files named after their slides, with or without the slide's extension."""

    def __init__(self, folder: str, flag: str) -> None:
        self.by_slide: dict[str, list[Path]] = defaultdict(list)
        for path in sorted(existing(folder, flag, folder=True).rglob("*")):
            if path.suffix.lower() in _ANNOTATION_SUFFIXES and not path.name.startswith("."):
                self.by_slide[slide_id_of(path.stem)].append(path)

    def file_of(self, slide_id: str) -> Path | None:
        paths = self.by_slide.get(slide_id, [])
        if len(paths) > 1:
            raise SlideError(f"{slide_id} has two annotation files, {paths[0]} and {paths[1]}. Keep one.")
        return paths[0] if paths else None


def fingerprint_of(path: Path) -> str:
    try:
        return fingerprint(path)
    except OSError as error:
        raise SlideError(f"{path} cannot be read ({error.strerror}). Check its path and permissions.") from error


def examined(record: SlideRecord, slide: "Slide") -> SlideRecord:
    facts = SlideFacts(slide.scanner, slide.size_px, slide.bounds_px, *slide.resolution, slide.has_icc_profile)
    return replace(record, facts=facts)


class Intake:
    """Builds records for slide files. Slides from `tile` join the cohort; those from other commands stay outside."""

    def __init__(self, workspace: Workspace, settings: TileSettings | ScoreSettings) -> None:
        self._workspace, self._settings = workspace, settings
        self.for_cohort = isinstance(settings, TileSettings)
        self.regions = AnnotationFolder(settings.roi, "--roi") if settings.roi else None
        # Slides whose file, resolution or regions differ from those in their record
        self.changed: list[str] = []
        self.sheet_mpps: dict[str, float] = {}
        if settings.mpp_sheet:
            from wsipipe.cohort.slide_mpp import read_slide_mpp

            self.sheet_mpps = read_slide_mpp(existing(settings.mpp_sheet, "--mpp-sheet"))

    def take_in(self, found: Sequence[FoundSlide], outcome: Outcome) -> dict[str, "KnownSlide"]:
        """Store a record for each file that can be read, and return the slides by their files' ids."""

        def take(file: FoundSlide) -> KnownSlide:
            record, stored = self._identify(file)
            if record != stored:
                write_record(self._workspace, record)
            if stored and stored.facts and stored.key(Path()) != record.key(Path()):
                self.changed.append(record.slide_id)
            return KnownSlide(self._workspace, record, file.path)

        self._workspace.create()
        taken = for_each_slide("Checking", found, take, outcome, self._settings.threads or cpu_allowance())
        return {file.slide_id: slide for file, slide in taken}

    def _identify(self, found: FoundSlide) -> tuple[SlideRecord, SlideRecord | None]:
        """Return the slide's record as it should now be, and as it is stored."""
        content = fingerprint_of(found.path)
        slide_id, stored = found.slide_id, read_record(self._workspace, found.slide_id)
        if stored and stored.fingerprint != content:
            if self.for_cohort:
                self._require_replaced(stored, found)
            elif stored.in_cohort or (stored.facts and stored.paths[0] != str(found.path)):
                slide_id = f"{slide_id}~{content[:8]}"
                stored = read_record(self._workspace, slide_id)
        hints = path_hints(self._workspace, found.path)
        record = stored or SlideRecord(slide_id=slide_id, fingerprint=content, paths=hints, in_cohort=False)
        if record.in_cohort and not self.for_cohort and record.resolution[0]:
            # Drawing or predicting a cohort slide must not outdate the features that a model was trained on.
            return record if record.locate(self._workspace) else replace(record, paths=hints), stored
        sheet_mpp, regions = self.sheet_mpps.get(found.slide_id), self._store_regions(found.slide_id)
        if not self.for_cohort:
            sheet_mpp, regions = sheet_mpp or record.sheet_mpp, regions or record.regions
        return replace(
            record,
            fingerprint=content,
            paths=hints,
            in_cohort=record.in_cohort or self.for_cohort,
            facts=record.facts if record.fingerprint == content else None,
            sheet_mpp=sheet_mpp,
            fallback_mpp=self._settings.slide_mpp or record.fallback_mpp,
            regions=regions,
        ), stored

    def _require_replaced(self, stored: SlideRecord, found: FoundSlide) -> None:
        old = stored.locate(self._workspace)
        if stored.in_cohort and stored.facts and old and fingerprint_of(old) == stored.fingerprint:
            raise SlideError(
                f"{found.path} has the id {found.slide_id!r}, which the cohort's {old} already has. Rename one; "
                "or, if it replaces the other, move the other away."
            )

    def _store_regions(self, slide_id: str) -> str | None:
        """Keep a copy, so that the slide can be tiled again under any recipe."""
        path = self.regions.file_of(slide_id) if self.regions else None
        if path is None:
            return None
        content = path.read_bytes()
        copy = self._workspace.regions_folder / hashlib.sha256(content).hexdigest()[:16] / path.name
        if not copy.exists():
            write_bytes(copy, content)
        return f"{copy.parent.name}/{copy.name}"


class KnownSlide:
    """A record with its file, which is opened only when needed."""

    def __init__(self, workspace: Workspace, record: SlideRecord, path: Path | None = None) -> None:
        self.workspace, self.record, self._path = workspace, record, path

    @property
    def slide_id(self) -> str:
        return self.record.slide_id

    @property
    def path(self) -> Path:
        if path := self._path or self.record.locate(self.workspace):
            return path
        raise SlideError(f"{self.record.paths[0]} is no longer there. Say where the slides are with --slides DIR.")

    def open(self) -> "Slide":
        from wsipipe.slides.slide import open_slide  # a run with nothing to do needs no image library

        return open_slide(self.path)

    def notice_changes(self) -> None:
        """Bring the record up to date if the file is there and has changed."""
        path = self._path or self.record.locate(self.workspace)
        if path and (content := fingerprint_of(path)) != self.record.fingerprint:
            self.record = replace(self.record, fingerprint=content, facts=None)
            write_record(self.workspace, self.record)


def relocate(workspace: Workspace, folder: str) -> None:
    """Point the records at the slides in `folder` that have the same id and content."""
    found = dict(find_slides([existing(folder, "--slides", folder=True)])[0])
    for record in read_records(workspace):
        path = found.get(record.slide_id.partition("~")[0]) if record.slide_id not in found else found[record.slide_id]
        if (
            path
            and (hints := path_hints(workspace, path)) != record.paths
            and fingerprint_of(path) == record.fingerprint
        ):
            write_record(workspace, replace(record, paths=hints))


def same_content(records: Iterable[SlideRecord]) -> list[str]:
    """Describe each slide that is present under several ids."""
    ids = defaultdict(list)
    for record in records:
        if record.facts:
            ids[record.fingerprint].append(record.slide_id)
    return [" = ".join(names) for names in ids.values() if len(names) > 1]
