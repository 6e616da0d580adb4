"""Which pixel size to believe."""

from typing import NamedTuple

MICRONS_PER_UNIT = {
    **dict.fromkeys(("nm", "nanometer"), 1e-3),
    **dict.fromkeys(("µm", "μm", "um", "micron", "micrometer"), 1.0),
    **dict.fromkeys(("mm", "millimeter"), 1e3),
    **dict.fromkeys(("cm", "centimeter"), 1e4),
    **dict.fromkeys(("m", "meter"), 1e6),
    "inch": 25_400.0,
}

# Print resolutions lie above this range: 72 dpi is 353 µm, and 1,200 dpi is 21 µm.
PLAUSIBLE_MPP = (0.05, 16.0)
# A DICOM level states a measured spacing, and a coarse one often comes without the rest of its series.
_COARSEST_DICOM_MPP = 80.0
_MPP_AT_1X = 10.0
_MAX_ASPECT = 1.05
_MAX_OBJECTIVE_RATIO = 1.6


class StatedResolution(NamedTuple):
    mpp: float | None
    source: str
    doubt: str | None = None


def stated_resolution(
    mpp_xy: tuple[float, float] | None, objective_power: float | None, scanner: str
) -> StatedResolution:
    """The file's pixel size if that is plausible, else the one that its objective implies."""
    low, high = PLAUSIBLE_MPP[0], _COARSEST_DICOM_MPP if scanner == "dicom" else PLAUSIBLE_MPP[1]
    implied = _MPP_AT_1X / objective_power if objective_power else 0
    if mpp_xy and all(low <= mpp <= high for mpp in mpp_xy):
        mpp, doubt = sum(mpp_xy) / 2, None
        if max(mpp_xy) > _MAX_ASPECT * min(mpp_xy):
            doubt = f"pixels are not square ({mpp_xy[0]:.3g} by {mpp_xy[1]:.3g} µm)"
        elif implied and max(mpp / implied, implied / mpp) > _MAX_OBJECTIVE_RATIO:
            doubt = f"{mpp:.3g} µm/px does not fit a {objective_power:g}x objective"
        return StatedResolution(mpp, "file", doubt)
    if low <= implied <= high:
        return StatedResolution(implied, "objective")
    ignored = f"its stated {mpp_xy[0]:.4g} µm/px is not plausible" if mpp_xy and mpp_xy[0] else None
    return StatedResolution(None, "none", ignored)
