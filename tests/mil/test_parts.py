"""Objectives, layers and the optimiser, each against a case worked out apart from the code."""

import math

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import scale
from torch import nn

from wsipipe.errors import WsipipeError
from wsipipe.mil.layers import Dropout, mean_and_deviation
from wsipipe.mil.networks.reducer import Reducer
from wsipipe.mil.objectives import Classification, Cox, DiscreteHazards, Regression
from wsipipe.mil.options import InputOptions, WholeBagOptions
from wsipipe.mil.training.checkpoint import Checkpoint
from wsipipe.mil.training.optimiser import Adam
from wsipipe.results import EpochRecord


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_validation_score_is_the_auc():
    labels, logits = torch.arange(30) % 3, torch.randn(30, 3)
    score = Classification(np.ones(3)).score(logits, labels)
    assert score == pytest.approx(roc_auc_score(labels, logits.softmax(1), multi_class="ovr"))


def test_regression_works_in_standard_deviations():
    objective = Regression(np.array([40.0, 60]))
    assert objective.loss(torch.zeros(2, 1), torch.tensor([60.0, 100])).tolist() == [0.5, 2 * (5 - 1)]


def test_survival_loss():
    # Bins meet at the median event time, 2. Of the four patients one dies in the first; of three, one in the second.
    targets = np.array([[1, 1], [3, 1], [4, 0], [5, 0]], float)
    objective = DiscreteHazards(targets, 2)
    first, second = (odds / (1 + odds) for odds in (2 * 1.5 / 3.5, 2 * 1.5 / 2.5))  # the risk doubles the odds
    likelihoods = [first, (1 - first) * second, (1 - first) * (1 - second)]
    losses = objective.loss(torch.full((3, 1), math.log(2)), objective.encode(targets[:3]))
    assert losses.tolist() == pytest.approx([-math.log(likelihood) for likelihood in likelihoods])


def test_concordance_skips_pairs_that_censoring_hides():
    targets = np.array([[1, 1], [2, 0], [3, 1], [4, 0]], float)
    objective = Cox()
    assert objective.score(torch.tensor([[2.0], [9], [1], [0]]), objective.encode(targets)) == 3 / 4


def test_dropout_keeps_the_mean():
    dropped = Dropout(0.25)(torch.ones(100_001))
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert dropped.mean() == pytest.approx(1, abs=0.01)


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
    checkpoint = Checkpoint(WholeBagOptions(select_by=select_by, patience=3), 4)
    network = nn.Linear(1, 1)
    for epoch, (loss, score) in enumerate([(0.3, 0.7), (0.4, 0.9), (0.5, 0.8), (0.6, 0.8)], 1):
        nn.init.constant_(network.bias, epoch)
        checkpoint.offer(EpochRecord("network", epoch, 1.0, loss, score), network)
    checkpoint.restore(network)
    assert (network.bias.item(), checkpoint.should_stop(4)) == (kept, stops)


def test_a_run_without_a_finite_loss_is_an_error():
    checkpoint, network = Checkpoint(WholeBagOptions(), 1), nn.Linear(1, 1)
    checkpoint.offer(EpochRecord("network", 1, None, None, None), network)
    with pytest.raises(WsipipeError, match="learning_rate"):
        checkpoint.restore(network)


def test_classes_have_their_weights():
    losses = Classification(np.array([2 / 3, 2])).loss(torch.zeros(2, 2), torch.tensor([0, 1]))
    assert losses.tolist() == pytest.approx([2 / 3 * math.log(2), 2 * math.log(2)])


def test_cox_loss_is_the_mean_over_the_events():
    # Hazards of 1, 2, 3 and 4. The first dies with all at risk, the second is censored, and the third dies beside one.
    risks, targets = torch.tensor([[1.0], [2], [3], [4]]).log(), torch.tensor([[1.0, 1], [2, 0], [3, 1], [4, 0]])
    assert Cox().loss(risks, targets).mean().item() == pytest.approx(-(math.log(1 / 10) + math.log(3 / 7)) / 2)


def test_cox_loss_is_zero_without_an_event():
    assert Cox().loss(torch.randn(2, 1), torch.tensor([[1.0, 0], [2, 0]])).tolist() == [0, 0]


def test_standardising_ignores_a_constant_feature():
    reducer = Reducer(InputOptions(components=0), 2)
    reducer.fit(torch.tensor([[1.0, 7], [5, 7]]).half())
    assert reducer(torch.tensor([[7.0, 100]])).tolist() == [[2, 0]]


def test_the_reducer_gives_principal_components_with_a_mean_variance_of_one():
    patches, reducer = torch.randn(500, 8) @ torch.randn(8, 8) + 5, Reducer(InputOptions(components=3), 8)
    reducer.fit(patches)
    expected = PCA(3).fit_transform(scale(patches.double().numpy()))
    expected, reduced = expected / expected.std(), reducer(patches)
    np.testing.assert_allclose(reduced @ reduced.T, expected @ expected.T, atol=5e-3)  # the same, but for a rotation


def test_pooled_mean_and_deviation():
    pooled = mean_and_deviation(torch.tensor([[[0.0], [4]]]), torch.tensor([[[0.75, 0.25]]]))
    assert pooled.flatten().tolist() == pytest.approx([1, math.sqrt(3)], rel=1e-2)


def test_decoupled_weight_decay_is_adamw():
    ours, theirs = (torch.tensor([2.0], requires_grad=True) for _ in range(2))
    optimiser, reference = Adam([ours], 0.1, 0.5, decoupled=True), torch.optim.AdamW([theirs], 0.1, weight_decay=0.5)
    for _ in range(3):
        optimiser.descend((ours**3).sum())
        reference.zero_grad()
        (theirs**3).sum().backward()
        reference.step()
    assert ours.item() == pytest.approx(theirs.item())
