"""Finds slides in files and folders, and names them."""

import heapq
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from wsipipe.errors import SlideError, WsipipeError
from wsipipe.names import KNOWN_SUFFIXES, PICTURE_SUFFIXES, SLIDE_SUFFIXES, slide_id_of, without_archive_suffixes
from wsipipe.settings import WORKSPACE_MARKER
from wsipipe.user_files import Watchdog, regular_file_status

PARTIAL_SUFFIXES = (".partial", ".part", ".crdownload", ".download", ".filepart")
_SYSTEM_FOLDERS = ("__macosx", "lost+found", "$recycle.bin", "system volume information")
_WORKSPACE_PICTURE_FOLDERS = ("tiles", "patches", "heatmaps")
# DICOM needs no extension, and a file may be named by its UID, which ends in a dot and digits.
_MAY_BE_DICOM = re.compile(r"[^.]+|[^.].*\.(\d+|dicom)", re.IGNORECASE)
_WHOLE_SLIDE_CLASS_UID = b"1.2.840.10008.5.1.4.1.1.77.1.6"
_DICOM_META_BYTES = 1024
_LARGEST_FILES_SNIFFED = 64
_ONE_FILE_ARCHIVES = (".gz", ".bz2", ".xz", ".zst", ".lz4")


class FoundSlide(NamedTuple):
    """A file or folder that may be a slide. It has not been opened."""

    slide_id: str
    path: Path


class Skipped(NamedTuple):
    """Something that a search passed over, and why. It has a `remedy` if slides are lost by that."""

    path: str
    reason: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.path} ({self.reason})"


def is_dicom(path: Path) -> bool:
    """By its extension or, without one, by a header that names a whole-slide image. A DICOMDIR or a CT is not one."""
    if not _MAY_BE_DICOM.fullmatch(path.name):
        return path.suffix.lower() == ".dcm"

    def read_start() -> bytes:
        regular_file_status(path)
        with path.open("rb") as file:
            return file.read(_DICOM_META_BYTES)

    with suppress(SlideError):  # if it is named, it fails by name when it is read
        start = Watchdog(path).read(read_start)
        return start[128:132] == b"DICM" and _WHOLE_SLIDE_CLASS_UID in start
    return False


def _holds_dicom(entries: list[os.DirEntry[str]]) -> bool:
    """Slides are large, so of very many files without an extension only the largest are opened."""
    if any(entry.name.lower().endswith(".dcm") for entry in entries):
        return True
    bare = [entry for entry in entries if _MAY_BE_DICOM.fullmatch(entry.name) and not entry.is_dir()]
    if len(bare) > _LARGEST_FILES_SNIFFED:
        bare = heapq.nlargest(_LARGEST_FILES_SNIFFED, bare, key=_size_bytes)
    return any(is_dicom(Path(entry.path)) for entry in bare)


def _size_bytes(entry: os.DirEntry[str]) -> int:
    with suppress(OSError):  # a broken link
        return entry.stat().st_size
    return 0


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
        if not path.name.startswith(".") and is_dicom(path):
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
            own_folder = folder.parent if folder.name.upper() == "DICOM" else folder  # as discs and exports have it
            shared_name = own_folder.name if len(series) == 1 else uid
            yield FoundSlide(slide_id_of(paths[0].name if len(paths) == 1 else shared_name), paths[0])


def has_other_files(path: Path) -> bool:
    """Whether the slide's pixels may lie in files beside this one."""
    return path.name.lower().endswith(".mrxs") or is_dicom(path)


def member_files(path: Path) -> list[Path]:
    """All the files that make up a slide."""
    suffix = path.suffix.lower()
    if is_dicom(path) and path.exists():
        return next((paths for paths in _dicom_series(path.parent).values() if path in paths), [path])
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
        reason = f"a folder that cannot be read: {error.strerror}"
        skipped.append(Skipped(str(folder), reason, "Check its permissions and its mount."))
        return
    names = {entry.name.lower() for entry in entries}
    if WORKSPACE_MARKER in names:
        entries = [entry for entry in entries if entry.name not in _WORKSPACE_PICTURE_FOLDERS]
    scans = {
        slide_id_of(name) for name in names if name.endswith(KNOWN_SUFFIXES) and not name.endswith(PICTURE_SUFFIXES)
    }
    if _holds_dicom(entries):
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
        elif archive := _archive(entry.path, names):
            skipped.append(archive)


def _archive(path: str, names_beside: Collection[str]) -> Skipped | None:
    """None for what is not an archive, and for one that is plainly of something else, such as `labels.csv.gz`."""
    name = os.path.basename(path).lower()  # noqa: PTH119 - quicker, and every other file comes here
    if (unpacked := without_archive_suffixes(name)) == name:
        return None
    if unpacked in names_beside:
        return Skipped(path, "an archive of what lies beside it")
    if unpacked.endswith(KNOWN_SUFFIXES):
        return Skipped(path, "a compressed slide", "Unpack it.")
    is_bundle = "." not in unpacked or not name.endswith(_ONE_FILE_ARCHIVES) or ".tar." in name
    return Skipped(path, "an archive; unpack it if it holds slides") if is_bundle else None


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
        elif is_dicom(path):
            slides = _dicom_slides(path.parent, path)
        elif without_archive_suffixes(path.name) != path.name:
            slides = []
            skipped.append(Skipped(str(path), "compressed or an archive", "Unpack it."))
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
            + "".join(f"\nPassed over: {entry}. {entry.remedy}".rstrip() for entry in skipped[:10])
        )
    return sorted(found.values()), skipped
