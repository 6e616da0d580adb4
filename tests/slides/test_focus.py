import cv2
import numpy as np
import pytest

from tests.shared_data import DATA, needs_shared
from wsipipe.slides.focus import MIN_SHARPNESS, sharpness


def nuclei(contrast):
    patch = np.full((256, 256, 3), 230, np.uint8)
    for x, y in np.random.default_rng(0).integers(0, 256, (80, 2)).tolist():
        cv2.circle(patch, (x, y), 7, (230 - contrast,) * 3, -1, cv2.LINE_AA)
    return patch


def blurred(patches, sigma_px):
    return np.array([cv2.GaussianBlur(patch, (0, 0), sigma_px) for patch in patches])


def test_blur_lowers_the_score_and_paleness_does_not():
    patches = np.array([nuclei(160), nuclei(25)])
    dark, pale = sharpness(patches, 0.5)
    assert pale == pytest.approx(dark, rel=0.05)
    assert pale > MIN_SHARPNESS > sharpness(blurred(patches, 3), 0.5).max()


def test_a_finer_scan_of_the_same_scene_scores_the_same():
    patch = nuclei(160)
    doubled = patch.repeat(2, axis=0).repeat(2, axis=1)
    assert sharpness(doubled[None], 0.25) == pytest.approx(sharpness(patch[None], 0.5))


def test_flat_patches_and_empty_batches():
    assert sharpness(np.full((1, 32, 32, 3), 200, np.uint8), 0.5)[0] < MIN_SHARPNESS
    assert sharpness(np.empty((0, 32, 32, 3), np.uint8), 0.5).shape == (0,)


@needs_shared
@pytest.mark.parametrize("kind", ["adipose", "debris", "lympho", "mucosa", "stroma", "tumor"])
def test_the_threshold_parts_real_tiles_from_their_blurred_copies(kind):
    tiles = np.array([cv2.imread(str(path))[..., ::-1] for path in sorted((DATA / "tiles" / kind).iterdir())[::8]])
    assert (sharpness(tiles, 0.495) >= MIN_SHARPNESS).mean() > 0.97
    assert (sharpness(blurred(tiles, 3), 0.495) < MIN_SHARPNESS).mean() > 0.97
