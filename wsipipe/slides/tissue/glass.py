"""Measure the glass, whose colour varies over a slide where stain has bled into the mountant.

Colour cannot tell such a tint from pale tissue, but texture can, because a tint has none. So any wide, bright and
smooth area is bare glass, whatever its hue. The work is done on square blocks of pixels.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from wsipipe.slides.tissue.masks import enlarge, keep_parts, sample, shrink, spread

_BLOCK_UM = 50
_MIN_BLOCK_PX = 4
_USUAL_GLASS_LEVEL = 240
_MIN_GLASS_LEVEL = 140
_WHITE_LEVEL = 252
_MIN_GLASS_SHARE = 0.005
_MAX_TEXTURE = 1.0  # in grey levels; real glass has up to 0.8, and stained tissue mostly over 2
_MIN_BARE_MM2 = 2  # smaller smooth areas may be colloid or mucin
_MIN_TINT_MM2 = 0.5  # smaller ones may be the smooth stretches of a pen stroke
_MIN_AREA_IN_CROP_MM2 = 0.1
_MIN_TINT_CHROMA = 4
_MIN_PEN_CHROMA = 12
_MIN_TINT_TRANSMISSION = 2 / 3  # anything darker is tissue or ink, however smooth
_TINT_REACH_BLOCKS = 3


@dataclass(frozen=True)
class Glass:
    """`colour` is the glass's RGB at each pixel, uint8 [H, W, 3], and `bare` a mask of where nothing is on it.

    `cast` is how far the most tinted glass is from grey.
    """

    colour: np.ndarray
    bare: np.ndarray
    cast: float = 0
    chroma_noise: float = 0
    grain: float = 0
    seen: bool = True


def measure_glass(image: np.ndarray, grain: np.ndarray, valid: np.ndarray, mpp: float) -> Glass:
    """Measure the glass in an RGB image. `grain` is how far each pixel lies below its surroundings."""
    block_px = max(_MIN_BLOCK_PX, round(_BLOCK_UM / mpp))
    block_um = block_px * mpp
    blocks = shrink(image, block_px)
    level = _level(blocks)
    bright = (level >= _MIN_GLASS_LEVEL) & (shrink(valid.view(np.uint8) * 255, block_px) == 255)
    bare = _wide(_smooth(image, grain, bright, level < _WHITE_LEVEL, block_px), _MIN_BARE_MM2, block_um)

    soft = cv2.blur(image, (3, 3))
    roughness = cv2.morphologyEx(cv2.extractChannel(soft, 1), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    on_bare = sample(enlarge(bare, block_px, valid.shape), valid).view(bool)
    colours, grains = sample(soft, valid), sample(grain, valid)
    clean = _cleanest(colours, sample(roughness, valid), grains, on_bare)
    if not clean.any():
        return Glass(np.full_like(image, _USUAL_GLASS_LEVEL), np.zeros_like(grain), seen=False)
    channels = np.array([channel[clean] for channel in colours.T], np.int16)
    colour = np.median(channels, axis=1).round().astype(np.uint8)
    chroma_noise = np.median(np.ptp(channels - colour[:, None], axis=0))
    # The cleanest pixels miss whatever is printed or smeared on the glass, so its grain is taken from all of it.
    all_glass = on_bare & (_level(colours) < _WHITE_LEVEL)
    if all_glass.sum() > clean.sum() / 4:
        glass_grain = np.percentile(grains[all_glass], 80)
    else:
        glass_grain = np.percentile(grains[clean], 70)

    bare &= level >= _MIN_TINT_TRANSMISSION * min(colour.min(), _USUAL_GLASS_LEVEL)
    local = _local_colours(blocks, bare, colour, block_um)
    return Glass(
        colour=enlarge(local, block_px, valid.shape, cv2.INTER_LINEAR),
        bare=enlarge(bare, block_px, valid.shape),
        cast=float(spread(*cv2.split(local)).max()),
        chroma_noise=float(chroma_noise),
        grain=float(glass_grain),
    )


def _level(colours: np.ndarray) -> np.ndarray:
    """The lowest of each colour's three channels."""
    return np.minimum(np.minimum(colours[..., 0], colours[..., 1]), colours[..., 2])


