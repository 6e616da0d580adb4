import numpy as np
import pytest
from scipy.optimize import approx_fprime

from wsipipe.stats.linear import fit_linear


@pytest.fixture
def means():
    return np.random.default_rng(0).normal(3, [1, 10, 0.1], size=(200, 3))


def test_cox_weights_minimise_the_penalised_partial_likelihood(means):
    rng = np.random.default_rng(1)
    time, event = np.ceil(10 * rng.exponential(np.exp(3 - means[:, 0]))), rng.random(200) < 0.7  # with ties
    scaled = (means - means.mean(0)) / means.std(0)

    def loss(weight):
        risk = scaled @ weight
        terms = [np.log(np.exp(risk[time >= time[i]]).sum()) - risk[i] for i in np.flatnonzero(event)]
        return sum(terms) + 50 * weight @ weight

    weight = fit_linear(means, np.column_stack([time, event]), "survival").weight[0] * means.std(0)
    assert weight[0] > 0.3
    assert approx_fprime(weight, loss, 1e-6) == pytest.approx([0, 0, 0], abs=0.01)


def test_a_number_is_fitted_in_its_own_units(means):
    fitted = fit_linear(means, 7 + means @ [2, -1, 30], "regression")
    assert fitted.outputs(np.array([[3.0, 0, 3]])).item() == pytest.approx(103, rel=1e-3)


def test_two_classes_weigh_the_same_however_rare_one_is(means):
    logits = fit_linear(means, (np.arange(200) % 10 == 0).astype(int), "classification").outputs(means)
    assert np.diff(logits).mean() == pytest.approx(0, abs=0.2)
