"""Between slide ids, which are text, and file names, which are at most 255 bytes in any encoding."""

import hashlib
import os
import unicodedata

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")
SLIDE_SUFFIXES = (
    *(".ome.tiff", ".ome.tif", ".ome.btf", ".ome.zarr", ".zarr", ".tiff", ".tif", ".btf", ".qptiff"),
    *(".svs", ".ndpi", ".vms", ".vmu", ".scn", ".mrxs", ".bif", ".svslide", ".czi", ".avs", ".dcm"),
    *PICTURE_SUFFIXES,
)
UNSUPPORTED_FORMATS = {
    ".vsi": "Olympus VSI",
    ".isyntax": "Philips iSyntax",
    ".i2syntax": "Philips iSyntax",
    ".kfb": "KFBIO",
    ".sdpc": "Sqray SDPC",
    ".nd2": "Nikon ND2",
    ".lif": "Leica LIF",
    ".oir": "Olympus OIR",
    ".jp2": "bare JPEG 2000",
}
KNOWN_SUFFIXES = (*SLIDE_SUFFIXES, *UNSUPPORTED_FORMATS)
FEATURE_SUFFIXES = (".h5", ".hdf5", ".pt")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".txz", ".7z", ".rar", ".gz", ".bz2", ".xz", ".zst", ".lz4")
ANNOTATION_FORMATS = "QuPath GeoJSON, ASAP XML, ImageScope XML or NDP.view .ndpa"

_MAX_NAME_BYTES = 255


def as_text(from_system: str | os.PathLike[str]) -> str:
    """A path or argument as text that can be stored and shown, whatever the locale made of its bytes."""
    return os.fspath(from_system).encode(errors="surrogateescape").decode(errors="backslashreplace")


def as_system(text: str) -> str:
    """Text as a name that the file system takes in any locale. On disk it is UTF-8."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


def _without_suffix(name: str, suffixes: tuple[str, ...]) -> str:
    if not (lower := name.lower()).endswith(suffixes):
        return name
    return name[: -len(next(filter(lower.endswith, suffixes)))] or name


def without_archive_suffixes(name: str) -> str:
    """What a file would be called once it is unpacked."""
    unpacked = _without_suffix(name, ARCHIVE_SUFFIXES)
    return name if unpacked == name else without_archive_suffixes(unpacked)


def name_as_text(name: str) -> str:
    """A file's name, read as UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def slide_id_of(name: str) -> str:
    """A slide's file name, less one known extension."""
    # macOS decomposes accents in file names, and sheets do not.
    stem = unicodedata.normalize("NFC", name_as_text(_without_suffix(name, KNOWN_SUFFIXES)))
    return stem.strip() or name_as_text(name)


def slide_id_in_cell(cell: str) -> str:
    """The slide that a sheet means by a path, a slide's file name or a feature file's."""
    name = cell.replace("\\", "/").rpartition("/")[2]
    return slide_id_of(as_system(_without_suffix(name, FEATURE_SUFFIXES)))


def file_name(slide_id: str, suffix: str = "") -> str:
    """The name of a slide's result. An id that is too long keeps its start, and a hash stands for the rest."""
    encoded = slide_id.encode()
    if len(encoded) + len(suffix) > _MAX_NAME_BYTES:
        slide_id = f"{encoded[:200].decode(errors='ignore')}~{hashlib.sha256(encoded).hexdigest()[:16]}"
    return as_system(slide_id + suffix)