def _smooth(
    image: np.ndarray, grain: np.ndarray, bright: np.ndarray, off_white: np.ndarray, block_px: int
) -> np.ndarray:
    """A mask of the bright blocks that have about as little texture and grain as this slide's glass."""
    green = cv2.extractChannel(image, 1)
    # A median follows a step, so the edge of a pool of mountant does not count as texture.
    detail = cv2.absdiff(green, cv2.medianBlur(green, 3))
    texture, grain = (cv2.blur(shrink(part.astype(np.float32), block_px), (3, 3)) for part in (detail, grain))
    smooth = bright & (texture <= _MAX_TEXTURE)
    usual = smooth & off_white  # pure white has no noise to go by
    if usual.any():
        smooth &= texture <= 0.2 + 2 * np.median(texture[usual])
        smooth &= grain <= 0.5 + 2 * np.median(grain[usual])
    return smooth.view(np.uint8)


def _wide(mask: np.ndarray, min_mm2: float, block_um: float) -> np.ndarray:
    """Keep the parts of at least this area. In a small image, a hundredth of it is enough."""
    block_mm2 = block_um**2 / 1e6
    needed_mm2 = np.clip(mask.size * block_mm2 / 100, _MIN_AREA_IN_CROP_MM2, min_mm2)
    return keep_parts(mask, mask, min_px=needed_mm2 / block_mm2)


def _cleanest(colours: np.ndarray, roughness: np.ndarray, grain: np.ndarray, on_bare: np.ndarray) -> np.ndarray:
    """Say which sampled pixels are the brightest flat glass. It is bare, or pale grey gaps in the tissue."""
    level = _level(colours)
    chroma = np.maximum(np.maximum(colours[:, 0], colours[:, 1]), colours[:, 2]) - level
    flat, very_flat = ((roughness <= limit) & (level >= _MIN_GLASS_LEVEL) for limit in (6, 2))
    too_few = _MIN_GLASS_SHARE * len(colours)
    gaps = chroma <= 25
    if (on_bare & (level < _WHITE_LEVEL)).sum() > too_few:
        gaps &= level > np.median(level[on_bare]) + 20  # or pale tissue, being greyer, would outdo tinted glass
    glass = flat & (on_bare | gaps)
    off_white = very_flat & (level < _WHITE_LEVEL) & (chroma <= 12)
    if off_white.sum() > 0.02 * len(colours) and np.percentile(grain[off_white], 70) <= 3:
        # Scanners fill what they skip with pure white, which is brighter than their glass.
        glass &= level < _WHITE_LEVEL
    if glass.sum() <= too_few:
        return np.zeros_like(glass)
    return glass & (level >= np.percentile(level[glass], 90) - 10)


def _local_colours(blocks: np.ndarray, bare: np.ndarray, colour: np.ndarray, block_um: float) -> np.ndarray:
    """The colour of the glass in each block: `colour`, except where a tint gives it another hue."""
    clean = cv2.merge([np.full_like(bare, channel) for channel in colour])

    def tint_chroma(colours: np.ndarray) -> np.ndarray:
        return spread(*cv2.split(cv2.subtract(clean, colours)))

    chroma = tint_chroma(blocks)
    wide_tint = _wide(bare & (chroma >= _MIN_TINT_CHROMA), _MIN_TINT_MM2, block_um)
    if not wide_tint.any():
        return clean
    local = cv2.min(_extend(blocks, wide_tint | (bare & (chroma < _MIN_PEN_CHROMA))), clean)
    # Grey shading is never taken for stain, and to follow it would only cost the palest fat.
    return cv2.copyTo(local, (tint_chroma(local) >= _MIN_TINT_CHROMA).view(np.uint8), clean)


def _extend(blocks: np.ndarray, bare: np.ndarray) -> np.ndarray:
    """Carry the colour of the bare blocks on under everything else."""
    # The darkest colour nearby wins, or the rim of a pool would be darker than its glass and pass for tissue.
    reach = np.ones((2 * _TINT_REACH_BLOCKS + 1,) * 2, np.uint8)
    darkest = cv2.erode(cv2.copyTo(blocks, bare, np.full_like(blocks, 255)), reach)
    known = cv2.merge([cv2.dilate(bare, reach).astype(np.float32)] * 3)
    return cv2.convertScaleAbs(_interpolate(darkest * known, known))


def _interpolate(weighted: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Fill in what has no weight from ever coarser copies of the rest. `weighted` is the values times `weight`."""
    if weight.min() > 0:
        return weighted / weight
    coarse = _interpolate(cv2.pyrDown(weighted), cv2.pyrDown(weight))
    return weighted + (1 - weight) * cv2.resize(coarse, weight.shape[1::-1])
