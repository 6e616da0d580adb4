"""Opens a file as whichever format it is, or says exactly why it cannot be opened."""

from pathlib import Path

from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TiffFile

from wsipipe.errors import SlideError
from wsipipe.names import ARCHIVE_SUFFIXES, UNSUPPORTED_FORMATS
from wsipipe.slides.discovery import PARTIAL_SUFFIXES, is_dicom
from wsipipe.slides.formats.openslide_source import detect_vendor, open_openslide
from wsipipe.slides.formats.picture_source import PICTURE_TYPES, open_picture_source
from wsipipe.slides.formats.source import CONVERT_HINT, Source
from wsipipe.slides.formats.tiff_file import has_mislabelled_jpeg, is_tiff, open_tiff, whole_image
from wsipipe.slides.formats.tiff_source import open_tiff_source

_ZARR_METADATA = ("zarr.json", ".zgroup", ".zattrs", ".zarray")
_ARCHIVE_STARTS = (b"\x1f\x8b", b"PK\x03\x04")  # gzip and zip
# tifffile decodes more, and knows more of their colour spaces.
_OPENSLIDE_CODECS = (
    COMPRESSION.NONE,
    COMPRESSION.LZW,
    COMPRESSION.JPEG,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.DEFLATE,
    COMPRESSION.PACKBITS,
)


def _is_simple_pyramid(tiff: TiffFile) -> bool:
    """Whether OpenSlide's reader of generic TIFF sees all of this file, in its true colours."""
    first = tiff.pages.first
    return (
        not (tiff.is_ome or first.subifds or has_mislabelled_jpeg(first))
        and first.compression in _OPENSLIDE_CODECS
        and first.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        and (first.planarconfig, first.bitspersample) == (PLANARCONFIG.CONTIG, 8)
        and all(page.keyframe.is_reduced or not page.keyframe.is_tiled for page in tiff.pages[1:] if page.keyframe)
    )


def _open_tiff_family(path: Path) -> Source:
    vendor = detect_vendor(path)
    if vendor == "hamamatsu":  # NDPI is TIFF in name only
        return open_openslide(path, vendor, [])
    with open_tiff(path) as tiff:
        if vendor is None or (vendor == "generic-tiff" and not _is_simple_pyramid(tiff)):
            return open_tiff_source(path, tiff)
        return open_openslide(path, vendor, [whole_image(path, page) for page in tiff.pages])


def open_source(path: Path) -> Source:
    """Goes by the content, so a wrong extension does no harm."""
    suffix = path.suffix.lower()
    if suffix in PARTIAL_SUFFIXES:
        raise SlideError(f"{path} is an unfinished download. Let it finish, or delete it.")
    if suffix in UNSUPPORTED_FORMATS:
        raise SlideError(f"{path} is in an unsupported format ({UNSUPPORTED_FORMATS[suffix]}). {CONVERT_HINT}")
    if path.is_dir():
        if suffix != ".zarr" and not any((path / name).exists() for name in _ZARR_METADATA):
            raise SlideError(f"{path} is a folder that does not hold exactly one slide. Name the slide's own file.")
        from wsipipe.slides.formats.zarr_source import open_zarr_source  # zarr is slow to import

        return open_zarr_source(path)
    with path.open("rb") as file:
        first_bytes = file.read(8)
    if not first_bytes:
        raise SlideError(f"{path} is empty (0 bytes). Copy or download it again.")
    if suffix == ".mrxs" and not path.with_suffix("").is_dir():
        raise SlideError(f"{path} lacks its MIRAX data folder. Copy the folder {path.stem!r} beside it.")
    if is_tiff(first_bytes) and not is_dicom(path):
        return _open_tiff_family(path)
    if vendor := detect_vendor(path):
        return open_openslide(path, vendor, [])
    if first_bytes[:3] in PICTURE_TYPES and suffix != ".mrxs":
        return open_picture_source(path, first_bytes)
    if suffix in ARCHIVE_SUFFIXES or first_bytes.startswith(_ARCHIVE_STARTS):
        raise SlideError(f"{path} is compressed or an archive, and a slide cannot be read inside one. Unpack it.")
    raise SlideError(
        f"{path} is unreadable: its content is not that of any supported slide format. "
        "Check that it opens in a slide viewer, and copy it again."
    )
