import numpy as np
import pytest
from msgspec.structs import replace
from scipy import stats
from sklearn.metrics import cohen_kappa_score, roc_auc_score

from tests.made_cohorts import hold_out, make_cohort
from wsipipe.results import Target, decide
from wsipipe.stats.comparison import Contender, holm
from wsipipe.stats.evaluation import evaluate
from wsipipe.stats.subgroups import evaluate_subgroups


def test_holm_gives_the_worked_example():
    assert holm([0.01, 0.04, None, 0.03, 0.005]) == pytest.approx([0.03, 0.06, None, 0.06, 0.02])
    assert holm([0.6, 0.7]) == [1, 1]


@pytest.mark.parametrize("signal", [0.1, 0.25, 0.4])
def test_the_test_against_chance_agrees_with_mann_whitney_and_with_the_interval(signal):
    truth = np.arange(400) % 2
    cohort, scores = make_cohort(truth), stats.norm.cdf(np.random.default_rng(1).normal(signal * truth))
    one_split = Contender("", cohort, hold_out(cohort, scores))
    expected = stats.mannwhitneyu(scores[truth == 1], scores[truth == 0]).pvalue
    assert stats.norm.isf(one_split.p_against_chance() / 2) == pytest.approx(stats.norm.isf(expected / 2), rel=0.12)
    for contender in (one_split, Contender("", cohort, hold_out(cohort, scores, folds=np.arange(400) % 5))):
        assert (contender.p_against_chance() < 0.05) == (not contender.estimate.low <= 0.5 <= contender.estimate.high)


def test_folds_are_paired_by_their_bags_and_other_folds_by_patient():
    rng, truth, folds = np.random.default_rng(0), np.arange(300) % 2, np.arange(300) % 3
    cohort, good = make_cohort(truth), rng.normal(1.5 * truth)
    scores, worse = stats.norm.cdf(good), stats.norm.cdf(good + rng.normal(size=300))
    ours = Contender("", cohort, hold_out(cohort, scores, folds=folds))
    same, renumbered, other = (
        Contender("", cohort, hold_out(cohort, worse, folds=own)) for own in (folds, 7 - folds, np.arange(300) % 5)
    )
    assert [ours.has_folds_of(one) for one in (same, renumbered, other)] == [True, True, False]
    assert ours.minus(renumbered).difference == ours.minus(same).difference

    def lead(truth, first, second):
        return roc_auc_score(truth, first) - roc_auc_score(truth, second)

    expected = stats.bootstrap((truth, scores, worse), lead, paired=True, method="percentile", n_resamples=200, rng=0)
    difference = ours.minus(other).difference
    assert (difference.low, difference.high) == pytest.approx(tuple(expected.confidence_interval), abs=0.012)


def test_quadratic_kappa_matches_scikit_learn_in_folds_that_lack_a_class():
    rng = np.random.default_rng(0)
    truth, folds = rng.integers(4, size=90), np.arange(90) % 3
    truth[(folds == 0) & (truth == 1)] = 0
    scores = np.exp(-((np.arange(4) - rng.normal(truth)[:, None]) ** 2))
    scores /= scores.sum(1, keepdims=True)
    cohort, medians = make_cohort(truth, Target("ordinal", classes=tuple("abcd"))), (scores.cumsum(1) >= 0.5).argmax(1)
    kappas = [
        cohen_kappa_score(truth[folds == k], medians[folds == k], labels=range(4), weights="quadratic")
        for k in range(3)
    ]
    found = evaluate(cohort, hold_out(cohort, scores, folds=folds)).by_slide.metrics
    assert found["quadratic_kappa"].value == pytest.approx(np.mean(kappas))
    assert decide([0.45, 0.1, 0.45], [1 / 3] * 3, "ordinal") == 1


def test_a_subgroup_is_scored_as_a_cohort_of_its_own_would_be():
    rng, truth = np.random.default_rng(0), np.arange(120) % 2
    sex, scores = rng.choice(["f", "m"], 120), stats.norm.cdf(rng.normal(truth))
    cohort = replace(make_cohort(truth), subgroups={"sex": {f"s{index}": str(one) for index, one in enumerate(sex)}})
    for found in evaluate_subgroups(cohort, hold_out(cohort, scores)):
        members = sex == found.value
        auc = found.result.metrics["auc"]
        assert auc.low < auc.value == pytest.approx(roc_auc_score(truth[members], scores[members]))
        assert (found.patients, found.positive_patients) == (members.sum(), truth[members].sum())
