"""However a layer reaches a user's module, each fit gets its own, and the caller's stays as it was."""

import copy
import threading
from functools import partial

import pytest
import torch
from torch import nn

from tests.made_bags import SMALL, WIDTH, lesion_cohort, settings, store_of
from wsipipe import UsageError
from wsipipe.mil.config import resolve
from wsipipe.mil.training import fit

BRIEF = {"epochs": 1, "min_steps": 0}


def new_layer(outputs=2):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Linear(8, outputs))


class Pooled(nn.Module):
    def __init__(self, width, outputs, embed):
        super().__init__()
        self.embed = embed

    def forward(self, features):
        return self.embed(features).amax(0)


def trained(**own):
    hp = resolve("custom", "default", BRIEF) if "aggregator" in own else settings("mean", **BRIEF)
    bags, labels = lesion_cohort(8, 10)
    fitted = fit(store_of(bags), labels, range(6), [6, 7], task="classification", class_count=2, hp=hp, seed=0, **own)
    return fitted.network.state_dict()


def as_class_attribute(layer):
    class Holder(Pooled):
        embed = layer  # which hides the registered one

        def __init__(self, width, outputs):
            super().__init__(width, outputs, self.embed)

    return Holder


def as_one_object(layer):
    module = Pooled(WIDTH, 2, layer)
    return lambda *_: module


def as_new_parameters_on_its_memory(layer):
    def build(width, outputs):
        own = new_layer()
        own.load_state_dict(layer.state_dict(), assign=True)
        return Pooled(width, outputs, own)

    return build


WAYS = {
    "partial": lambda layer: partial(Pooled, embed=layer),
    "closure": lambda layer: lambda width, outputs: Pooled(width, outputs, layer),
    "class attribute": as_class_attribute,
    "one object": as_one_object,
    "one memory": as_new_parameters_on_its_memory,
}


def assert_same(found, expected):
    torch.testing.assert_close(list(found.values()), list(expected.values()), rtol=0, atol=0)


@pytest.fixture(scope="module")
def from_its_own_layer():
    state = trained(aggregator=lambda width, outputs: Pooled(width, outputs, new_layer()))
    assert not state["aggregator.module.embed.0.weight"].equal(new_layer()[0].weight)
    return state


@pytest.mark.parametrize("way", WAYS)
def test_each_fit_starts_from_the_layer_as_it_was_given(way, from_its_own_layer):
    aggregator = WAYS[way](layer := new_layer())
    for _ in range(2):
        assert_same(trained(aggregator=aggregator), from_its_own_layer)
    assert_same(layer.state_dict(), new_layer().state_dict())
    assert layer.training


def test_a_projection_is_not_shared_either():
    layer = new_layer(SMALL["hidden"])
    assert_same(trained(projection=lambda: layer), trained(projection=lambda: new_layer(SMALL["hidden"])))
    assert_same(layer.state_dict(), new_layer(SMALL["hidden"]).state_dict())


class WithLambda(Pooled):
    """A copy's lambda would still call the original."""

    def __init__(self, width, outputs, embed):
        super().__init__(width, outputs, embed)
        self.forward = lambda features: embed(features).amax(0)


class WithLock(Pooled):
    def __init__(self, width, outputs, embed):
        super().__init__(width, outputs, embed)
        self.lock = threading.Lock()


@pytest.mark.parametrize("kind", [WithLambda, WithLock])
def test_what_cannot_be_copied_trains_if_it_shares_nothing_and_is_refused_otherwise(kind, from_its_own_layer):
    layer = new_layer()
    with pytest.raises(UsageError, match=f"{kind.__name__} uses a layer.*all folds would share.*deepcopy"):
        trained(aggregator=partial(kind, embed=layer))
    assert_same(layer.state_dict(), new_layer().state_dict())
    assert_same(trained(aggregator=lambda *sizes: kind(*sizes, copy.deepcopy(layer))), from_its_own_layer)


def test_an_outside_layer_may_be_read_but_not_changed():
    layer = new_layer(WIDTH)

    class Reaching(nn.Linear):
        def forward(self, features):
            return super().forward(layer(features).mean(0))

    with pytest.raises(UsageError, match="all folds would share"):  # its batch norm would learn
        trained(aggregator=Reaching)
    layer.eval()
    trained(aggregator=Reaching)
    assert_same(layer.state_dict(), new_layer(WIDTH).state_dict())
