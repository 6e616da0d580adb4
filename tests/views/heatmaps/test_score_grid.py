import tracemalloc

import numpy as np
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata

from wsipipe.views.heatmaps.exports import write_ome_zarr
from wsipipe.views.heatmaps.score_grid import ranks, score_grid, top_rows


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
    assert grid.cells.tolist() == np.flatnonzero(count[cells]).tolist()
    np.testing.assert_allclose(grid.mean(values), (total / count.clip(1))[cells].flat[grid.cells], rtol=1e-6)


def test_a_huge_sparse_slide_needs_no_huge_grid():
    grid = score_grid(np.array([[0, 0], [1_999_001, 1_999_003]]), 256, (2_000_000, 2_000_000))
    assert np.prod(grid.shape) < 17e6
    assert np.isfinite(grid.mean(np.ones(2))).sum() == 2


def test_top_patches_do_not_repeat_one_another():
    coords = np.array([[0, 0], [64, 0], [256, 0], [900, 900]])
    assert coords[top_rows(coords, 256, np.array([3, 4, 2, 1]))].tolist() == [[64, 0], [256, 0], [900, 900]]


def test_maps_of_many_classes_on_a_huge_sparse_slide_need_little_memory(tmp_path):
    coords, measurements = np.array([[0, 0], [190_001, 90_003]]), {str(n): np.array([n, -n], float) for n in range(12)}
    tracemalloc.start()
    grid = score_grid(coords, 256, (200_000, 100_000))
    write_ome_zarr(tmp_path / "a.zarr", "a", grid, 0.5, measurements)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4 * np.prod(grid.shape)  # less than one channel of the whole slide
    for level, array in zarr.open_group(tmp_path / "a.zarr").arrays():
        column, row = (coords[1] + 128) // (grid.cell_px << int(level))
        assert (array[7, 0, 0], array[7, row, column], np.isnan(array[7, row // 2, 0])) == (7, -7, True)
