"""What the workspace knows of each slide."""

import os
import re
from pathlib import Path

import msgspec

from wsipipe.names import as_system, file_name, name_as_text
from wsipipe.recipes import digest
from wsipipe.slides.fingerprint import Stamp
from wsipipe.workspace.files import FORMAT_VERSION, Stored, read_json, stems, write_json
from wsipipe.workspace.layout import Workspace

# Of a cohort slide that was scored with other regions or another resolution
VARIANT_SUFFIX = "~adjusted"
_ID_SUFFIX = re.compile(rf"(~[0-9a-f]{{8}}|{VARIANT_SUFFIX})$")
_ESCAPED_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")


class SlideFacts(msgspec.Struct, frozen=True):
    """What a file says of itself. `bounds_px` are x, y, width and height of the scanned area at level 0."""

    scanner: str
    size_px: tuple[int, int]
    bounds_px: tuple[int, int, int, int]
    stated_mpp: float | None
    mpp_source: str
    mpp_doubt: str | None
    has_icc_profile: bool
    reading_version: int = 1


# Absolute, and relative to the workspace
PathHints = tuple[str, str]


class SlideRecord(Stored, kw_only=True, frozen=True):
    """Who a slide is, where it was last seen, and the resolution and regions that it was given."""

    slide_id: str
    fingerprint: str
    # Only hints: a slide is known by its content.
    paths: PathHints
    # False for a slide that was only predicted or drawn
    in_cohort: bool
    # None if the file could not be opened
    facts: SlideFacts | None = None
    sheet_mpp: float | None = None
    fallback_mpp: float | None = None
    # A file in the workspace's regions folder, named by its content
    regions: str | None = None
    # The file's when it was last checked. Format 1 has none.
    stamp: Stamp | None = None
    # Of every byte. A large slide gets it only when it is extracted.
    content_hash: str | None = None
    # Of the pixels that `tile` read
    overview_hash: str | None = None
    # Tells apart contents that share a fingerprint
    revision: str = ""
    # True while results from format 1, which knew no hashes, are in use
    predates_hashes: bool = True

    @property
    def name(self) -> str:
        """The id of its file. The slide's id has a suffix where another slide already had that one."""
        return self.slide_id if self.in_cohort else without_id_suffix(self.slide_id)

    @property
    def resolution(self) -> tuple[float | None, str]:
        """Microns per pixel, and where that came from."""
        if self.sheet_mpp:
            return self.sheet_mpp, "sheet"
        if self.facts and self.facts.stated_mpp:
            return self.facts.stated_mpp, self.facts.mpp_source
        return self.fallback_mpp, "--slide-mpp" if self.fallback_mpp else "none"

    @property
    def inputs(self) -> tuple[object, ...]:
        """Everything about the slide that its results depend on."""
        reading_version = self.facts.reading_version if self.facts else 1
        since_format_2 = (self.revision, reading_version) if self.revision or reading_version > 1 else ()
        return self.fingerprint, self.resolution[0], self.regions, *since_format_2

    @property
    def content_in_regions(self) -> tuple[str, str]:
        """The fingerprint, and the hash of the regions. It is the same for copies, and differs between cores."""
        return self.fingerprint, (self.regions or "").partition("/")[0]

    def key(self, folder: Path) -> str:
        """The key of this slide's result in a recipe's folder, whose name holds the recipe's hash."""
        return digest(name_as_text(folder.name), *self.inputs)

    def scan_key(self, folder: Path) -> str:
        """As `key`, whatever the slide's regions are."""
        return msgspec.structs.replace(self, regions=None).key(folder)

    def locate(self, workspace: Workspace) -> Path | None:
        """The file, if it is still at one of its paths."""
        # A workspace that was copied together with its slides should use the copies.
        for hint in filter(None, reversed(self.paths)):
            for spelling in dict.fromkeys((as_system(hint), _with_raw_bytes(hint))):
                path = os.path.abspath(os.path.join(workspace.root, spelling))  # noqa: PTH100, PTH118 - quicker
                if os.path.exists(path):  # noqa: PTH110
                    return Path(path)
        return None


def without_id_suffix(slide_id: str) -> str:
    """The id of the slide's file, less what was added to keep it apart from a namesake."""
    return _ID_SUFFIX.sub("", slide_id)


def id_in_set(name: str, set_name: str) -> str:
    """The id that keeps an imported slide apart from a namesake in another feature set."""
    return f"{name}~{digest(set_name)[:8]}"


def path_hints(workspace: Workspace, path: Path) -> PathHints:
    """A path as text: absolute, and relative to the workspace."""
    return name_as_text(os.path.abspath(path)), name_as_text(os.path.relpath(path, workspace.root))  # noqa: PTH100


def _with_raw_bytes(hint: str) -> str:
    """Undo the escapes that stand for bytes which are not UTF-8."""
    return os.fsdecode(_ESCAPED_BYTE.sub(lambda escape: bytes.fromhex(escape[1].decode()), hint.encode()))


def record_path(workspace: Workspace, slide_id: str) -> Path:
    """Where a slide's record is kept."""
    return workspace.slides_folder / file_name(slide_id, ".json")


def read_record(workspace: Workspace, slide_id: str) -> SlideRecord | None:
    """None if it is missing or damaged."""
    return read_json(record_path(workspace, slide_id), SlideRecord)


def write_record(workspace: Workspace, record: SlideRecord) -> None:
    """Store it in the current format."""
    write_json(record_path(workspace, record.slide_id), msgspec.structs.replace(record, format_version=FORMAT_VERSION))


def read_records(workspace: Workspace) -> list[SlideRecord]:
    """A damaged record becomes one without a path, so that its slide does not drop out of the cohort unseen."""
    return [
        read_record(workspace, slide_id)
        or SlideRecord(slide_id=slide_id, fingerprint="", paths=("", ""), in_cohort=True)
        for slide_id in stems(workspace.slides_folder, ".json")
    ]


def cohort_records(workspace: Workspace) -> list[SlideRecord]:
    """The slides that were given to `tile`, in order of id."""
    return [record for record in read_records(workspace) if record.in_cohort]
