import numpy as np
import pytest
from scipy import stats
from sklearn.decomposition import PCA

from wsipipe.stats.patterns import main_source, mean_over_patches, plane_of


def test_patients_of_one_size_give_students_interval():
    means = np.random.default_rng(0).normal(size=9)
    estimate, expected = (
        mean_over_patches(40 * means, np.full(9, 40)),
        stats.ttest_1samp(means, 0).confidence_interval(),
    )
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx((means.mean(), *expected))


def test_the_interval_holds_the_truth_when_patients_differ_in_size():
    rng, held = np.random.default_rng(0), 0
    for _ in range(1000):
        counts = np.ceil(rng.lognormal(3, 1, 30))
        estimate = mean_over_patches(counts * rng.normal(size=30), counts)
        held += estimate.low < 0 < estimate.high
    assert 910 < held < 980


def test_too_few_patients_give_no_interval():
    estimate = mean_over_patches(np.array([6, 0, 2]), np.array([3, 0, 1]))
    assert (estimate.value, estimate.low) == (2, None) and mean_over_patches(np.zeros(3), np.zeros(3)).value is None


@pytest.mark.parametrize(
    ("of_pattern", "of_all", "source"),
    [
        ((10, 60, 10, 10, 10), (1, 1, 1, 1, 1), 1),
        ((45, 15, 15, 15, 10), (1, 9, 9, 9, 9), None),
        ((60, 40), (1, 1), None),
        ((15, 85), (1, 1), 1),
        ((88, 12), (9, 1), None),
        ((100,), (1,), None),
    ],
)
def test_a_source_is_flagged_only_beyond_its_size(of_pattern, of_all, source):
    assert main_source(np.array(of_pattern), 100 * np.array(of_all)) == source


def test_the_plane_is_that_of_the_principal_components():
    points = np.random.default_rng(0).uniform(size=(300, 5)) * (1, 9, 1, 4, 1)
    plane, expected = plane_of(points), PCA(2).fit_transform(points)
    assert all(abs(stats.pearsonr(*pair).statistic) > 0.99 for pair in zip(plane.T, expected.T, strict=True))
    assert (plane.min(), plane.max()) == pytest.approx((0, 1))
