"""What the workspace knows of each slide, and of each slide's results."""

import os
from pathlib import Path

import msgspec

from wsipipe.recipes import digest
from wsipipe.workspace.arrays import Header
from wsipipe.workspace.files import Stored, read_json, stems, write_json
from wsipipe.workspace.layout import Workspace


class SlideFacts(msgspec.Struct, frozen=True):
    scanner: str
    size_px: tuple[int, int]
    bounds_px: tuple[int, int, int, int]
    stated_mpp: float | None
    mpp_source: str
    mpp_doubt: str | None
    has_icc_profile: bool


class SlideRecord(Stored, kw_only=True, frozen=True):
    slide_id: str
    fingerprint: str
    # Only hints: a slide is known by its fingerprint. The second is relative to the workspace.
    paths: tuple[str, str]
    # False for a slide that was only predicted or drawn
    in_cohort: bool
    # None if the file could not be opened
    facts: SlideFacts | None = None
    sheet_mpp: float | None = None
    fallback_mpp: float | None = None
    # A file in the workspace's regions folder, named by its content
    regions: str | None = None

    @property
    def resolution(self) -> tuple[float | None, str]:
        """Microns per pixel, and where that came from."""
        if self.sheet_mpp:
            return self.sheet_mpp, "sheet"
        if self.facts and self.facts.stated_mpp:
            return self.facts.stated_mpp, self.facts.mpp_source
        return self.fallback_mpp, "--slide-mpp" if self.fallback_mpp else "none"

    def key(self, folder: Path) -> str:
        """The key of this slide's result in a recipe's folder, whose name holds the recipe's hash."""
        return digest(folder.name, self.fingerprint, self.resolution[0], self.regions)

    def locate(self, workspace: Workspace) -> Path | None:
        # A workspace that was copied together with its slides should use the copies.
        candidates = (os.path.normpath(workspace.root.absolute() / self.paths[1]), self.paths[0])
        return next((Path(path) for path in candidates if os.path.exists(path)), None)  # noqa: PTH110


def path_hints(workspace: Workspace, path: Path) -> tuple[str, str]:
    absolute, relative = (
        os.fsencode(p).decode(errors="replace") for p in (path, os.path.relpath(path, workspace.root))
    )
    return absolute, relative


def record_path(workspace: Workspace, slide_id: str) -> Path:
    return workspace.slides_folder / f"{slide_id}.json"


def read_record(workspace: Workspace, slide_id: str) -> SlideRecord | None:
    return read_json(record_path(workspace, slide_id), SlideRecord)


def write_record(workspace: Workspace, record: SlideRecord) -> None:
    write_json(record_path(workspace, record.slide_id), record)


def read_records(workspace: Workspace) -> list[SlideRecord]:
    folder = workspace.slides_folder
    records = (read_json(folder / f"{slide_id}.json", SlideRecord) for slide_id in stems(folder, ".json"))
    return [record for record in records if record]


def cohort_records(workspace: Workspace) -> list[SlideRecord]:
    return [record for record in read_records(workspace) if record.in_cohort]


class TileHeader(Header, kw_only=True, frozen=True):
    mpp: float
    mpp_source: str
    tissue_mm2: float
    ink_mm2: float
    blurred_patches: int
    doubt: float
    doubts: tuple[str, ...]


class FeatureHeader(Header, kw_only=True, frozen=True):
    fingerprint: str
    width: int
    weights_digest: str | None = None
    damaged_patches: int = 0
    # Set where imported coordinates are in microns, as `coords_um`
    patch_size_um: float | None = None
    # Device, precision, threads and library versions: recorded, and not part of the key
    made_with: dict[str, str | int] = {}
