import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.made_bags import BRIEF, VARIANTS, WIDTH, background, fit_first, lesion_cohort, outputs, settings, store_of
from wsipipe.errors import WsipipeError
from wsipipe.mil.config import resolve
from wsipipe.mil.explain import explain
from wsipipe.mil.networks.network import Network

both_methods = pytest.mark.parametrize("variant", ["abmil", "mhim"])
with_and_without_detectors = pytest.mark.parametrize("detectors", [True, False])


def auc(labels, logits):
    return roc_auc_score(labels, logits[:, 1] - logits[:, 0])


def graded_cohort():
    """Every patch is shifted in proportion to its bag's grade."""
    bags, grades = background([20] * 160), np.random.default_rng(1).normal(size=160)
    for bag, grade in zip(bags, grades, strict=True):
        bag[:, :6] += 0.7 * grade
    return bags, grades


@both_methods
def test_rare_lesions_of_several_classes_are_found(variant):
    bags, labels = lesion_cohort(150, 300, classes=3)
    network = fit_first(store_of(bags), labels, 108, settings(variant)).network
    assert (outputs(network, bags[108:]).argmax(1) == labels[108:]).mean() >= 0.9
    for bag, label in zip(bags[109:111], labels[109:111], strict=True):
        found = explain(network, torch.from_numpy(bag))
        assert roc_auc_score(np.arange(300) < 3, found.attention) > 0.98
        assert found.evidence[:3].mean(0).argmax() == label


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_network_learns_a_diffuse_signal(variant):
    bags, grades = graded_cohort()
    labels = (grades > 0).astype(int)
    hp = settings(variant, hidden=64, epochs=16)
    least = 0.75 if variant == "max-instance" else 0.9  # it judges a bag by one noisy patch
    assert auc(labels[96:], outputs(fit_first(store_of(bags), labels, 96, hp).network, bags[96:])) > least


@both_methods
@with_and_without_detectors
def test_a_number_is_learnt_in_its_own_units(variant, detectors):
    bags, grades = graded_cohort()
    ages = 60 + 10 * grades
    network = fit_first(
        store_of(bags), ages, 96, settings(variant, detectors=detectors, hidden=64), "regression"
    ).network
    assert r2_score(ages[96:], outputs(network, bags[96:])) > 0.75


@both_methods
@with_and_without_detectors
def test_a_risk_is_learnt_from_censored_times(variant, detectors):
    bags, grades = graded_cohort()
    rng = np.random.default_rng(2)
    deaths, last_visits = rng.exponential(np.exp(-1.5 * grades)), rng.exponential(3, len(grades))
    targets = np.column_stack([np.minimum(deaths, last_visits), deaths < last_visits])
    network = fit_first(store_of(bags), targets, 96, settings(variant, detectors=detectors), "survival").network
    assert np.corrcoef(grades[96:], outputs(network, bags[96:])[:, 0])[0, 1] > 0.8


@both_methods
def test_a_rule_that_is_not_linear_is_learnt(variant):
    bags, signs = background([10] * 300), np.random.default_rng(1).choice([-1, 1], (300, 2))
    for bag, pair in zip(bags, signs, strict=True):
        bag[:, :12] += 2 * pair.repeat(6)
    labels = (signs[:, 0] == signs[:, 1]).astype(int)
    network = fit_first(store_of(bags), labels, 240, settings(variant, hidden=64)).network
    assert auc(labels[240:], outputs(network, bags[240:])) > 0.95


@pytest.mark.parametrize("variant", VARIANTS)
def test_random_labels_score_at_chance_on_new_patients(variant):
    """Twin slides share a look and a random label, so only a twin in the training set could give the label away."""
    patients = background([12] * 130, look=2)
    bags = [twin for patches in patients for twin in (patches[:6], patches[6:])]
    labels = np.random.default_rng(3).permutation(np.arange(130) % 2).repeat(2)
    network = fit_first(store_of(bags), labels, 60, settings(variant, **BRIEF)).network
    assert abs(auc(labels[60:], outputs(network, bags[60:])) - 0.5) < 0.15


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_bags_of_one_patch_train(variant, recipe):
    bags = background([1, 1, 1, 40, 1, 2])
    hp = settings(variant, recipe, **BRIEF, **{"landmarks": 4} if recipe == "paper" else {})
    network, history = fit_first(store_of(bags), np.arange(6) % 2, 6, hp)
    assert np.isfinite(outputs(network, bags)).all()
    assert all(epoch.train_loss is not None for epoch in history)
    assert all((epoch.val_loss is not None) == hp.needs_validation for epoch in history)


