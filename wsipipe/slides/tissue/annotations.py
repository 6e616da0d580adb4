"""Reads a file of drawn areas, from whichever tool its content shows it to be."""

import json
from pathlib import Path
from xml.etree.ElementTree import ParseError

from defusedxml.ElementTree import fromstring

from wsipipe.errors import SlideError
from wsipipe.names import ANNOTATION_FORMATS
from wsipipe.slides.tissue.shapes import Annotation
from wsipipe.slides.tissue.tools.asap import read_asap
from wsipipe.slides.tissue.tools.imagescope import read_imagescope
from wsipipe.slides.tissue.tools.ndpview import PxFromNm, read_ndpview
from wsipipe.slides.tissue.tools.qupath import read_qupath
from wsipipe.user_files import Watchdog, decode_text, regular_file_status

MAX_FILE_MB = 100


def read_annotations(
    path: Path | str,
    bounds_origin_px: tuple[int, int],
    px_from_nm: PxFromNm | None = None,
    *,
    may_be_blank: bool = False,
) -> list[Annotation]:
    """Return the file's areas with their holes cut out. Points and lines are left out.

    QuPath counts from the slide's `bounds_origin_px`, and NDP.view needs its `px_from_nm`.
    """
    path = Path(path)
    try:
        if Watchdog(path).read(lambda: regular_file_status(path)).st_size > MAX_FILE_MB * 1e6:
            raise ValueError(f"it is larger than {MAX_FILE_MB} MB")
        text = decode_text(Watchdog(path).read(path.read_bytes))[0].strip()
        if may_be_blank and not text:
            return []
        return [found for found in _parse(path, text, bounds_origin_px, px_from_nm) if not found.geometry.is_empty]
    except (ValueError, ParseError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
        cause = "it is not text" if isinstance(error, UnicodeError) else cause
        raise SlideError(
            f"{path}: cannot read the annotations: {cause}. "
            f"Export the annotations alone again, as {ANNOTATION_FORMATS}."
        ) from error


def read_unplaced(path: Path) -> list[Annotation]:
    """The file's areas without their slide, for when only their classes matter."""
    return read_annotations(path, (0, 0), lambda points_nm: points_nm / 1000, may_be_blank=True)


def _parse(path: Path, text: str, bounds_origin_px: tuple[int, int], px_from_nm: PxFromNm | None) -> list[Annotation]:
    if text.startswith(("{", "[")):
        return read_qupath(json.loads(text), bounds_origin_px)
    if not text.startswith("<"):
        raise ValueError("it is neither JSON nor XML" if text else "it is empty")
    root = fromstring(text)
    if root.tag == "ASAP_Annotations" or root.find("Annotation/Coordinates") is not None:
        return read_asap(root)
    if root.tag == "Annotations":
        return read_imagescope(root)
    if root.tag != "annotations" or root.find("*") is not root.find("ndpviewstate"):
        raise ValueError(f"XML that starts with <{root.tag}> is not a known format")
    if px_from_nm is None:
        raise SlideError(
            f"{path} places its outlines from the centre of the glass, and the slide does not say where it lay on the "
            "glass. Use the Hamamatsu file that they were drawn on, or give the outlines in pixels as GeoJSON."
        )
    return read_ndpview(root, px_from_nm)
