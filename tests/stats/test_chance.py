import numpy as np
import pytest

from wsipipe.stats.intervals import Scale, fold_mean


@pytest.mark.parametrize(
    ("auc", "folds", "low"), [(0.62, 4, 0.5), (0.65, 4, 0.552), (0.62, 1, 0.522), (0.55, 4, 0.452)]
)
def test_a_cross_validated_figure_must_clear_chance_by_more_than_its_patients_explain(auc, folds, low):
    """The resamples' SD is 0.05, so half an interval is 0.098, and 0.139 at twice the variance."""
    resampled = np.r_[auc, np.random.default_rng(0).normal(auc, 0.05, 20_000)]
    estimate = fold_mean(np.tile(resampled[:, None], folds), 1, Scale(0, 1, 0), chance=0.5)
    assert (estimate.low, estimate.high) == pytest.approx((low, auc + 0.098), abs=0.003)
