import math

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.made_bags import VARIANTS, WIDTH, random_bag, settings, untrained
from wsipipe.mil.batch import BagTensors, Batch, collate
from wsipipe.mil.config import resolve
from wsipipe.mil.explain import explain, predict
from wsipipe.mil.networks.network import AGGREGATORS, Network
from wsipipe.mil.networks.self_attention import nystrom, pseudo_inverse
from wsipipe.mil.networks.transmil import PositionEncoding
from wsipipe.mil.objectives import Classification

NETWORKS = [name for name in VARIANTS if not name.startswith("mhim")]


def pool(variant, patches, weights, outputs=2, **changes):
    """Run an aggregator on patches [N, 2], with the given weights and zero for all others."""
    hp = settings(variant, hidden=2, attention_width=1, pool_deviation=False, **changes)
    aggregator = AGGREGATORS[hp.aggregator](hp.network, outputs)
    state = {name: torch.zeros_like(value) for name, value in aggregator.state_dict().items()}
    aggregator.load_state_dict(state | {name: torch.tensor(value) for name, value in weights.items()})
    patches = torch.tensor([patches], dtype=torch.float32)
    batch = Batch(patches, torch.zeros(patches.shape[:2]), [patches.shape[1]])
    return aggregator, aggregator.eval()(patches, batch), batch


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({}, 591_490),
        ({"attention": "gated"}, 657_026),
        ({"student": "transmil"}, 2_672_146),
        ({"student": "dsmil"}, 872_708),
    ],
)
def test_published_parameter_counts(changes, count):
    network = Network(resolve("mhim", "paper", changes), 1024, 2)
    assert sum(parameter.numel() for parameter in network.parameters()) == count


@pytest.mark.parametrize(("variant", "gate"), [("plain", 1), ("abmil", 0.5)])
def test_attention_pooling(variant, gate):
    weights = {
        "attention.content.0.weight": [[1.0, 0]],
        "attention.score.weight": [[2.0]],
        "head.weight": [[1.0, 0], [0, 1]],
    }
    pooled = pool(variant, [[1, 0], [0, 4]], weights)[1]
    logit = 2 * math.tanh(1) * gate
    first = math.exp(logit) / (math.exp(logit) + 1)
    assert pooled.attention.flatten().tolist() == pytest.approx([logit, 0])
    assert pooled.output[0].tolist() == pytest.approx([first, 4 * (1 - first)])


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("mean", [0, 1]),
        ("max", [0, 1]),  # the pooled embedding is (3, 2)
        ("max-instance", [0, 3]),  # the patches' own scores are 3 and -1
        ("mean-instance", np.log([1 - (p := (1 / (1 + math.exp(-3)) + 1 / (1 + math.e)) / 2), p]).tolist()),
    ],
)
def test_baselines(variant, expected):
    pooled = pool(variant, [[3, 0], [1, 2]], {"head.weight": [[0.0, 0], [1, -1]]})[1]
    assert pooled.output[0].tolist() == pytest.approx(expected, rel=1e-5)


def test_dsmil_attends_by_likeness_to_the_critical_patch():
    weights = {"tile_head.weight": [[1.0, 0]], "query.0.weight": [[0.0, 1]], "query.2.weight": [[1.0]]}
    pooled = pool("dsmil", [[0, 2], [6, 1]], weights, outputs=1)[1]
    assert pooled.attention.flatten().tolist() == pytest.approx([math.tanh(2) * math.tanh(1), math.tanh(1) ** 2])
    assert pooled.salience.flatten().tolist() == [0, 6]
    assert pooled.output.item() == 3  # the mean of the bag's 0 and the critical patch's 6


def test_clam_loss():
    weights = {
        "attention.content.0.weight": [[1.0, 0]],
        "attention.score.weight": [[1.0]],
        "clusters.weight": [[0.0, 0], [0, 0], [0, 0], [0, 1]],
    }
    clam, pooled, batch = pool("clam", [[1, 2], [0, 9], [-1, 0.5]], weights, cluster_tiles=1)
    task = Classification(np.ones(2))
    smooth_svm = (math.log(1 + math.exp(1 - 2)) + math.log(1 + math.exp(1 + 0.5))) / 2
    loss = clam.loss(pooled, batch, task, torch.tensor([1]))
    assert loss.item() == pytest.approx(0.7 * math.log(2) + 0.3 * smooth_svm)


