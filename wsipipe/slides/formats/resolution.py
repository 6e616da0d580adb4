"""Which pixel size to believe."""

from collections.abc import Sequence
from typing import NamedTuple

_MICRONS_PER_UNIT = {
    **dict.fromkeys(("nm", "nanometer"), 1e-3),
    # ImageJ writes the micro sign as an escape.
    **dict.fromkeys(("µm", "μm", "\\u00b5m", "um", "micron", "micrometer"), 1.0),
    **dict.fromkeys(("mm", "millimeter"), 1e3),
    **dict.fromkeys(("cm", "centimeter"), 1e4),
    **dict.fromkeys(("m", "meter"), 1e6),
    **dict.fromkeys(("in", "inch"), 25_400.0),
}

# Print resolutions lie above this range: 72 dpi is 353 µm, and 1,200 dpi is 21 µm.
_PLAUSIBLE_MPP = (0.05, 16.0)
# A DICOM level states a measured spacing, and a coarse one often comes without the rest of its series.
_COARSEST_DICOM_MPP = 80.0
# Finer pixels need an oil objective. Without one stated, they are likelier a slip between millimetres and centimetres.
_FINEST_DRY_MPP = 0.08
_MPP_AT_1X = 10.0
_MAX_ASPECT = 1.05
# Cameras and adapters make pixels up to about four times as fine as the objective suggests.
_USUAL_OBJECTIVE_RATIO, _MAX_OBJECTIVE_RATIO = 1.6, 5.0
# The long sides of an ordinary glass slide, and of the largest whole mounts
_USUAL_GLASS_MM, _LARGEST_GLASS_MM = 80, 210

PixelSize = tuple[float, float]  # x and y, in microns


class StatedResolution(NamedTuple):
    """Microns per level-0 pixel. `source` is "file", "objective" or "none"."""

    mpp: float | None
    source: str
    doubt: str | None = None


def microns_per(unit: str) -> float:
    """0 for what is no unit of length."""
    return _MICRONS_PER_UNIT.get(unit.strip().lower().removesuffix("s").replace("metre", "meter"), 0)


def stated_resolution(
    pixel_sizes: Sequence[PixelSize], objective_power: float | None, scanner: str, length_px: int
) -> StatedResolution:
    """The first of the file's pixel sizes that can be true, else the one that its objective implies."""
    coarsest = _COARSEST_DICOM_MPP if scanner == "dicom" else _PLAUSIBLE_MPP[1]
    implied = _MPP_AT_1X / objective_power if objective_power else 0
    implied = implied if _PLAUSIBLE_MPP[0] <= implied <= coarsest else 0
    disbelief = None
    for size in pixel_sizes:
        if all(0 < mpp <= coarsest for mpp in size):
            mpp = sum(size) / 2
            if not (reason := _contradiction(mpp, implied, length_px)):
                return StatedResolution(mpp, "file", _doubt(size, implied, length_px))
            disbelief = disbelief or f"its stated {mpp:.3g} µm/px {reason}, and was not used"
    return StatedResolution(implied or None, "objective" if implied else "none", disbelief)


def _contradiction(mpp: float, implied_mpp: float, length_px: int) -> str | None:
    if mpp * length_px > 1000 * _LARGEST_GLASS_MM:
        return f"would make it {mpp * length_px / 1000:,.0f} mm long"
    if mpp * _MAX_OBJECTIVE_RATIO < implied_mpp:
        return f"is far too fine for its {_MPP_AT_1X / implied_mpp:g}x objective"
    if mpp < (_PLAUSIBLE_MPP[0] if implied_mpp else _FINEST_DRY_MPP):
        return "is finer than slide scanners resolve"
    return None


def _doubt(size: PixelSize, implied_mpp: float, length_px: int) -> str | None:
    mpp = sum(size) / 2
    if max(size) > _MAX_ASPECT * min(size):
        return f"pixels are not square ({size[0]:.3g} by {size[1]:.3g} µm)"
    if implied_mpp and max(mpp / implied_mpp, implied_mpp / mpp) > _USUAL_OBJECTIVE_RATIO:
        return f"{mpp:.3g} µm/px does not fit a {_MPP_AT_1X / implied_mpp:g}x objective"
    if mpp * length_px > 1000 * _USUAL_GLASS_MM:
        return f"{mpp:.3g} µm/px makes it {mpp * length_px / 1000:.0f} mm long, more than an ordinary glass slide"
    return None
