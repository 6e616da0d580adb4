"""The picture beside each slide's coordinates: tissue, ink and the patch grid over the overview."""

import cv2
import numpy as np

from wsipipe.views.thumbnails import jpeg

_MAX_SIDE_PX = 1400
_MIN_SIDE_PX = 600
_MIN_CELL_PX = 5
_TISSUE, _INK, _GRID = (0, 160, 60), (255, 130, 0), (30, 30, 30)


def draw_preview(overview: np.ndarray, tissue: np.ndarray, ink: np.ndarray, corners: np.ndarray, side: float) -> bytes:
    """Return a JPEG. `corners` [N, 2] and `side` are in the overview's pixels."""
    longest = max(overview.shape[:2])
    # Shrinking by a whole factor takes OpenCV's fast path.
    scale = max(_MIN_SIDE_PX / longest, 1) if longest <= _MAX_SIDE_PX else 1 / -(-longest // _MAX_SIDE_PX)
    scale = max(scale, 1 / min(overview.shape[:2]))
    picture = cv2.resize(
        overview, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    )
    boxes = np.rint((corners[:, None] + side * np.array([[0, 0], [1, 0], [1, 1], [0, 1]])) * scale).astype(np.int32)
    if len(boxes):
        # A grid too fine to see through is drawn faintly.
        opacity = 0.55 if side * scale >= _MIN_CELL_PX else 0.25
        lined = cv2.polylines(picture.copy(), boxes, True, _GRID)
        picture = cv2.addWeighted(lined, opacity, picture, 1 - opacity, 0)
    for mask, colour in ((ink, _INK), (tissue, _TISSUE)):
        resized = cv2.resize(mask.view(np.uint8), picture.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        cv2.drawContours(picture, cv2.findContours(resized, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0], -1, colour, 2)
    return jpeg(picture)
