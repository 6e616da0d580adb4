"""The pool, what is drawn from it, and the statistics that choose detectors."""

import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency
from sklearn.linear_model import RidgeCV

from tests.made_bags import WIDTH, background, context_of, settings, store_of, untrained
from wsipipe.mil.networks.reducer import Reducer
from wsipipe.mil.options import InputOptions, SampledOptions
from wsipipe.mil.training.pool import Pool, PoolReader
from wsipipe.mil.training.sampled import SampledTrainer
from wsipipe.mil.training.separation import best_cuts, leave_one_out_error, target_contrasts


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_pool_keeps_the_best_patches_and_its_means_stay_unbiased():
    bag = np.zeros((1000, WIDTH), np.float32)
    bag[:, 0], bag[[3, 700], 1] = np.linspace(0, 2, 1000), 50
    options = SampledOptions(kept_patches=16, mixed_precision=False)
    reader = PoolReader(store_of([bag]), Reducer(InputOptions(components=0), WIDTH), options, 1)
    choices = [reader.best(0, torch.eye(WIDTH), lambda patches: patches[:, 1]) for _ in range(200)]
    assert all({3, 700} <= set(choice.rows.tolist()) and len(choice.rows) == 32 for choice in choices)
    means = reader.read(choices, None).means(lambda patches: patches).mean(0)
    assert means[:2].tolist() == pytest.approx([1, 0.1], rel=0.03)


def test_patches_are_drawn_from_their_own_bag_by_their_shares():
    patches = torch.arange(5.0)[:, None].repeat(1, WIDTH)
    pool = Pool(patches, torch.tensor([0, 0, 1, 1, 1]), torch.tensor([0.75, 0.25, 0.5, 0, 0.5]), 2, torch.float32)
    hp = settings("mean", sampled_tiles=8)
    trainer = SampledTrainer(untrained(hp, 2), pool, context_of(background([2, 3])), hp.training, None)
    assert trainer.sample(torch.tensor([1, 0])).patches[..., 0].tolist() == [[2] * 4 + [4] * 4, [0] * 6 + [1] * 2]


def test_the_best_cut_has_half_the_g_statistic_of_its_table():
    labels = torch.tensor([1, 1, 1, 0, 1, 1, 0, 0, 0, 0, 1, 0, 0, 0])
    scores = torch.tensor([1.0] * 6 + [0] * 8)
    cuts = best_cuts(torch.stack([scores, torch.ones(14)], 1), torch.eye(2)[labels])
    g_statistic = chi2_contingency([[5, 1], [1, 7]], correction=False, lambda_="log-likelihood").statistic
    assert cuts.log_likelihood_ratio.tolist() == pytest.approx([g_statistic / 2, 0], abs=1e-5)
    assert (cuts.group[0], cuts.is_above[:, 0].tolist()) == (1, (scores > 0).tolist())


def test_leaving_one_out_agrees_with_scikit_learn():
    features = torch.randn(40, 6).double()
    targets = features[:, :2] + torch.randn(40, 2)
    penalties = np.array([0.01, 0.1, 1, 10]) * 40 * features.var(0, correction=0).mean().item()
    assert leave_one_out_error(features, targets) == pytest.approx(
        -RidgeCV(penalties).fit(features, targets).best_score_
    )


def test_survival_contrasts_are_martingale_residuals():
    # The cumulative hazard is 1/3 from time 1, and 4/3 from time 3.
    contrasts = target_contrasts(np.array([[1.0, 1], [2, 0], [3, 1]]), "survival")
    assert contrasts[:, 1].tolist() == pytest.approx([2 / 3, -1 / 3, -1 / 3])


def test_under_a_high_prior_a_sample_still_holds_other_patches_and_weighs_them_as_prediction_does():
    patches = torch.zeros(1000, WIDTH + 1)  # the last value is a detector's response
    patches[:, 0], patches[:2, -1] = 1, 1000
    patches[:2, 1] = 1
    pool = Pool(patches, torch.zeros(1000, dtype=torch.long), torch.full((1000,), 1e-3), 1, torch.float32)
    hp = settings("abmil", sampled_tiles=200)
    network = untrained(hp, 2)
    network.detectors.filters, network.detectors.height = torch.zeros(WIDTH, 1), torch.tensor(12.0)
    batch = SampledTrainer(network, pool, context_of(background([5])), hp.training, None).sample(torch.tensor([0]))
    is_other = batch.patches[0, :, 1] == 0
    assert is_other.float().mean() > 0.4
    assert batch.bias[0].softmax(0)[is_other].sum() == pytest.approx(998 / (998 + 2 * np.exp(12)), rel=0.1)
