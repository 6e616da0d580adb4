import numpy as np
import pytest

from tests.made_cohorts import make_cohort
from wsipipe.results import Fold, HeldOut, decide, mean_rule
from wsipipe.stats.calibration import fit_calibration, probabilities


def fit(margins, labels):
    logits = np.c_[np.zeros(len(margins)), margins]
    calibration = fit_calibration(logits, make_cohort(labels), Fold(0, 0, [], list(range(len(labels))), []))
    return calibration, probabilities(logits, calibration)


def test_recovers_the_true_posterior_of_an_overconfident_shifted_model():
    rng = np.random.default_rng(0)
    labels = rng.random(4000) < 0.2
    evidence = rng.normal(2.0 * labels - 1)  # the log likelihood ratio is twice this
    calibration, fitted = fit(6 * evidence + 4, labels)
    assert np.abs(fitted[:, 1] - 1 / (1 + 4 * np.exp(-2 * evidence))).mean() < 0.015
    assert (decide(fitted, calibration.class_shares) == (evidence > 0)).mean() > 0.98


@pytest.mark.parametrize("margins", [[-3, 3], [-30, 50], [-1, -2, -4, 1, 2, 8], [0, 0]])
def test_a_few_separated_bags_change_little(margins):
    calibration, _ = fit(margins, np.arange(len(margins)) >= len(margins) / 2)
    assert 0.99 < calibration.scale < 1.2
    assert abs(calibration.bias[1] - calibration.bias[0]) < 0.2


def test_test_labels_are_never_read():
    fold, logits = Fold(0, 0, [0, 1], [2, 3], [4, 5]), np.array([[1, 0], [0, 2]])
    first, second = (fit_calibration(logits, make_cohort([0, 1, 0, 1, label, label]), fold) for label in (0, 1))
    assert first == second


def test_decision_is_relative_to_the_class_shares():
    shares = mean_rule([HeldOut([], [], (0.95, 0.05)), HeldOut([], [], (0.85, 0.15))])[0]
    assert decide(np.array([[0.89, 0.11], [0.91, 0.09]]), shares).tolist() == [1, 0]


@pytest.mark.parametrize("learnt_share", [0, 1])
def test_an_unbalanced_models_prior_is_counted_once(learnt_share):
    rng = np.random.default_rng(0)
    labels = rng.random(400) < 0.1
    evidence = 2 * rng.normal(2.0 * labels - 1)
    logits = np.c_[np.zeros(400), evidence + learnt_share * np.log(1 / 9)]
    fold = Fold(0, 0, list(range(370)), list(range(370, 400)), [])
    calibration = fit_calibration(logits[370:], make_cohort(labels), fold, logits[:370])
    fitted = probabilities(logits, calibration)
    assert np.abs(fitted[:, 1] - 1 / (1 + 9 * np.exp(-evidence))).mean() < 0.03
    assert (decide(fitted, calibration.class_shares) == (evidence > 0)).mean() > 0.93
