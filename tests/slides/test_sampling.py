import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from wsipipe.slides.sampling import sample_in_blocks


def disc(radius):
    y, x = np.indices((2 * radius, 2 * radius)).reshape(2, -1)
    return np.column_stack([x, y])[np.hypot(x - radius, y - radius) < radius] * 512 + 37


@given(st.integers(1, 30), st.integers(1, 3000))
def test_a_sample_has_exactly_the_count_in_the_grids_order_and_repeats(radius, count):
    coords = disc(radius)
    sample = sample_in_blocks(coords, 512, count)
    kept = set(map(tuple, sample.tolist()))
    assert len(sample) == min(count, len(coords))
    assert sample.tolist() == [corner for corner in coords.tolist() if tuple(corner) in kept]
    np.testing.assert_array_equal(sample_in_blocks(coords.copy(), 512, count), sample)


def test_a_tenth_is_spread_evenly_and_touches_little_more_than_a_tenth_of_the_stored_tiles():
    def tiles(corners):
        return len(
            {
                (x // 240, y // 240)
                for left, top in corners.tolist()
                for x in (left, left + 256, left + 511)
                for y in (top, top + 256, top + 511)
            }
        )

    coords = disc(70)
    sample = sample_in_blocks(coords, 512, len(coords) // 10)
    assert tiles(sample) / tiles(coords) < 0.125
    quarters = np.bincount((sample > coords.mean(0)) @ [1, 2]) / len(sample)
    assert np.abs(quarters - 0.25).max() < 0.06
