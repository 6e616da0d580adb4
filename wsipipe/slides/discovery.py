"""Finds slides in files and folders, and names them."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from wsipipe.errors import WsipipeError
from wsipipe.names import KNOWN_SUFFIXES, PICTURE_SUFFIXES, SLIDE_SUFFIXES, slide_id_of
from wsipipe.settings import WORKSPACE_MARKER
from wsipipe.user_files import Watchdog, regular_file_status

PARTIAL_SUFFIXES = (".partial", ".part", ".crdownload", ".download", ".filepart")
_SYSTEM_FOLDERS = ("__macosx", "lost+found", "$recycle.bin", "system volume information")
_WORKSPACE_PICTURE_FOLDERS = ("tiles", "patches", "heatmaps")


class FoundSlide(NamedTuple):
    """A file or folder that may be a slide. It has not been opened."""

    slide_id: str
    path: Path


class Skipped(NamedTuple):
    """Something that a search passed over, and why."""

    path: str
    reason: str
    may_hide_slides: bool = False

    def __str__(self) -> str:
        return f"{self.path} ({self.reason})"


def _dicom_series(folder: Path) -> dict[str, list[Path]]:
    return _read_series(folder, folder.stat().st_mtime_ns)


def _series_uid(path: Path) -> str:
    import pydicom  # slow to import

    regular_file_status(path)
    return str(pydicom.dcmread(path, stop_before_pixels=True, specific_tags=["SeriesInstanceUID"]).SeriesInstanceUID)


@lru_cache(maxsize=16)  # or each slide of a flat archive would read every header again
def _read_series(folder: Path, _modified_ns: int) -> dict[str, list[Path]]:
    series = defaultdict(list)
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() == ".dcm" and not path.name.startswith("."):
            try:
                uid = Watchdog(path).read(partial(_series_uid, path))
            except Exception:  # listed alone, so that opening it says what is wrong
                uid = path.name
            series[uid].append(path)
    return series


def _dicom_slides(folder: Path, wanted: Path | None = None) -> Iterator[FoundSlide]:
    """A series is one slide, named after its only file, else after a folder of its own, else by its UID."""
    series = _dicom_series(folder)
    for uid, paths in series.items():
        if wanted is None or wanted in paths:
            shared_name = folder.name if len(series) == 1 else uid
            yield FoundSlide(slide_id_of(paths[0].name if len(paths) == 1 else shared_name), paths[0])


def has_other_files(path: Path) -> bool:
    """Whether the slide's pixels may lie in files beside this one."""
    return path.name.lower().endswith((".dcm", ".mrxs"))


def member_files(path: Path) -> list[Path]:
    """All the files that make up a slide."""
    suffix = path.suffix.lower()
    if suffix == ".dcm" and path.exists():
        return next(paths for paths in _dicom_series(path.parent).values() if path in paths)
    if suffix == ".mrxs" or path.is_dir():
        folder, own = (path, []) if suffix != ".mrxs" else (path.with_suffix(""), [path])
        return own + sorted(Path(root, name) for root, _, names in os.walk(folder) for name in names) or [path]
    return [path]


def _walk(folder: Path, seen: set[Path], skipped: list[Skipped]) -> Iterator[FoundSlide]:
    if (real := folder.resolve()) in seen:  # links can form a loop
        return
    seen.add(real)
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        skipped.append(Skipped(str(folder), f"a folder that cannot be read: {error.strerror}", may_hide_slides=True))
        return
    names = {entry.name.lower() for entry in entries}
    if WORKSPACE_MARKER in names:
        entries = [entry for entry in entries if entry.name not in _WORKSPACE_PICTURE_FOLDERS]
    scans = {
        slide_id_of(name) for name in names if name.endswith(KNOWN_SUFFIXES) and not name.endswith(PICTURE_SUFFIXES)
    }
    if any(name.endswith(".dcm") for name in names):
        yield from _dicom_slides(folder)
    for entry in entries:
        name = entry.name.lower()
        if name.startswith((".", "~$")) or name in _SYSTEM_FOLDERS or name.endswith(".dcm"):
            continue
        # A link to a slide is not followed here, where a stalled mount would hold up every other slide.
        is_linked_slide = entry.is_symlink() and name.endswith(KNOWN_SUFFIXES)
        if not (is_linked_slide or name.endswith(".zarr")) and entry.is_dir():
            if f"{name}.mrxs" not in names:
                yield from _walk(Path(entry.path), seen, skipped)
        elif name.endswith(PICTURE_SUFFIXES) and _is_companion(slide_id_of(name), scans, names):
            skipped.append(Skipped(entry.path, "a picture that accompanies a scan"))
        elif name.endswith(KNOWN_SUFFIXES) or (
            name.endswith(PARTIAL_SUFFIXES) and name.rpartition(".")[0].endswith(KNOWN_SUFFIXES)
        ):
            yield FoundSlide(slide_id_of(entry.name), Path(entry.path))


def _is_companion(stem: str, scans: set[str], names: set[str]) -> bool:
    """Thumbnails, label photographs and the image files of a Hamamatsu VMS are not slides of their own."""
    head, _, tail = stem.replace("-", "_").replace(".", "_").rpartition("_")
    if stem in scans or (
        stem[: len(head)] in scans and tail in ("thumb", "thumbnail", "label", "macro", "map", "preview")
    ):
        return True
    return any(f"{stem[:length]}.vms" in names for length in range(1, len(stem)))


def listed_slide(slide_id: str, path: Path) -> FoundSlide:
    """A slide that a manifest names. A DICOM series may be named by any of its files, or by its folder."""
    if path.suffix.lower() == ".dcm" or not path.name.lower().endswith(KNOWN_SUFFIXES):
        with suppress(WsipipeError, OSError):  # it fails by name when it is read
            found = find_slides([path])[0]
            path = found[0].path if len(found) == 1 else path
    return FoundSlide(slide_id, path)


def find_slides(
    paths: Iterable[Path], given_id: Callable[[Path], str | None] = lambda _: None
) -> tuple[list[FoundSlide], list[Skipped]]:
    """Return the slides, unusable ones included, and each thing that was passed over.

    A slide is named after its file, unless it has a `given_id`.
    """
    found: dict[str, FoundSlide] = {}
    skipped: list[Skipped] = []
    clashes = []
    paths = list(paths)
    for given in paths:
        path = Path(os.path.abspath(given))  # noqa: PTH100 - resolve() would rename linked slides
        if not os.path.lexists(path):
            raise WsipipeError(f"{given} does not exist. Check the path; in a container, check that it is mounted.")
        slides: Iterable[FoundSlide] = [FoundSlide(slide_id_of(path.name), path)]
        if path.is_dir() and path.suffix.lower() != ".zarr":
            slides = _walk(path, set(), skipped)
        elif path.suffix.lower() == ".dcm":
            slides = _dicom_slides(path.parent, path)
        for file in slides:
            slide = FoundSlide(given_id(file.path) or file.slide_id, file.path)
            first = found.setdefault(slide.slide_id, slide)
            if first is not slide and first.path.resolve() != slide.path.resolve():
                clashes.append(f"{slide.slide_id!r} is both {first.path} and {slide.path}")
    if clashes:
        raise WsipipeError(
            f"Two slides cannot share an id: {'; '.join(clashes[:10])}. Rename one of each pair, or use --manifest."
        )
    if not found:
        raise WsipipeError(
            f"No slides in {', '.join(map(str, paths))}. Slides end in {', '.join(SLIDE_SUFFIXES)}."
            + "".join(f"\nPassed over: {entry}" for entry in skipped[:10])
        )
    return sorted(found.values()), skipped
