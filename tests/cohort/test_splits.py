import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.made_cohorts import REGRESSION, SURVIVAL, make_cohort
from wsipipe.cohort.splits import plan_folds
from wsipipe.errors import WsipipeError
from wsipipe.results import Target


def assert_sound(cohort, plan):
    everyone = list(range(len(cohort.bags)))
    for repeat in {fold.repeat for fold in plan.folds}:
        assert sorted(index for fold in plan.folds if fold.repeat == repeat for index in fold.test) == everyone
    for fold in plan.folds:
        sides = [[cohort.bags[index] for index in side] for side in (fold.train, fold.val, fold.test)]
        assert all(sides)
        assert sorted(fold.train + fold.val + fold.test) == everyone
        assert sum(len({bag.group for bag in side}) for side in sides) == len({bag.group for bag in cohort.bags})
        if cohort.target.classes:
            assert all(len({bag.value for bag in side}) == len(cohort.target.classes) for side in sides[:2])


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), max_size=25), st.integers(3, 5), st.integers(0, 9))
def test_folds_are_a_partition_that_keeps_patients_whole(extra_patients, folds, seed):
    patients = [[label] for label in range(3) for _ in range(folds)] + extra_patients
    numbers, values = zip(*((number, label) for number, own in enumerate(patients) for label in own), strict=True)
    cohort = make_cohort(values, Target(classes=("a", "b", "c")), patients=numbers)
    assert_sound(cohort, plan_folds(cohort, folds, seed=seed))


def test_a_large_imbalanced_cohort_is_stratified():
    values = np.arange(20_000) // 2 % 20 == 0
    cohort = make_cohort(values, patients=np.arange(20_000) // 2)
    plan = plan_folds(cohort)
    assert_sound(cohort, plan)
    for fold in plan.folds:
        assert [(len(side), values[side].sum()) for side in (fold.test, fold.val)] == [(4000, 200), (2400, 120)]


def test_sites_stay_whole_by_default_and_repeats_differ():
    sites = np.repeat(np.arange(16), np.arange(16) + 4)
    cohort = make_cohort(sites % 2, sites=sites)
    plan = plan_folds(cohort, repeats=2)
    assert_sound(cohort, plan)
    assert (plan.grouped_by, plan_folds(cohort, group_by="patient").grouped_by) == ("site", "patient")
    for fold in plan.folds:
        assert not set(sites[fold.test]) & set(sites[fold.train + fold.val])
        assert set(sites[fold.test] % 2) == {0, 1}
    assert len({tuple(fold.test) for fold in plan.folds}) > 5
    assert plan == plan_folds(cohort, repeats=2) != plan_folds(cohort, repeats=2, seed=1)


def test_few_sites():
    cohort = make_cohort(np.arange(30) % 2, sites=np.arange(30) % 3)
    assert "by patient (not by site, because" in plan_folds(cohort).description
    with pytest.raises(WsipipeError, match="only 3 separate sites, enough for --folds 3"):
        plan_folds(cohort, group_by="site")
    assert_sound(cohort, plan_folds(cohort, 3, group_by="site"))


def test_too_few_patients_states_a_fold_count_that_works():
    cohort = make_cohort([1] * 6 + [0] * 20, patients=np.arange(26) // 2)
    with pytest.raises(WsipipeError, match=r"only 3 patients of class 'tumor'.*--folds 3"):
        plan_folds(cohort)
    assert_sound(cohort, plan_folds(cohort, 3))
    with pytest.raises(WsipipeError, match="nothing to learn"):
        plan_folds(make_cohort([1] * 9))


def test_regression_and_survival_are_stratified():
    values, events = np.arange(100), np.arange(100) % 10 == 0
    regression, survival = make_cohort(values, REGRESSION), make_cohort(values, SURVIVAL, events=events)
    for cohort in regression, survival, make_cohort(values[:5], REGRESSION):
        assert_sound(cohort, plan_folds(cohort))
    assert all(np.bincount(values[fold.test] // 25).tolist() == [5] * 4 for fold in plan_folds(regression).folds)
    assert all(events[fold.test].sum() == 2 and events[fold.val].any() for fold in plan_folds(survival).folds)


@pytest.mark.parametrize("count", range(5, 14))
def test_small_regression_and_survival_cohorts_train_on_most_patients(count):
    values = np.arange(count)
    for cohort in make_cohort(values, REGRESSION), make_cohort(values, SURVIVAL, events=values < 5):
        plan = plan_folds(cohort)
        assert_sound(cohort, plan)
        assert all(len(fold.train) >= len(fold.val) for fold in plan.folds)


def test_split_column():
    values = np.arange(12) % 2
    (stated,) = plan_folds(make_cohort(values, splits=["Train"] * 8 + ["validation"] * 2 + ["test"] * 2)).folds
    assert (stated.train, stated.val, stated.test) == (list(range(8)), [8, 9], [10, 11])
    (made,) = plan_folds(make_cohort(values, splits=["train"] * 10 + ["test"] * 2)).folds
    assert (sorted(values[made.val]), sorted(made.train + made.val), made.test) == ([0, 1], list(range(10)), [10, 11])


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ("train test train train train test", "s0 is in train and s1 is in test.*patient p0"),
        ("train val train train train test", "s0 is in train and s1 is in val"),
        ("train train train train train train", "no usable slide has split 'test'"),
        ("train train train holdout train test", "split of s3 is holdout"),
        ("train train val train train test", "val rows have no patient of class 'tumor'"),
        ("train train test test test test", "too few patients"),
    ],
)
def test_bad_split_column(splits, message):
    with pytest.raises(WsipipeError, match=message):
        plan_folds(make_cohort([0, 1] * 3, patients=[0, 0, 1, 2, 3, 4], splits=splits.split()))
