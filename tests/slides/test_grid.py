import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsipipe.recipes import TilingRecipe
from wsipipe.slides.grid import Footprint, footprint, patches_on_tissue


@given(st.floats(0.1, 0.7), st.sampled_from([0.5, 1.0, 2.0]), st.integers(128, 1024), st.integers(0, 100))
def test_patches_have_their_physical_size_on_any_scanner(slide_mpp, mpp, size_px, overlap_px):
    patch = footprint(TilingRecipe(mpp, size_px, overlap_px, 0.25, False, False), slide_mpp)
    assert patch.size_px * slide_mpp == pytest.approx(size_px * mpp, abs=0.75 * mpp)
    assert patch.stride_px * slide_mpp == pytest.approx((size_px - overlap_px) * mpp, abs=0.75 * mpp)


@given(st.integers(0, 999), st.integers(1, 5), st.integers(2, 24), st.integers(1, 24), st.floats(0.05, 1))
def test_the_grid_equals_counting_pixels(seed, downsample, size, stride, min_tissue):
    rng = np.random.default_rng(seed)
    mask, (left, top) = rng.random((9, 13)) < 0.6, rng.integers(0, 50, 2).tolist()
    full = mask.repeat(downsample, 0).repeat(downsample, 1)
    expected = [
        [left + x, top + y]
        for y in range(0, len(full), stride)
        for x in range(0, full.shape[1], stride)
        if full[y : y + size, x : x + size].sum() / size**2 >= min_tissue - 1e-9
    ]
    found = patches_on_tissue(
        mask, np.zeros_like(mask), (left, top), downsample, Footprint(size, stride, 1), min_tissue
    )
    assert found.tolist() == expected


def test_a_patch_that_shows_ink_is_left_out():
    ink = np.zeros((8, 16), bool)
    ink[:, 8] = True
    assert patches_on_tissue(~ink, ink, (0, 0), 32, Footprint(256, 256, 1), 0.25).tolist() == [[0, 0]]


def test_the_search_follows_the_tissue_and_stops_past_the_limit():
    mask, patch = np.zeros((1000, 2000), bool), Footprint(256, 16, 1)
    mask[10:20, 10:20] = mask[980:990, 1980:1990] = True
    assert len(patches_on_tissue(mask, 0 * mask, (0, 0), 128, patch, 1)) == 2 * ((1280 - 256) // 16 + 1) ** 2
    assert 10_000 < len(patches_on_tissue(~mask, 0 * mask, (0, 0), 128, patch, 1, max_patches=10_000)) < 1_100_000
