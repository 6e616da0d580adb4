"""Draws small synthetic slides that look a little like H&E. They show the commands at work, and prove nothing."""

from pathlib import Path

import cv2
import numpy as np
import tifffile

_SIZE_UM = (1280, 900)
_GLASS, _STROMA, _TUMOUR, _NUCLEUS = (243, 242, 244), (232, 168, 200), (196, 138, 190), (84, 48, 130)
_DRAWING_MPP = 0.5
_FIELD_STEP_PX = 16


def _field(rng: np.random.Generator, size: tuple[int, int], knots: int) -> np.ndarray:
    return cv2.resize(rng.standard_normal((knots, knots), np.float32), size, interpolation=cv2.INTER_CUBIC)


def _blob(rng: np.random.Generator, size: tuple[int, int], centre: np.ndarray, radius: float) -> np.ndarray:
    coarse = (size[0] // _FIELD_STEP_PX, size[1] // _FIELD_STEP_PX)
    y, x = np.meshgrid(*(np.linspace(0, 1, side, dtype=np.float32) for side in coarse[::-1]), indexing="ij")
    depth = 1 - np.hypot(x - centre[0], y - centre[1]) / radius + 0.14 * _field(rng, coarse, 6)
    return cv2.resize(depth.astype(np.float32), size) > 0


def _draw_nuclei(rng: np.random.Generator, pixels: np.ndarray, where: np.ndarray, every_px: int, radius: float) -> None:
    points = rng.integers(0, where.shape, (where.size // every_px**2, 2))
    for y, x in points[where[*points.T]].tolist():
        axes = (round(radius * rng.uniform(1, 1.6)), round(radius * rng.uniform(0.6, 1)))
        colour = (np.array(_NUCLEUS) + rng.uniform(-15, 45)).tolist()
        cv2.ellipse(pixels, (x, y), axes, rng.uniform(0, 180), 0, 360, colour, -1, cv2.LINE_AA)


def draw_slide(rng: np.random.Generator, with_tumour: bool) -> np.ndarray:
    """uint8 RGB [H, W, 3] at 0.5 µm/px."""
    size = (round(_SIZE_UM[0] / _DRAWING_MPP), round(_SIZE_UM[1] / _DRAWING_MPP))
    tissue = _blob(rng, size, rng.uniform(0.46, 0.54, 2), 0.37)
    tumour = _blob(rng, size, rng.uniform(0.36, 0.64, 2), rng.uniform(0.13, 0.2)) & tissue & with_tumour
    palette = np.array([_GLASS, _STROMA + rng.uniform(-8, 8, 3), _TUMOUR + rng.uniform(-8, 8, 3)], np.uint8)
    pixels = palette[tissue.view(np.uint8) + tumour]
    fibres = (np.abs(_field(rng, size, 150)) * 16 * tissue).astype(np.uint8)
    pixels = cv2.subtract(pixels, cv2.merge([fibres // 2, fibres, fibres // 2]))
    _draw_nuclei(rng, pixels, tissue & ~tumour, 46, 5)
    _draw_nuclei(rng, pixels, tumour, 23, 8)
    return cv2.GaussianBlur(pixels, (3, 3), 0)


def write_slide(path: Path, pixels: np.ndarray, mpp: float) -> None:
    """A tiled, pyramidal JPEG TIFF of the drawn `pixels`, as if scanned at `mpp`."""
    with tifffile.TiffWriter(path) as tiff:
        for downsample in (1, 4):
            scale = _DRAWING_MPP / mpp / downsample
            tiff.write(
                cv2.resize(
                    pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
                ),
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": 80},
                resolution=(1e4 / mpp / downsample,) * 2,
                resolutionunit="centimeter",
                subfiletype=int(downsample > 1),
                description="A synthetic slide, drawn by wsipipe demo",
                metadata=None,
            )
