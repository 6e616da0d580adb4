"""Notices that a slide's file has changed, without reading one that has not or mistaking a copy for a change."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from wsipipe.errors import ReadError, SlideError
from wsipipe.recipes import digest
from wsipipe.slides.fingerprint import Stamp, fingerprint, stamp, unguarded_stamp, whole_hash
from wsipipe.user_files import Watchdog, changed_while_read
from wsipipe.workspace.arrays import checksum
from wsipipe.workspace.batch import for_each_slide
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.migrations import MISREAD_SCANNERS, was_rewritten_after_damage
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.records import VARIANT_SUFFIX, SlideFacts, SlideRecord, path_hints, write_record
from wsipipe.workspace.retiring import drop_rows_of_slides

if TYPE_CHECKING:
    from wsipipe.slides.slide import Slide

T = TypeVar("T")

# A slide up to this size is hashed at first sight. A larger one waits for `extract`, which reads most of it anyway.
SMALL_SLIDE_BYTES = 32_000_000
_STAMPS_IN_A_READ = 100


class KnownSlide:
    """A record with its file, which is opened only when needed. `checked` is the file's stamp when it matched."""

    def __init__(
        self, workspace: Workspace, record: SlideRecord, path: Path | None = None, checked: Stamp | None = None
    ) -> None:
        self.workspace, self.record, self._path, self._checked = workspace, record, path, checked

    @property
    def slide_id(self) -> str:
        """The slide's id in the workspace."""
        return self.record.slide_id

    @property
    def path(self) -> Path:
        """Where the file is now. Raises ReadError if it is gone."""
        if path := self._path or self.record.locate(self.workspace):
            return path
        raise ReadError(f"{self.record.paths[0]} is no longer there. Say where the slides are with --slides DIR.")

    def open(self) -> "Slide":
        """Open the file, unless it has changed since it was checked."""
        slide = _open(self.path)
        if self._checked not in (None, slide.stamp):
            raise changed_while_read(self.path)
        return slide

    def update(self, record: SlideRecord) -> None:
        """Adopt and store a record."""
        if record != self.record:
            self.record = record
            write_record(self.workspace, record)


def _open(path: Path) -> "Slide":
    from wsipipe.slides.slide import open_slide  # a run with nothing to do needs no image library

    return open_slide(path)


def examined(record: SlideRecord, slide: "Slide") -> SlideRecord:
    """The record, with what the open slide says of itself."""
    facts = SlideFacts(
        slide.scanner, slide.size_px, slide.bounds_px, *slide.resolution, slide.has_icc_profile, slide.reading_version
    )
    return replace(record, facts=facts)


def mpp_of(record: SlideRecord, slide: "Slide") -> float | None:
    """The resolution that the slide's results were made with. One with imported features has never been examined."""
    return (record if record.facts else examined(record, slide)).resolution[0]


def guarded_locate(workspace: Workspace, record: SlideRecord) -> Path | None:
    """As `record.locate`, but a stalled mount raises ReadError."""
    return Watchdog(Path(record.paths[0])).read(partial(record.locate, workspace))


def stamp_all(items: Sequence[T], locate: Callable[[T], Path | None]) -> list[tuple[Path, Stamp] | None]:
    """Each file and its stamp, or None where that fails. Taking many at once keeps an idle rerun quick."""

    def stamp_one(item: T) -> tuple[Path, Stamp] | None:
        with suppress(OSError, SlideError):
            return (path, unguarded_stamp(path)) if (path := locate(item)) else None
        return None

    stamps: list[tuple[Path, Stamp] | None] = []
    for start in range(0, len(items), _STAMPS_IN_A_READ):
        some = items[start : start + _STAMPS_IN_A_READ]
        try:
            stamps += Watchdog(Path()).read(partial(list, map(stamp_one, some)))
        except ReadError:
            stamps += [None] * len(some)
    return stamps


