"""The heatmap picture: attention over the slide, evidence beside it, and the most attended patches below."""

import importlib.util
import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from wsipipe.views.heatmaps.score_grid import (
    ATTENTION_COLOURS,
    EVIDENCE_COLOURS,
    TOP_PATCHES,
    ScoreGrid,
    evidence_limit,
)

MAX_EVIDENCE_PANELS = 8
_OPACITY = 0.7
_INK, _MUTED, _WHITE = (28, 36, 48), (91, 102, 117), (255, 255, 255)
# Text and side panels stop growing with the map here, since so large a picture is read by zooming in.
_LARGEST_LAYOUT_PX = 2400


class Scene(NamedTuple):
    """All that one picture shows. The maps are [N], and `top_corners` are in level-0 pixels."""

    title: str
    subtitle: str
    # Pixel (0, 0) starts at `origin_px`, and each covers `downsample` level-0 pixels.
    thumbnail: np.ndarray
    origin_px: tuple[int, int]
    downsample: float
    mpp: float
    grid: ScoreGrid
    attention: np.ndarray
    evidence: Mapping[str, np.ndarray]
    evidence_unit: str
    top_patches: Sequence[np.ndarray]
    top_corners: np.ndarray
    patch_px: int


@cache
def _font(size_px: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    # matplotlib's font, found without the cost of importing it
    spec = importlib.util.find_spec("matplotlib")
    fonts = Path(str(spec and spec.origin)).parent / "mpl-data" / "fonts" / "ttf"
    return ImageFont.truetype(fonts / ("DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"), size_px)


def overlaid(thumbnail: np.ndarray, area_px: Sequence[float], grid: ScoreGrid, cell_colours: np.ndarray) -> np.ndarray:
    """`area_px` is its x, y, width and height. Tissue turns grey, so that the colours read the same on any stain."""

    def cells_along(axis: int) -> np.ndarray:
        """The cell under each pixel's centre. Axis 0 runs down, and origins are (x, y)."""
        pixel_px = area_px[3 - axis] / thumbnail.shape[axis]
        offset_px = area_px[1 - axis] - grid.origin_px[1 - axis]
        centres_px = offset_px + (np.arange(thumbnail.shape[axis]) + 0.5) * pixel_px
        return np.floor(centres_px / grid.cell_px).astype(int).clip(-1, grid.shape[axis])

    cell_rows, rows = np.unique(cells_along(0), return_inverse=True)
    cell_columns, columns = np.unique(cells_along(1), return_inverse=True)
    wide = grid.picture(cell_colours, cell_rows, cell_columns).take(columns, axis=1)
    paint, covered = np.ascontiguousarray(wide[..., :3])[rows], np.ascontiguousarray(wide[..., 3])[rows]
    grey = cv2.cvtColor(cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    blended = cv2.addWeighted(paint, _OPACITY, grey, 1 - _OPACITY, 0, dst=paint)
    return cv2.copyTo(thumbnail, 255 - covered, blended)


class _Canvas:
    """Lengths that are not whole pixels of a picture are in `unit`s, the height of a line of text."""

    def __init__(self, width: int, height: int, unit: int) -> None:
        self.pixels, self.unit = np.full((height, width, 3), 255, np.uint8), unit

    def paste(self, pixels: np.ndarray, x: int, y: int) -> None:
        room = self.pixels[y : y + len(pixels), x : x + pixels.shape[1]]
        room[:] = pixels[: len(room), : room.shape[1]]

    def text(
        self, text: str, x: int, y: int, room: int, *, size: float = 1, bold: bool = False, align: float = 0
    ) -> None:
        font = _font(round(self.unit * size * 0.72), bold)
        text = " ".join(text.split())
        while len(text) > 8 and font.getlength(text) > room:  # the two ends of a name tell most
            half = min(len(text) - 2, int(len(text) * room / font.getlength(text))) // 2
            text = f"{text[:half]}…{text[len(text) - half :]}"
        label = Image.new("RGB", (math.ceil(font.getlength(text)) + 1, round(self.unit * size)), _WHITE)
        ImageDraw.Draw(label).text((0, 0), text, _INK if bold else _MUTED, font)
        self.paste(np.asarray(label), x + round(align * max(0, room - label.width)), y)

    def legend(self, palette: np.ndarray, ends: tuple[str, str], x: int, y: int, width: int) -> None:
        self.paste(cv2.resize(palette[None], (width, self.unit // 2)), x, y)
        for align, end in enumerate(ends):
            self.text(end, x + align * (width // 2), y + self.unit * 2 // 3, width // 2, size=0.85, align=align)

    def scale_bar(self, um_per_px: float, right: int, y: int, longest_px: float) -> None:
        power = 10.0 ** math.floor(math.log10(longest_px * um_per_px))
        length_um = max(step * power for step in (1, 2, 5) if step * power <= longest_px * um_per_px * 1.001)
        length = round(length_um / um_per_px)
        self.pixels[y + self.unit // 4 : y + self.unit // 2, right - length : right] = _INK
        text = f"{length_um / 1000:g} mm" if length_um >= 1000 else f"{length_um:g} µm"
        self.text(text, right - 4 * self.unit, y + self.unit * 2 // 3, 4 * self.unit, size=0.85, align=1)


def _mark_top_patches(scene: Scene, picture: np.ndarray, unit: int) -> None:
    side, thickness = scene.patch_px / scene.downsample, max(1, unit // 14)
    centres = (scene.top_corners - scene.origin_px) / scene.downsample + side / 2
    for number, (x, y) in reversed(list(enumerate(centres.tolist(), 1))):
        half = max(side / 2, unit / 5)
        start, end = (round(x - half), round(y - half)), (round(x + half) - 1, round(y + half) - 1)
        cv2.rectangle(picture, start, end, _INK, thickness)
        inside = half > unit / 2
        place = (start[0] + 3 * thickness, start[1] + unit * 2 // 3) if inside else (end[0] + 2 * thickness, start[1])
        for colour, weight in ((_WHITE, 4 * thickness), (_INK, thickness)):
            cv2.putText(picture, str(number), place, cv2.FONT_HERSHEY_SIMPLEX, unit / 48, colour, weight, cv2.LINE_AA)


def draw_heatmap(scene: Scene) -> bytes:
    """Return a PNG."""
    height, width = scene.thumbnail.shape[:2]
    layout_px = min(max(width, height), _LARGEST_LAYOUT_PX)
    unit = max(16, layout_px // 42)
    rows = 2 if len(scene.evidence) < 4 else 3
    caption, legend = unit * 5 // 4, unit * 9 // 4
    shrink = layout_px / max(width, height)
    scale = max((height * shrink + caption + legend) / rows - caption - legend, height * shrink / (rows + 1)) / height
    small = cv2.resize(
        scene.thumbnail, (max(1, round(width * scale)), max(1, round(height * scale))), interpolation=cv2.INTER_AREA
    )
    main_px, column_px, row_px = max(width, 22 * unit), max(small.shape[1], 11 * unit), len(small) + caption + legend
    columns, top = math.ceil((len(scene.evidence) + 1) / rows), 4 * unit
    full_px = main_px + columns * (column_px + unit)
    patch_px = min((full_px + unit // 2) // TOP_PATCHES - unit // 2, 9 * unit)
    bottom = top + max(height + caption + legend, rows * row_px)
    canvas = _Canvas(full_px + 2 * unit, bottom + caption + patch_px + 2 * unit, unit)
    canvas.text(scene.title, unit, unit * 2 // 3, full_px, size=1.5, bold=True)
    canvas.text(scene.subtitle, unit, unit * 9 // 4, full_px)

    area_px, grid = (*scene.origin_px, width * scene.downsample, height * scene.downsample), scene.grid
    attention = overlaid(scene.thumbnail, area_px, grid, grid.attention_colours(scene.attention))
    _mark_top_patches(scene, attention, unit)
    canvas.text("Attention: where the model looked", unit, top, main_px, bold=True)
    canvas.paste(attention, unit, top + caption)
    below = top + caption + height + unit // 3
    canvas.legend(ATTENTION_COLOURS, ("lowest rank", "highest rank"), unit, below, 12 * unit)
    canvas.scale_bar(scene.mpp * scene.downsample, unit + main_px, below, min(main_px / 4, width))

    for index, name in enumerate([None, *scene.evidence]):
        x, y = main_px + 2 * unit + index // rows * (column_px + unit), top + index % rows * row_px
        canvas.text("Slide" if name is None else f"Evidence: {name}", x, y, column_px, bold=True)
        if name is None:
            canvas.paste(small, x, y + caption)
            continue
        canvas.paste(overlaid(small, area_px, grid, grid.evidence_colours(scene.evidence[name])), x, y + caption)
        limit = f"{evidence_limit(scene.evidence[name]):.2g}"
        ends = (f"against, −{limit}", f"for, +{limit}{scene.evidence_unit}")
        canvas.legend(EVIDENCE_COLOURS, ends, x, y + caption + len(small) + unit // 3, min(column_px, 16 * unit))

    canvas.text(
        f"Most attended patches, each {scene.patch_px * scene.mpp:.0f} µm wide", unit, bottom, full_px, bold=True
    )
    for index, patch in enumerate(scene.top_patches):
        x = unit + index * (patch_px + unit // 2)
        canvas.paste(cv2.resize(patch, (patch_px, patch_px), interpolation=cv2.INTER_AREA), x, bottom + caption)
        canvas.text(str(index + 1), x, bottom + caption + patch_px + unit // 6, patch_px, align=0.5)
    return cv2.imencode(".png", cv2.cvtColor(canvas.pixels, cv2.COLOR_RGB2BGR, canvas.pixels))[1].tobytes()