@both_methods
def test_a_seed_reproduces_a_fit_whatever_the_test_bags_hold(variant):
    bags, labels = lesion_cohort(30, 50)
    spoilt_bags = bags[:24] + [np.full((9000, WIDTH), np.nan, np.float16)] * 6
    spoilt_labels = np.r_[labels[:24], 1 - labels[24:]]
    hp, callers_state = settings(variant, **BRIEF), torch.get_rng_state()
    first, again, other = (
        outputs(fit_first(store_of(cohort), targets, 24, hp, seed=seed).network, bags)
        for cohort, targets, seed in ((bags, labels, 0), (spoilt_bags, spoilt_labels, 0), (bags, labels, 1))
    )
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
    assert torch.equal(callers_state, torch.get_rng_state())


def test_the_state_dict_restores_a_network():
    (bags, labels), hp = lesion_cohort(96, 300), settings("mhim", **BRIEF)
    network, history = fit_first(store_of(bags), labels, 96, hp)
    restored = Network(hp, WIDTH, 2)
    restored.load_state_dict(network.state_dict())
    np.testing.assert_array_equal(outputs(restored, bags), outputs(network, bags))
    assert restored.detectors.count > 0
    assert [epoch.stage for epoch in history] == ["student"] * 2


def test_identical_bags_give_a_finite_output():
    bags = [np.ones((5, WIDTH), np.float16)] * 12
    network = fit_first(store_of(bags), np.arange(12) % 2, 12, settings("abmil", **BRIEF)).network
    assert np.isfinite(outputs(network, bags)).all()


def test_features_that_are_not_finite_are_an_error():
    bags, labels = lesion_cohort(12, 5)
    bags[0][0, 0] = np.nan
    with pytest.raises(WsipipeError, match="NaN"):
        fit_first(store_of(bags), labels, 12, settings("abmil", **BRIEF))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_fit_on_the_gpu_learns_and_scores_the_same_on_the_cpu():
    bags, labels = lesion_cohort(100, 300)
    network = fit_first(store_of(bags, "cuda"), labels, 72, settings("mhim")).network
    on_gpu = outputs(network, bags[72:])
    assert auc(labels[72:], on_gpu) > 0.95
    np.testing.assert_allclose(outputs(network.cpu(), bags[72:]), on_gpu, atol=1e-2)


def test_random_labels_get_no_detectors():
    bags, _ = lesion_cohort(120, 100)
    labels = np.random.default_rng(0).permutation(np.arange(120) % 2)
    assert fit_first(store_of(bags), labels, 120, settings("abmil", **BRIEF)).network.detectors.count == 0


def test_a_rare_class_is_not_predicted_at_its_rate():
    bags, labels = background([10] * 300, look=0), (np.arange(300) % 10 == 0).astype(int)
    network = fit_first(store_of(bags), labels, 240, settings("abmil", **BRIEF)).network
    assert abs(np.diff(outputs(network, bags[240:])).mean()) < 0.3  # the prior's log-odds are -2.2


def test_the_linear_model_is_logistic_regression_on_the_mean_patch():
    bags, grades = graded_cohort()
    labels, means = np.digitize(grades, [-0.5, 0.5]), np.stack([bag.mean(0, dtype=float) for bag in bags])
    network = fit_first(store_of(bags), labels, 120, resolve("linear")).network
    reference = make_pipeline(StandardScaler(), LogisticRegression(C=0.03, class_weight="balanced"))
    expected = reference.fit(means[:100], labels[:100]).decision_function(means[120:])
    np.testing.assert_allclose(outputs(network, bags[120:]), expected, atol=1e-3)


@both_methods
def test_a_label_that_needs_two_findings_in_one_slide_is_learnt(variant):
    rng = np.random.default_rng(1)
    has, tissues, findings = rng.random((260, 2)) < 0.7, rng.normal(size=(6, 64)), rng.normal(size=(2, 64))
    bags = [tissues[rng.integers(6, size=200)] for _ in has]
    for bag, present in zip(bags, has, strict=True):
        bag[: 4 * present.sum()] = findings[present].repeat(4, 0)
    bags, labels = [(bag + rng.normal(size=bag.shape)).astype(np.float16) for bag in bags], has.all(1).astype(int)
    network = fit_first(store_of(bags), labels, 200, settings(variant, hidden=64)).network
    assert auc(labels[200:], outputs(network, bags[200:])) > 0.95