def test_position_encoding_is_three_convolutions_on_a_square():
    torch.manual_seed(0)
    encoding, patches = PositionEncoding(4), torch.randn(1, 7, 4)
    grid = torch.cat([patches, patches[:, :2]], 1).mT.unflatten(2, (3, 3))
    parts = (functional.conv2d(grid, c.weight, c.bias, padding="same", groups=4) for c in encoding.convolutions)
    torch.testing.assert_close(encoding(patches, [7]), (grid + sum(parts)).flatten(2).mT[:, :7])


def test_nystrom_with_a_landmark_for_each_token_is_exact_attention():
    torch.manual_seed(0)
    query, value = 3 * torch.eye(4)[None, None] + 0.1 * torch.randn(4, 4), torch.randn(1, 1, 4, 4)
    exact = (query @ query.mT / 2).softmax(-1)
    mixed, first_row = nystrom(query, query, value, torch.zeros(1, 1, 1, 4), 4)
    torch.testing.assert_close(pseudo_inverse(exact), exact.inverse())
    torch.testing.assert_close(mixed, exact @ value)
    torch.testing.assert_close(first_row, exact[:, :, :1])


@pytest.mark.parametrize("variant", NETWORKS)
def test_only_transmil_depends_on_the_order_of_patches(variant):
    network, bag, order = untrained(settings(variant)), random_bag(30), torch.randperm(30)
    shuffled = BagTensors(bag.patches[order], bag.bias[order])
    same = torch.allclose(network(collate([bag])).output, network(collate([shuffled])).output, atol=1e-6)
    assert same == (variant != "transmil")


@pytest.mark.parametrize("variant", NETWORKS)
def test_a_padded_batch_equals_its_bags_one_by_one(variant):
    hp = settings(variant)
    network, task = untrained(hp), Classification(np.ones(3))
    bags, labels = [random_bag(size) for size in (1, 23, 6)], torch.arange(3)

    def run(bags, labels):
        pooled = network(batch := collate(bags))
        return torch.column_stack([pooled.output, network.aggregator.loss(pooled, batch, task, labels)])

    alone = [run([bag], label[None]) for bag, label in zip(bags, labels, strict=True)]
    torch.testing.assert_close(run(bags, labels), torch.cat(alone))


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("variant", NETWORKS)
def test_a_bag_of_one_patch_is_explained(variant, recipe):
    network, patch = untrained(settings(variant, recipe)), torch.randn(1, WIDTH).half()
    found = explain(network, patch)
    assert [part.shape for part in found] == [(3,), (1,), (1, 3)]
    assert all(np.isfinite(part).all() for part in found)
    np.testing.assert_array_equal(found.output, predict(network, patch))


@pytest.mark.parametrize("variant", ["abmil", "plain", "mhim"])
def test_attention_and_evidence_account_for_the_whole_output(variant):
    network = untrained(settings(variant), classes=1)
    network.detectors.filters = torch.randn(WIDTH, 2)
    found = explain(network, torch.randn(200, WIDTH))
    weights = torch.from_numpy(found.attention).softmax(0).numpy()
    np.testing.assert_allclose(weights @ found.evidence, found.output, atol=1e-5)


def test_the_default_transmil_predicts_in_work_that_is_linear_in_the_bag():
    def operations(size):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter, torch.no_grad():
            network.answer(torch.randn(size, WIDTH))
        return counter.get_total_flops()

    network = untrained(settings("transmil")).requires_grad_(False)
    assert operations(8000) / operations(2000) == pytest.approx(4, rel=0.05)


def test_transmil_never_uses_cudnns_attention(monkeypatch):
    seen, attend = set(), torch.nn.functional.scaled_dot_product_attention

    def noting(*arguments):
        seen.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    for recipe in ("default", "paper"):
        untrained(settings("transmil", recipe)).answer(torch.randn(20, WIDTH))
    assert seen == {False}
