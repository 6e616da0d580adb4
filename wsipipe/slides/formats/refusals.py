"""Says in a user's words why OpenSlide would not open a file."""

import re
from pathlib import Path

from wsipipe.errors import SlideError
from wsipipe.slides.formats.source import CONVERT_HINT

_ZEISS_DIMENSIONS = {"T": "time (T)", "Z": "focal planes (Z)"}
_FROM_ZEN = "Export one plane as an RGB OME-TIFF, from ZEN or with QuPath's convert-ome."
# By the format and what OpenSlide's message holds: the cause and fix for it
_CAUSES = {
    ("dicom", "image flavor|ImageType"): (
        "lacks the DICOM Image Type, which tells a level of the scan from a photograph of its label. "
        "Export or convert the slide again, with a tool that writes that tag."
    ),
    ("dicom", "No pyramid levels"): (
        "is of a DICOM series that holds no scan, but only pictures such as its label. "
        "Put all the files of the series in this folder."
    ),
    ("dicom", "transfer syntax"): f"has a DICOM compression that cannot be read. {CONVERT_HINT}",
    ("zeiss", "subblock channel"): (
        "holds several channels, as fluorescence scans do. Only 8-bit RGB brightfield slides are supported: "
        "export it as that if it is one, or leave it out."
    ),
    ("zeiss", "JPEG XR"): f"is compressed with JPEG XR, which cannot be read. {_FROM_ZEN}",
}


def refusal(path: Path, vendor: str, message: str) -> SlideError:
    """The error for OpenSlide's `message`."""
    if dimension := re.search(r'subblock dimension "(\w+)"', message):
        name = _ZEISS_DIMENSIONS.get(dimension[1], dimension[1])
        return SlideError(
            f"{path} is a CZI file with a dimension of {name}, which cannot be read even if its length is one. "
            f"{_FROM_ZEN}"
        )
    # In a DICOM series, the fault may lie in another file than the one that stands for the slide.
    member = re.match(r"Reading (.+?): ", message)
    culprit = member[1] if member else path
    for (of_vendor, pattern), cause in _CAUSES.items():
        if of_vendor == vendor and re.search(pattern, message[member.end() if member else 0 :]):
            return SlideError(f"{culprit} {cause}")
    return SlideError(
        f"{path} is a damaged or unsupported variant of the {vendor} format (OpenSlide: {message}). "
        "Copy it again, or export it as OME-TIFF from the scanner's software."
    )
