import weakref
from collections import Counter

import numpy as np
import pytest
import torch

from tests.made_bags import background, context_of, fit_first, lesion_cohort, outputs, settings, store_of, untrained
from wsipipe.errors import UsageError
from wsipipe.mil.bags import ArrayReader, BagStore
from wsipipe.mil.config import resolve
from wsipipe.mil.memory import within_budget, working_bytes
from wsipipe.mil.training.whole_bags import WholeBagTrainer


class CountingReader(ArrayReader):
    """Hands out copies, as a file does, and knows which are still alive."""

    def __init__(self, bags):
        super().__init__(bags)
        self.whole_reads, self._copies = Counter(), []

    def read(self, index, rows=None):
        self.whole_reads[index] += rows is None
        copy = super().read(index, rows).copy()
        self._copies.append(weakref.ref(copy))
        return copy

    def live_bytes(self):
        return sum(copy().nbytes for copy in self._copies if copy() is not None)


def test_a_cohort_three_times_the_budget_is_kept_only_in_part():
    budget = 600 * 2**20
    reader = CountingReader([np.zeros((2048, 1024), np.float16)] * 450)
    store = BagStore(reader, budget, hp=resolve("linear"))
    for index in range(450):
        store.read(index)
    assert budget / 10 < reader.live_bytes() < budget * 2 / 3


def test_bags_that_fit_are_read_once():
    bags, labels = lesion_cohort(24, 50)
    reader = CountingReader(bags)
    fit_first(BagStore(reader, 2**31), labels, 24, settings("mhim", min_steps=0))
    assert set(reader.whole_reads.values()) == {1}


@pytest.mark.parametrize(("variant", "passes"), [("abmil", 1), ("mhim", 1), ("mean", 0)])
def test_bags_on_disk_give_the_same_model_in_a_few_passes(variant, passes):
    (bags, labels), hp = lesion_cohort(24, 50), settings(variant, min_steps=0)
    reader = CountingReader(bags)
    on_disk = BagStore(reader, 0)
    networks = [fit_first(store, labels, 24, hp).network for store in (store_of(bags), on_disk, on_disk)]
    np.testing.assert_array_equal(outputs(networks[0], bags), outputs(networks[2], bags))
    assert max(reader.whole_reads.values()) == passes
    assert reader.live_bytes() == 0


@pytest.mark.parametrize("budget", [0, 2**31])
def test_rows_are_the_same_from_disk_and_from_memory(budget):
    bags = background([10])
    rows = BagStore(ArrayReader(bags), budget).read(0, torch.tensor([2, 7]))
    np.testing.assert_array_equal(rows, bags[0][[2, 7]])


@pytest.mark.parametrize(("size", "sampled", "bags"), [(9000, 32, 16), (100, 0, 16), (1000, 0, 4), (9000, 0, 1)])
def test_a_step_takes_fewer_bags_where_they_are_large(size, sampled, bags):
    hp = settings("max", sampled_tiles=sampled)
    assert WholeBagTrainer(untrained(hp, 2), context_of(background([size, 1])), hp.training).bags_per_step == bags


def test_transmil_samples_a_step_that_would_pass_the_budget_and_refuses_a_bag_that_it_cannot_score():
    paper, sizes = resolve("transmil", "paper"), [100, 20_000]
    assert within_budget(paper, sizes, 64, 4e9) == paper
    sampled = within_budget(paper, sizes, 64, 0.9e9)
    assert (sampled.training.sampled_tiles, working_bytes(sizes, 64, sampled) < 0.9e9) == (8192, True)
    with pytest.raises(UsageError, match=r"needs 0\.6 GB for the largest bag, of 20,000 patches"):
        within_budget(paper, sizes, 64, 0.3e9)


def test_a_large_cohort_keeps_fewer_patches_of_each_bag_to_stay_within_the_budget():
    hp, sizes = resolve("abmil"), [5000] * 20_000
    assert within_budget(hp, sizes, 384, 8e9) == hp
    smaller = within_budget(hp, sizes, 384, 1.2e9)
    assert smaller.training.kept_patches < hp.training.kept_patches
    assert working_bytes(sizes, 384, smaller) <= 1.2e9 < working_bytes(sizes, 384, hp)


@pytest.mark.parametrize("width", [16, 512])
def test_the_unusual_patches_of_a_bag_include_its_few_odd_ones(width):
    bag = np.random.default_rng(0).normal(size=(2000, width)) + 3 * np.eye(width)[np.arange(2000) % 4]
    bag[[5, 900, 1999], 8:] += 2 * np.random.default_rng(1).normal(size=(3, width - 8))
    tissue = np.random.default_rng(2).normal(size=(4, width))[np.arange(2000) % 4]
    tissue[[5, 900, 1999]] = 0
    few, wide = store_of([(0.3 * bag + tissue).astype(np.float16)]).atypical_rows(0)
    assert {5, 900, 1999} <= set(few.tolist()) & set(wide.tolist()) and len(few) < len(wide) < 2000