def reconciled(
    workspace: Workspace, record: SlideRecord, path: Path, now: Stamp, hash_of: Callable[[Path], str] = whole_hash
) -> SlideRecord:
    """The record for the file at `path`, whose stamp is `now`. Its `inputs` change only if the content has.

    A file that has changed and no longer opens, as in the middle of a copy, is an error and outdates nothing.
    """
    paths = path_hints(workspace, path)
    if now == record.stamp:
        return replace(record, paths=paths)
    sampled = fingerprint(path)
    looks_the_same = sampled == record.fingerprint
    is_worth_hashing = now[0] <= SMALL_SLIDE_BYTES or (looks_the_same and record.content_hash)
    content_hash = hash_of(path) if is_worth_hashing else None
    if looks_the_same and _has_same_content(workspace, record, path, now, content_hash):
        current = replace(_reread(record, path), content_hash=content_hash)
    else:
        revision = content_hash or (digest(now) if record.fingerprint else "")
        current = replace(
            record,
            fingerprint=sampled,
            content_hash=content_hash,
            overview_hash=None,
            revision=revision,
            predates_hashes=False,
        )
        current = examined(current, _open(path)) if record.facts else current
    return replace(current, stamp=now, paths=paths)


def _has_same_content(
    workspace: Workspace, record: SlideRecord, path: Path, now: Stamp, content_hash: str | None
) -> bool:
    if record.content_hash:
        return content_hash == record.content_hash
    if record.predates_hashes:
        return not was_rewritten_after_damage(workspace, record, now)
    if record.overview_hash and (mpp := record.resolution[0]):
        from wsipipe.slides.overview import read_tissue_overview

        return checksum(read_tissue_overview(_open(path), mpp, threads=1).pixels) == record.overview_hash
    return not record.facts


def _reread(record: SlideRecord, path: Path) -> SlideRecord:
    """Once, for a record of format 1: take the file's facts anew if it was misread."""
    if record.stamp is None and record.facts and record.facts.scanner in MISREAD_SCANNERS:
        with suppress(SlideError):
            if (slide := _open(path)).reading_version > record.facts.reading_version:
                return examined(record, slide)
    return record


def check_slides(
    workspace: Workspace, records: Sequence[SlideRecord], outcome: Outcome, threads: int
) -> list[KnownSlide]:
    """Bring the records up to date with those of their files that are there. One that fails keeps its record."""
    stamps = stamp_all(records, lambda record: record.locate(workspace))
    slides, unsure = {}, []
    for record, found in zip(records, stamps, strict=True):
        slides[record.slide_id] = KnownSlide(workspace, record, *found or ())
        # A file that `tile` could not take in has not been given its regions and resolution, and is left to `tile`.
        is_unchanged = found is not None and found[1] == record.stamp
        if record.fingerprint and not is_unchanged:
            unsure.append(record)

    def check(record: SlideRecord) -> KnownSlide:
        if (path := guarded_locate(workspace, record)) is None:
            return KnownSlide(workspace, record)
        now = stamp(path)
        slide = KnownSlide(workspace, record, path, now)
        slide.update(reconciled(workspace, record, path, now))
        return slide

    checked = list(for_each_slide("Checking", unsure, check, outcome, threads))
    forget_scores(workspace, [record.slide_id for record, slide in checked if slide.record.inputs != record.inputs])
    return list((slides | {slide.slide_id: slide for _, slide in checked}).values())


def forget_scores(workspace: Workspace, changed_ids: Sequence[str]) -> None:
    """Drop these slides' rows from the tables of predictions."""
    drop_rows_of_slides(workspace, [slide_id + suffix for slide_id in changed_ids for suffix in ("", VARIANT_SUFFIX)])


def replaced_slides(workspace: Workspace, records: Sequence[SlideRecord]) -> set[str]:
    """The ids of slides whose files no longer match their records. It writes nothing, and hashes no large file."""
    stamps = stamp_all(records, lambda record: record.locate(workspace))
    return {
        record.slide_id for record, found in zip(records, stamps, strict=True) if found and _is_replaced(record, *found)
    }


def _is_replaced(record: SlideRecord, path: Path, now: Stamp) -> bool:
    if now == record.stamp or not record.fingerprint:
        return False
    try:
        if record.content_hash and now[0] <= SMALL_SLIDE_BYTES:
            differs = whole_hash(path) != record.content_hash
        else:
            differs = fingerprint(path) != record.fingerprint
        return differs and bool(_open(path))
    except SlideError:
        return False
