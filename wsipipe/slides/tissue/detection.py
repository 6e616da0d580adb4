"""Find tissue on a slide's overview. Sizes are physical, and colours are relative to that slide's glass."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from wsipipe.errors import SlideError
from wsipipe.slides.tissue.cytology import find_scattered_cells
from wsipipe.slides.tissue.glass import Glass, measure_glass
from wsipipe.slides.tissue.ink import find_ink
from wsipipe.slides.tissue.masks import enlarge, keep_parts, morph, sample, shrink, spread

_WORKING_PIXELS = 1_000_000
_FINEST_MPP = 6
_NEIGHBOURS = np.ones((3, 3), np.uint8)
_BLACK = 16
_FAT_CELL_UM = 130
_MIN_WIDTH_UM = 70
_MIN_FRAGMENT_MM2 = 0.015
_MAX_HOLE_MM2 = 0.1


@dataclass(frozen=True)
class Tissue:
    """`mask` and `ink` are bool [H, W]. `doubt` runs from 0 to 1, and `doubts` gives the reasons, gravest first."""

    mask: np.ndarray
    ink: np.ndarray
    doubt: float
    doubts: tuple[str, ...]


def find_tissue(
    overview: np.ndarray, mpp: float, scanned: np.ndarray | None = None, *, keep_ink: bool = False
) -> Tissue:
    """Find tissue in a uint8 [H, W, 3] RGB overview. Pixels where `scanned` is False are ignored."""
    height, width = overview.shape[:2]
    scanned = np.ones((height, width), bool) if scanned is None else scanned
    step = math.ceil(max(math.sqrt(height * width / _WORKING_PIXELS), _FINEST_MPP / mpp))
    image, valid, mpp = shrink(overview, step), scanned[::step, ::step], mpp * step
    _refuse_fluorescence(sample(image, valid))
    valid = valid & ~_black_border(image, valid, mpp)

    # How far each pixel lies below its surroundings: the walls of fat cells show here and hardly in colour.
    grain = morph(cv2.extractChannel(image, 1), cv2.MORPH_BLACKHAT, max(100, 3 * mpp), mpp, square=True)
    glass = measure_glass(image, grain, valid, mpp)
    balanced = cv2.divide(image, glass.colour, scale=255)
    balanced = cv2.add(balanced, (255, 255, 255, 0), dst=balanced, mask=(~valid).view(np.uint8))

    ink, maybe_red = find_ink(balanced, mpp)
    stained, mesh = _signs_of_tissue(balanced, grain, glass, mpp)
    if keep_ink:
        stained, ink = stained | ink, np.zeros_like(ink)
    allowed = (1 - ink) & valid
    mask = _solid_tissue(stained, mesh, allowed, mpp)
    cells = find_scattered_cells(balanced, stained & allowed, mask, mpp) & allowed
    mask |= cells

    doubts = _doubts(mask, ink, maybe_red, glass, mpp)
    if cells.any():
        doubts["scattered cells, as in cytology"] = 0.2
    mask, ink = (enlarge(part, step, scanned.shape).view(bool) & scanned for part in (mask, ink))
    doubt = 1.0 - math.prod(1 - weight for weight in doubts.values())
    return Tissue(mask, ink, doubt, tuple(sorted(doubts, key=lambda reason: -doubts[reason])))


def _refuse_fluorescence(colours: np.ndarray) -> None:
    """Stains let some of every colour through. Fluorescence is dark, and what shines lacks at least one colour."""
    red, green, blue = colours.T
    brightest, darkest = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    mostly_dark = (brightest < 45).sum() > 0.3 * len(colours)
    if mostly_dark and (darkest > 130).sum() <= 0.1 * (brightest > _BLACK).sum():
        raise SlideError(
            "the image is dark, like a fluorescence scan on a black background. "
            "Only brightfield slides are supported: leave this one out."
        )


def _black_border(image: np.ndarray, valid: np.ndarray, mpp: float) -> np.ndarray:
    """Find what the scanner skipped and stored as black: pure black that reaches the edge of the scan."""
    black = cv2.inRange(image, (0, 0, 0), (_BLACK // 2,) * 3) // 255
    if not black.any():
        return black.view(bool)
    edge = cv2.dilate(np.pad(~valid, 1, constant_values=True).view(np.uint8), _NEIGHBOURS)[1:-1, 1:-1]
    border = keep_parts(black, edge, min_share=0.002)
    return morph(border, cv2.MORPH_DILATE, 5 * mpp, mpp, square=True).view(bool)


def _signs_of_tissue(
    balanced: np.ndarray, grain: np.ndarray, glass: Glass, mpp: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of stained pixels and of fine mesh. Shadows, dust and slide edges are grey, and are neither."""
    red, green, blue = cv2.split(balanced)
    darkness = 255 - cv2.min(cv2.min(red, green), blue)
    # Around anything dark, JPEG rings for 8 pixels and bleeds colour for 16.
    dark = darkness.clip(30) - 30
    ringing = cv2.max(
        *(cv2.dilate(dark // fade, np.ones((side, side), np.uint8)) for side, fade in ((15, 6), (31, 20)))
    )
    chroma = spread(*(cv2.blur(channel, (3, 3)) for channel in (red, green, blue)))
    coloured = (chroma >= round(4 + 2 * glass.chroma_noise)) & (chroma >= darkness // 8)
    stained = coloured & (darkness > ringing + 3)
    walls = ((grain >= round(2 + glass.grain * 1.4)) & (darkness >= ringing) & (darkness < 80)).view(np.uint8)
    walls &= 1 - glass.bare
    mesh = walls
    for cells in (1, 3):
        window_px = max(3, int(cells * _FAT_CELL_UM / mpp) | 1)
        mesh = mesh & (cv2.blur(walls * 255, (window_px, window_px)) > 0.15 * 255)
    return stained.view(np.uint8), _bridge(mesh, 2.5 * _FAT_CELL_UM, mpp)


def _bridge(mask: np.ndarray, gap_um: float, mpp: float) -> np.ndarray:
    """Close gaps. The margin keeps the image's edge from acting as the far side of one."""
    margin = math.ceil(gap_um / mpp)
    return morph(np.pad(mask, margin), cv2.MORPH_CLOSE, gap_um, mpp)[margin:-margin, margin:-margin]


def _solid_tissue(stained: np.ndarray, mesh: np.ndarray, allowed: np.ndarray, mpp: float) -> np.ndarray:
    """Bridge fat cells and fill small holes, then drop hairlines, specks and pieces with no stain."""
    mask = _bridge((stained | mesh) & allowed, max(_FAT_CELL_UM, 3 * mpp), mpp)
    image_mm2, pixel_mm2 = mask.size * mpp**2 / 1e6, mpp**2 / 1e6
    gaps = 1 - mask
    mask = 1 - keep_parts(gaps, gaps, min_px=min(_MAX_HOLE_MM2, image_mm2 / 20) / pixel_mm2)
    mask = morph(mask & allowed, cv2.MORPH_OPEN, _MIN_WIDTH_UM, mpp)
    return keep_parts(mask, stained, min_share=0.01, min_px=min(_MIN_FRAGMENT_MM2, image_mm2 / 4) / pixel_mm2)


def _doubts(mask: np.ndarray, ink: np.ndarray, maybe_red: np.ndarray, glass: Glass, mpp: float) -> dict[str, float]:
    """Reasons to look at this mask, each with a weight from 0 to 1."""
    tissue_px, ink_px = int(np.count_nonzero(mask)), int(np.count_nonzero(ink))
    ink_share = ink_px / max(1, ink_px + tissue_px)
    little = tissue_px * mpp**2 < 0.5e6 and tissue_px < 0.1 * mask.size
    checks = [
        ("no tissue", 1.0, tissue_px == 0),
        ("very little tissue", 0.6, tissue_px > 0 and (little or tissue_px < 0.005 * mask.size)),
        ("possible red ink", 0.5, (maybe_red & mask).any()),
        ("glass far from neutral", 0.5, glass.cast > 15),
        ("no glass seen", 0.4, not glass.seen),
        ("much ink" if ink_share > 0.15 else "some ink", min(0.7, 0.1 + ink_share), ink_share > 0.005),
    ]
    return {reason: weight for reason, weight, applies in checks if applies}
