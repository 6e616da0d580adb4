import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata

from wsipipe.views.score_grid import most_attended, ranks, score_grid


@given(st.lists(st.sampled_from([-3.0, 0.0, 0.5, 1e9]), min_size=1, max_size=20))
def test_ranks_ignore_outliers_and_share_ties(values):
    np.testing.assert_allclose(ranks(np.array(values)), (rankdata(values) - 0.5) / len(values))


@given(st.integers(0, 999), st.sampled_from([4, 8, 12, 16]), st.integers(0, 30))
def test_cells_hold_the_mean_of_the_patches_over_them(seed, stride, offset):
    rng = np.random.default_rng(seed)
    coords, values = rng.integers(0, 6, (9, 2)) * stride + offset, rng.random(9)
    total, count = np.zeros((2, 130, 140))
    for (x, y), value in zip(coords, values, strict=True):
        total[y : y + 16, x : x + 16] += value
        count[y : y + 16, x : x + 16] += 1
    grid = score_grid(coords, 16, (140, 130))
    cells = slice(grid.origin_px[1], None, grid.cell_px), slice(grid.origin_px[0], None, grid.cell_px)
    np.testing.assert_allclose(grid.mean(values), (total / np.where(count, count, np.nan))[cells], rtol=1e-6)


def test_a_huge_sparse_slide_needs_no_huge_grid():
    grid = score_grid(np.array([[0, 0], [1_999_001, 1_999_003]]), 256, (2_000_000, 2_000_000))
    assert np.prod(grid.shape) < 17e6
    assert np.isfinite(grid.mean(np.ones(2))).sum() == 2


def test_top_patches_do_not_repeat_one_another():
    coords = np.array([[0, 0], [64, 0], [256, 0], [900, 900]])
    assert most_attended(coords, 256, np.array([3, 4, 2, 1])).tolist() == [[64, 0], [256, 0], [900, 900]]
