import numpy as np
import pytest
import shapely
from scipy import ndimage

from wsipipe.slides.tissue.lesions import ISOLATED_CELLS, NO_LESION, lesions_at
from wsipipe.stats.froc import SlideDetections, froc, local_maxima


def test_a_worked_example():
    # In order: hit, false, hit, false, false, hit. One lesion of four is never found.
    slides = [
        SlideDetections(np.array([9, 7.0]), np.array([8.0])),
        SlideDetections(np.array([2, -np.inf]), np.array([5.0])),
    ]
    found = froc([*slides, *[SlideDetections(np.empty(0), np.array(false)) for false in ([4.0], [])]])
    assert [one.value for one in found.sensitivities] == pytest.approx([0.5, 0.5, 0.75, 0.75, 0.75, 0.75])
    assert found.score.low < found.score.value == pytest.approx(4 / 6)


def test_detections_are_the_maxima_of_their_neighbourhoods():
    grid = np.random.default_rng(0).random((20, 30))
    corners = 256 * np.indices(grid.shape).reshape(2, -1).T
    expected = np.flatnonzero(grid == ndimage.maximum_filter(grid, 3))
    assert sorted(local_maxima(corners, 256, grid.ravel())) == expected.tolist()
    assert local_maxima(corners[:1], 256, np.ones(1)).tolist() == [0]


@pytest.mark.parametrize("seed", [0, 2, 3, 4])  # 1 has a gap of 75.9 µm, which the mask is too coarse to show
def test_lesions_match_the_rule_worked_on_a_mask(seed):
    rng, mpp, cell_px = np.random.default_rng(seed), 0.5, 8
    areas = [shapely.Point(rng.uniform(700, 5300, 2)).buffer(rng.choice([30, 120, 300])) for _ in range(14)]
    areas.append(shapely.Point(3000, 3000).buffer(600).difference(shapely.Point(3000, 3000).buffer(500)))
    centres = (np.indices((750, 750)).reshape(2, -1).T + 0.5) * cell_px
    mask = shapely.contains_xy(shapely.union_all(areas), *centres.T).reshape(750, 750)
    near = ndimage.distance_transform_edt(~mask) * cell_px * mpp < 37.5
    labels = ndimage.label(ndimage.binary_fill_holes(near), np.ones((3, 3)))[0].ravel()
    axes_um = [
        4 * np.sqrt(np.linalg.eigvalsh(np.cov(centres[labels == k].T))[-1]) * mpp for k in range(1, labels.max() + 1)
    ]
    expected = np.array([NO_LESION, *(0 if axis >= 275 else ISOLATED_CELLS for axis in axes_um)])[labels[::37]]
    hits = lesions_at(centres[::37], shapely.union_all(areas), mpp)
    assert hits.lesion_count == sum(axis >= 275 for axis in axes_um)
    assert (np.minimum(hits.of_point, 0) == expected).mean() > 0.995
    assert lesions_at(centres[:3], shapely.union_all([]), mpp).of_point.tolist() == [NO_LESION] * 3
