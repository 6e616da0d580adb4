import numpy as np
import pytest

from wsipipe.stats.novelty import fit_novelty, novelty


@pytest.mark.parametrize("patients", [10, 40, 300])
def test_false_alarms_are_rare_and_a_shifted_cohort_is_flagged(patients):
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(5, 64))

    def draw(count):
        return rng.normal(size=(count, 5)) @ mixing + rng.normal(0, 0.5, (count, 64))

    false_alarms, detections = [], []
    for _ in range(10):
        twin_slides = np.repeat(draw(patients), 2, axis=0)
        reference = fit_novelty(twin_slides, np.repeat(np.arange(patients), 2))
        false_alarms.append(novelty(draw(500), reference) > 1)
        detections.append(novelty(draw(50) + rng.normal(0, 8, 64), reference) > 1)
    assert np.mean(false_alarms) < 0.03
    assert np.mean(detections) > 0.9


@pytest.mark.parametrize("patients", [1, 3])
def test_identical_slides_are_not_flagged(patients):
    reference = fit_novelty(np.ones((patients, 4)), range(patients))
    assert novelty(np.ones(4), reference) == 0
