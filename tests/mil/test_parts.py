"""Tasks, layers, sampling and the optimiser, each against a case worked out apart from the code."""

import math

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from wsipipe.errors import WsipipeError
from wsipipe.mil.config import resolve
from wsipipe.mil.layers import Dropout, Standardiser
from wsipipe.mil.networks.conditioning import Conditioner
from wsipipe.mil.networks.scorer import smooth_max
from wsipipe.mil.objectives import Classification, Regression, Survival
from wsipipe.mil.training.checkpoint import Checkpoint
from wsipipe.mil.training.optimiser import Adam
from wsipipe.mil.training.sampling import draw
from wsipipe.results import EpochRecord

HP = resolve("abmil")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_classes_weigh_the_same():
    objective = Classification(np.array([0, 0, 0, 1]), 2, HP)
    losses = objective.loss(torch.zeros(2, 2), torch.tensor([0, 1]))
    assert losses.tolist() == pytest.approx([2 / 3 * math.log(2), 2 * math.log(2)])


def test_labels_are_smoothed_only_in_training():
    objective, logits, label = (
        Classification(np.array([0, 1]), 2, HP),
        torch.tensor([[0, math.log(3)]]),
        torch.tensor([1]),
    )
    assert objective.loss(logits, label).item() == pytest.approx(-math.log(0.75))
    assert objective.training_loss(logits, label).item() == pytest.approx(-0.9 * math.log(0.75) - 0.1 * math.log(0.25))


def test_the_validation_score_is_the_auc():
    labels, logits = torch.arange(30) % 3, torch.randn(30, 3)
    score = Classification(labels.numpy(), 3, HP).score(logits, labels)
    assert score == pytest.approx(roc_auc_score(labels, logits.softmax(1), multi_class="ovr"))


def test_regression_works_in_standard_deviations():
    objective = Regression(np.array([40.0, 60]), 0, HP)
    assert objective.loss(torch.zeros(2, 1), torch.tensor([60.0, 100])).tolist() == [0.5, 2 * (5 - 1)]


def test_survival_loss():
    # Bins meet at the median event time, 2. Of the four patients one dies in the first; of three, one in the second.
    targets = np.array([[1, 1], [3, 1], [4, 0], [5, 0]], float)
    objective = Survival(targets, 0, resolve("abmil", overrides={"time_bins": 2}))
    first, second = (odds / (1 + odds) for odds in (2 * 1.5 / 3.5, 2 * 1.5 / 2.5))  # the risk doubles the odds
    likelihoods = [first, (1 - first) * second, (1 - first) * (1 - second)]
    losses = objective.loss(torch.full((3, 1), math.log(2)), objective.encode(targets[:3]))
    assert losses.tolist() == pytest.approx([-math.log(likelihood) for likelihood in likelihoods])


def test_concordance_skips_pairs_that_censoring_hides():
    targets = np.array([[1, 1], [2, 0], [3, 1], [4, 0]], float)
    objective = Survival(targets, 0, HP)
    assert objective.score(torch.tensor([[2.0], [9], [1], [0]]), objective.encode(targets)) == 3 / 4


def test_standardising_ignores_a_constant_feature():
    standardiser = Standardiser(2)
    standardiser.fit(torch.tensor([[1.0, 7], [5, 7]]).half())
    assert standardiser(torch.tensor([[7.0, 100]])).tolist() == [[2, 0]]


def test_dropout_keeps_the_mean():
    dropped = Dropout(0.25)(torch.ones(100_001))
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert dropped.mean() == pytest.approx(1, abs=0.01)


def test_conditioning_centres_and_damps():
    conditioner = Conditioner(2, resolve("abmil", overrides={"damped_components": 1})).eval()
    conditioner.fit(torch.tensor([6.0, 1]).diag())
    # The first feature is halved, by 1 / sqrt(1 + 6 / 2), which leaves 2.5 of the total variance of 7.
    conditioned = conditioner(torch.tensor([[[5.0, 3]]]), torch.tensor([[2.0, 0]]))
    assert conditioned.flatten().tolist() == pytest.approx(np.array([2, 3]) * math.sqrt(7 / 2.5), rel=1e-4)


def test_training_noise_has_the_set_deviations():
    noise = Conditioner(50, HP)(torch.zeros(100, 200, 50), torch.zeros(100, 50))
    assert noise.mean(1).std() == pytest.approx(HP.bag_noise, rel=0.05)
    assert noise.std(1).mean() == pytest.approx(HP.tile_noise, rel=0.05)


def test_smooth_max():
    assert smooth_max(torch.tensor([[0], [math.log(7) / 2]]), 2) == pytest.approx(math.log(4) / 2)


def test_sampled_sums_are_unbiased_and_keep_the_lesion():
    prior, values = torch.where(torch.arange(200) == 7, 10.0, 0), torch.rand(200)
    draws = [draw(prior, 20) for _ in range(1000)]
    assert all(len(rows) == 20 and 7 in rows for rows, _ in draws)
    sums = torch.stack([values[rows] @ log_weights.exp() for rows, log_weights in draws])
    assert sums.mean().item() == pytest.approx(values.sum().item(), rel=0.03)


def test_adam_matches_the_update_rule():
    weight = torch.tensor([2.0], requires_grad=True)
    optimiser, expected, mean, square = Adam([weight], 0.1, 0.5), 2.0, 0.0, 0.0
    for step in (1, 2, 3):
        optimiser.descend((weight**3).sum())
        gradient = 3 * expected**2 + 0.5 * expected
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        expected -= 0.1 * mean / (1 - 0.9**step) / math.sqrt(square / (1 - 0.999**step))
    assert weight.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("select_by", "kept", "stops"), [("loss", 1, True), ("score", 2, False), ("last", 4, False), ("average", 3, False)]
)
def test_checkpoint_choice(select_by, kept, stops):
    checkpoint = Checkpoint(resolve("abmil", overrides={"select_by": select_by, "patience": 3}), 4)
    network = nn.Linear(1, 1)
    for epoch, (loss, score) in enumerate([(0.3, 0.7), (0.4, 0.9), (0.5, 0.8), (0.6, 0.8)], 1):
        nn.init.constant_(network.bias, epoch)
        checkpoint.offer(EpochRecord("network", epoch, 1.0, loss, score), network)
    checkpoint.restore(network)
    assert (network.bias.item(), checkpoint.should_stop(4)) == (kept, stops)


def test_a_run_without_a_finite_loss_is_an_error():
    checkpoint, network = Checkpoint(HP, 1), nn.Linear(1, 1)
    checkpoint.offer(EpochRecord("network", 1, None, None, None), network)
    with pytest.raises(WsipipeError, match="learning_rate"):
        checkpoint.restore(network)
