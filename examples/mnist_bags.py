"""MNIST-bags (Ilse et al., 2018): learn which bags of digits hold a nine, training a small CNN end to end.

    python examples/mnist_bags.py IMAGES.gz LABELS.gz

The files are MNIST's, in its idx format. Training, validation and test bags share no image.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from wsipipe.mil.bags import ArrayReader, BagStore
from wsipipe.mil.config import resolve
from wsipipe.mil.explain import explain
from wsipipe.mil.training import fit

TRAIN_BAGS, VAL_BAGS, TEST_BAGS = 300, 50, 1000
EMBEDDING = 500


def small_cnn() -> nn.Module:
    """From flat images [N, 784] to embeddings [N, 500]."""
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(800, EMBEDDING), nn.ReLU(),
    )  # fmt: skip


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def draw_bags(rng: np.random.Generator, pool: np.ndarray, is_nine: np.ndarray, count: int) -> list[np.ndarray]:
    """Image indices of bags of about ten digits. Every other bag holds a nine."""
    bags: list[np.ndarray] = []
    while len(bags) < count:
        positive = len(bags) % 2 == 0
        bag = rng.choice(pool if positive else pool[~is_nine[pool]], max(1, int(rng.normal(10, 2))))
        if is_nine[bag].any() == positive:
            bags.append(bag)
    return bags


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("labels", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    images = ((read_idx(args.images, 16).reshape(-1, 784) / 255 - 0.1307) / 0.3081).astype(np.float32)
    is_nine = read_idx(args.labels, 8) == 9

    rng = np.random.default_rng(args.seed)
    pools = np.split(rng.permutation(len(images)), [len(images) // 2, len(images) * 3 // 5])
    train, val, test = (
        draw_bags(rng, pool, is_nine, count)
        for pool, count in zip(pools, (TRAIN_BAGS, VAL_BAGS, TEST_BAGS), strict=True)
    )
    settings = {"standardise": False, "hidden": EMBEDDING, "initialisation": "uniform", "select_by": "loss"}
    schedule = {"epochs": 10, "learning_rate": 5e-4, "weight_decay": 1e-4}
    network, _ = fit(
        BagStore(ArrayReader([images[bag] for bag in train + val]), memory_budget_bytes=2**30),
        np.array([is_nine[bag].any() for bag in train + val], np.int64),
        train=range(TRAIN_BAGS),
        val=range(TRAIN_BAGS, TRAIN_BAGS + VAL_BAGS),
        task="classification",
        class_count=2,
        hp=resolve("abmil", "paper", settings | schedule),
        seed=args.seed,
        projection=small_cnn,
    )

    nines = [is_nine[bag] for bag in test]
    results = [explain(network, torch.from_numpy(images[bag])) for bag in test]
    auc = roc_auc_score([nine.any() for nine in nines], [result.output[1] - result.output[0] for result in results])
    hits = [nine[result.attention.argmax()] for nine, result in zip(nines, results, strict=True) if nine.any()]
    print(f"Test AUC on {len(test)} bags: {auc:.3f}")
    print(f"The most attended digit is a nine in {np.mean(hits):.1%} of the positive bags.")


if __name__ == "__main__":
    main()
