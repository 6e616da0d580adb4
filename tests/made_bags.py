"""Small made cohorts, and short ways to build and fit networks on them."""

import numpy as np
import torch
from msgspec.structs import replace

from wsipipe.mil.bags import ArrayReader, BagStore
from wsipipe.mil.batch import BagTensors
from wsipipe.mil.config import resolve
from wsipipe.mil.explain import predict
from wsipipe.mil.networks.network import Network
from wsipipe.mil.training import fit
from wsipipe.mil.training.context import FitContext

WIDTH = 16
SMALL = {"hidden": 16, "attention_width": 8, "heads": 2}
BRIEF = {"epochs": 2, "min_steps": 0}
VARIANTS = {
    "abmil": ("abmil", {}),
    "plain": ("abmil", {"attention": "plain", "pool_deviation": False}),
    "mhim": ("mhim", {}),
    "mhim-transmil": ("mhim", {"student": "transmil", "masks": "lr-ham"}),
    "mhim-dsmil": ("mhim", {"student": "dsmil", "masks": "l-ham"}),
    "transmil": ("transmil", {}),
    "dsmil": ("dsmil", {}),
    "clam": ("clam", {}),
    "clam-multi": ("clam", {"branches": "multi", "subtyping": True}),
    "mean": ("mean", {}),
    "mean-instance": ("mean", {"level": "instance"}),
    "max": ("max", {}),
    "max-instance": ("max", {"level": "instance"}),
}


def settings(variant, recipe="default", **changes):
    model, own = VARIANTS[variant]
    return resolve(model, recipe, SMALL | own | changes)


def untrained(hp, classes=3):
    """With random weights throughout, where the default would start the head at zero."""
    torch.manual_seed(0)
    return Network(hp._replace(network=replace(hp.network, initialisation="uniform")), WIDTH, classes).eval()


def random_bag(size):
    return BagTensors(torch.randn(size, WIDTH), torch.randn(size))


def background(sizes, seed=0, look=0.2):
    """Bags of noise, each with its own overall look."""
    rng = np.random.default_rng(seed)
    return [(rng.normal(size=(size, WIDTH)) + look * rng.normal(size=WIDTH)).astype(np.float16) for size in sizes]


def lesion_cohort(count, size, classes=2):
    """Class c > 0 has a lesion in its first three tiles, in features of its own."""
    bags, labels = background([size] * count), np.arange(count) % classes
    for bag, label in zip(bags, labels, strict=True):
        if label:
            bag[:3, 4 * label : 4 * label + 4] += 3
    return bags, labels


def store_of(bags, device="cpu"):
    return BagStore(ArrayReader(bags), 2**31, device)


def fit_first(store, targets, count, hp, task="classification", seed=0):
    """Fit on the first `count` bags, of which a sixth validate."""
    cut, classes = count - count // 6, int(targets.max()) + 1 if task == "classification" else 0
    return fit(store, targets, range(cut), range(cut, count), task=task, class_count=classes, hp=hp, seed=seed)


def outputs(network, bags):
    return np.stack([predict(network, torch.from_numpy(bag)) for bag in bags])


def context_of(bags, labels=None):
    """All bags train."""
    bag_numbers = np.arange(len(bags))
    labels = bag_numbers % 2 if labels is None else labels
    return FitContext(store_of(bags), labels, bag_numbers, bag_numbers.tolist(), [], "classification", 2)
