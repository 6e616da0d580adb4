"""Saves a slide's patches as PNG files."""

from pathlib import Path

import cv2
import numpy as np

from wsipipe.slides.reading.windows import read_blocks
from wsipipe.slides.slide import Slide, resizer
from wsipipe.workspace.arrays import read_arrays
from wsipipe.workspace.files import atomic
from wsipipe.workspace.headers import GridHeader


def export_patches(
    slide: Slide, coords_path: Path, header: GridHeader, size_px: int, folder: Path, threads: int
) -> None:
    """Replace `folder` by one with a PNG of `size_px` for each undamaged patch, named by its corner."""
    coords = read_arrays(coords_path, "coords")["coords"]
    resize = resizer(size_px)

    def encode(patches: np.ndarray) -> np.ndarray:
        encoded = np.empty(len(patches), object)
        for i, patch in enumerate(resize(patches)):
            encoded[i] = cv2.imencode(".png", patch[..., ::-1])[1]
        return encoded

    with atomic(folder) as temporary:
        temporary.mkdir()
        for block in read_blocks(slide.plan_patches(coords, header.patch_size_level0 or 0, size_px, encode), threads):
            whole = ~block.damaged
            for (x, y), png in zip(coords[block.indices[whole]], block.pixels[whole], strict=True):
                (temporary / f"x{x}_y{y}.png").write_bytes(png)
        slide.require_unchanged()
        (temporary / f".{header.key}").touch()
