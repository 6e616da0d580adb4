import pytest

from wsipipe.slides.formats.resolution import stated_resolution


@pytest.mark.parametrize(
    ("stated", "power", "length_px", "mpp", "doubt"),
    [
        (0.25, 40, 100_000, 0.25, None),
        (0.07, 100, 100_000, 0.07, None),
        (353, None, 100_000, None, None),
        (0.25, 20, 100_000, 0.25, "does not fit a 20x objective"),
        (0.05, 20, 50_000, 0.5, "far too fine for its 20x objective"),
        (0.05, None, 50_000, None, "finer than slide scanners"),
        (2.5, None, 40_000, 2.5, "100 mm long"),
        (2.5, None, 100_000, None, "250 mm long"),
        (2.5, 40, 100_000, 0.25, "250 mm long"),
    ],
)
def test_a_resolution_is_checked_against_the_objective_and_the_glass(stated, power, length_px, mpp, doubt):
    found = stated_resolution([(stated, stated)], power, "tiff", length_px)
    assert found.mpp == mpp
    assert doubt in found.doubt if doubt else found.doubt is None
