"""What TIFF writers say of an image in their tags, descriptions and OME-XML."""

import re
from typing import NamedTuple
from xml.etree.ElementTree import Element

import tifffile
from defusedxml import ElementTree

from wsipipe.slides.formats.resolution import PixelSize, microns_per

_NUMBER = r"\W{1,4}?(\d+(?:[.,]\d+)?)"
# As Aperio, PerkinElmer, Huron and scripts word it
_DESCRIBED_MPP = re.compile(
    rf"\b(?:mpp(?:[-_ ]?x)?|microns?[ _]?per[ _]?pixel|PixelSizeMicrons){_NUMBER}|\bResolution{_NUMBER} ?[uµ]m\b",
    re.IGNORECASE,
)
_DESCRIBED_POWER = re.compile(rf"\b(?:AppMag|Objective[ _-]?Power|Magnification){_NUMBER}", re.IGNORECASE)
_IMAGEJ_UNIT = re.compile(r"^ImageJ=.*^unit=(\S+)", re.MULTILINE | re.DOTALL)
_RED_GREEN_BLUE = (0xFF0000, 0x00FF00, 0x0000FF)


class ImageMetadata(NamedTuple):
    """What a file says of one image. 0 stands for unknown."""

    # The most trustworthy first
    pixel_sizes: list[PixelSize]
    objective_power: float = 0
    channel_count: int = 0
    # Which of three separate channels are red, green and blue
    channel_order: tuple[int, ...] = (0, 1, 2)


def _described(pattern: re.Pattern[str], description: str) -> float:
    match = pattern.search(description)
    return float(next(filter(None, match.groups())).replace(",", ".")) if match else 0


def stated_by_page(page: tifffile.TiffPage) -> ImageMetadata:
    """From the resolution tags, and then the description."""
    description = page.description if isinstance(page.description, str) and not page.is_ome else ""
    tag_unit = {tifffile.RESUNIT.INCH: "inch", tifffile.RESUNIT.CENTIMETER: "cm", 4: "mm", 5: "µm"}
    imagej = _IMAGEJ_UNIT.search(description)
    unit_um = microns_per(imagej[1] if imagej else tag_unit.get(page.resolutionunit, ""))
    per_unit_x, per_unit_y = page.resolution
    sizes = [(unit_um / per_unit_x, unit_um / per_unit_y)] if unit_um and per_unit_x and per_unit_y else []
    if mpp := _described(_DESCRIBED_MPP, description):
        sizes.append((mpp, mpp))
    return ImageMetadata(sizes, _described(_DESCRIBED_POWER, description))


def stated_by_ome(xml: str) -> list[ImageMetadata]:
    """One for each image."""
    root = ElementTree.fromstring(xml)
    powers = {lens.get("ID"): float(lens.get("NominalMagnification", 0)) for lens in root.iterfind(".//{*}Objective")}
    stated = []
    for image in root.iterfind("{*}Image"):
        pixels, lens = image.find("{*}Pixels"), image.find("{*}ObjectiveSettings")
        x, y = (
            float(pixels.get(f"PhysicalSize{axis}", 0)) * microns_per(pixels.get(f"PhysicalSize{axis}Unit", "µm"))
            for axis in "XY"
        )
        power = powers.get(None if lens is None else lens.get("ID"), next(iter(powers.values()), 0))
        order = _channel_order(pixels.findall("{*}Channel"))
        stated.append(ImageMetadata([(x, y or x)] if x else [], power, int(pixels.get("SizeC", 0)), order))
    return stated


def _channel_order(channels: list[Element]) -> tuple[int, ...]:
    colours = [int(channel.get("Color", -1)) >> 8 & 0xFFFFFF for channel in channels]
    if sorted(colours) == sorted(_RED_GREEN_BLUE):
        return tuple(map(colours.index, _RED_GREEN_BLUE))
    names = [channel.get("Name", "").lower() for channel in channels]
    for wanted in (["red", "green", "blue"], ["r", "g", "b"]):
        if sorted(names) == sorted(wanted):
            return tuple(map(names.index, wanted))
    return 0, 1, 2
