"""Find pen strokes and printed marks.

Colour alone cannot tell ink from stain. A stroke starts where the colour is beyond doubt and the surface is smooth,
and is followed from there through the fainter pixels that touch it. Masks are uint8, 0 or 1.
"""

import cv2
import numpy as np

from wsipipe.slides.tissue.masks import keep_parts, morph, spread

_CORE_WIDTH_UM = 90
_MIN_CORE_MM2 = 0.01
_WIDEST_STROKE_UM = 3000
_SOLID_UM = 150
_SKIP_UM = 150
_HALO_UM = 70
_SMEAR_UM = 400


def find_ink(balanced: np.ndarray, mpp: float) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of ink, and of what may be either red ink or blood, in an RGB image whose glass is white."""
    red, green, blue = cv2.split(cv2.blur(balanced, (3, 3)))
    smooth = cv2.medianBlur(cv2.absdiff(cv2.extractChannel(balanced, 1), green), 3) <= 3
    red_ink, maybe_red = _red(red, green, blue, smooth, mpp)
    ink = _blue_or_green(red, green, blue, smooth, mpp) | _black(red, green, blue, smooth, mpp) | red_ink
    return morph(ink, cv2.MORPH_DILATE, 2 * _HALO_UM, mpp), maybe_red


def _blue_or_green(red: np.ndarray, green: np.ndarray, blue: np.ndarray, smooth: np.ndarray, mpp: float) -> np.ndarray:
    # These pens absorb red most. Haematoxylin and eosin absorb green most, and DAB blue.
    cyan, blueness = cv2.subtract(green, red), cv2.subtract(blue, red)
    sure_blue = (blueness > 85) & (cv2.subtract(red, green) < 10) & ((cyan > 40) | (red < 60))
    sure_green = ((cyan > 25) | ((cyan > 12) & (red < 60))) & (cv2.subtract(blue, green) < 8)
    cores = _cores(sure_blue | sure_green, smooth, mpp)
    if not cores.any():
        return cores
    # Pale blue is also the counterstain of IHC, so it counts only where smooth and close to a stroke.
    smear = (cyan > 8) & smooth & _near(cores, mpp)
    over_tissue = (red < 120) & ((cyan > 2) | (blueness > 70)) & _darker_than_around(red, mpp)
    return _follow(cores, sure_blue | sure_green | smear | over_tissue)


def _black(red: np.ndarray, green: np.ndarray, blue: np.ndarray, smooth: np.ndarray, mpp: float) -> np.ndarray:
    brightest = cv2.max(cv2.max(red, green), blue)
    chroma = spread(red, green, blue)
    not_dab = (cv2.subtract(red, blue) <= 18) | (cv2.subtract(blue, green) >= 4)
    sure = (
        ((brightest < 60) & (chroma < 32)) | ((brightest < 80) & (chroma < 26)) | ((brightest < 130) & (chroma < 16))
    ) & not_dab
    cores = _cores(sure, smooth | (brightest < 45), mpp)
    if not cores.any():
        return cores
    over_tissue = (brightest < 140) & (chroma < 55) & not_dab & _darker_than_around(brightest, mpp)
    # Thin black over tissue has the colour of packed nuclei, but those are mottled where a stroke is solid.
    solid = morph((sure | over_tissue).view(np.uint8), cv2.MORPH_OPEN, _SOLID_UM, mpp)
    grey = (chroma < 16) & (chroma < (255 - brightest) // 2)
    smear = (brightest < 245) & smooth & _near(cores, mpp)
    faint = sure | solid | (grey & ((brightest < 190) | smear))
    skipped = morph(solid, cv2.MORPH_DILATE, _SKIP_UM, mpp, square=True)
    return faint & _follow(cores, faint | skipped)


def _red(
    red: np.ndarray, green: np.ndarray, blue: np.ndarray, smooth: np.ndarray, mpp: float
) -> tuple[np.ndarray, np.ndarray]:
    """Blood has the colour of red ink, so shape decides: ink is an even line, over bare glass or very long."""
    rest = cv2.max(green, blue)
    reddish = (cv2.subtract(red, rest) > 45) & (rest < red // 2) & (cv2.subtract(blue, green) < 30)
    lines = _cores(reddish, smooth, mpp)
    if not lines.any():
        return lines, lines
    count, labels = cv2.connectedComponents(lines)

    def pixels(where: np.ndarray) -> np.ndarray:
        return np.bincount(labels[where.view(bool)], minlength=count)

    rim = lines - morph(lines, cv2.MORPH_ERODE, 3 * mpp, mpp, square=True)
    beside_glass = morph((green > 240).view(np.uint8), cv2.MORPH_DILATE, 6 * mpp + _HALO_UM, mpp, square=True)
    area, length = pixels(lines), pixels(rim) / 2
    slender = (length**2 > 6 * area) & (length * mpp > 2000)
    over_glass = (length**2 > 10 * area) & (pixels(rim & beside_glass) > 0.2 * length)
    longer_than_vessels = (length**2 > 40 * area) & (length * mpp > 15_000)
    drawn = slender & (pixels(lines & smooth) > 0.6 * area) & (over_glass | longer_than_vessels)
    verdict = (slender.astype(np.uint8) + drawn)[labels]
    return (verdict == 2).view(np.uint8), (verdict == 1).view(np.uint8)


def _cores(sure: np.ndarray, smooth: np.ndarray, mpp: float) -> np.ndarray:
    """The parts that are too wide for nuclei, too smooth for stained tissue and no wider than a pen."""
    cores = morph(sure.view(np.uint8), cv2.MORPH_OPEN, _CORE_WIDTH_UM, mpp)
    if not cores.any():
        return cores
    cores = keep_parts(cores, smooth, min_share=0.15, min_px=_MIN_CORE_MM2 * 1e6 / mpp**2)
    too_wide = morph(cores, cv2.MORPH_ERODE, _WIDEST_STROKE_UM, mpp, square=True)
    return cores - keep_parts(cores, too_wide, min_px=1) if too_wide.any() else cores


def _darker_than_around(channel: np.ndarray, mpp: float) -> np.ndarray:
    around = morph(channel, cv2.MORPH_CLOSE, _WIDEST_STROKE_UM / 2, mpp, square=True)
    return channel < cv2.convertScaleAbs(around, alpha=0.7)


def _near(cores: np.ndarray, mpp: float) -> np.ndarray:
    return morph(cores, cv2.MORPH_DILATE, 2 * _SMEAR_UM, mpp, square=True).view(bool)


def _follow(cores: np.ndarray, faint: np.ndarray) -> np.ndarray:
    return keep_parts(cores | faint, cores, min_share=0.005)
