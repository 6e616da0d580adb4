"""Fits the tile scorer, and decides how far to trust each of its detectors."""

import math

import torch
from torch import Tensor

from wsipipe.mil.bags import to_device
from wsipipe.mil.batch import pad
from wsipipe.mil.fold import Fold
from wsipipe.mil.layers import Standardiser
from wsipipe.mil.loop import cosine
from wsipipe.mil.scorer import TileScorer


def train_scorer(scorer: TileScorer, standardiser: Standardiser, fold: Fold) -> None:
    hp = fold.hp
    optimiser = torch.optim.Adam(
        [{"params": [scorer.weight], "weight_decay": hp.scorer_weight_decay}, {"params": [scorer.bias]}], fused=True
    )
    epochs = math.ceil(hp.scorer_steps / fold.steps_per_epoch)
    for epoch in range(epochs):
        for group in optimiser.param_groups:
            group["lr"] = hp.scorer_learning_rate * cosine(epoch / epochs)
        scores = {bag: scorer.scan(fold.store.read(bag), standardiser).cpu() for bag in fold.train}
        for bags in fold.shuffled_groups():
            features, _, log_weights = zip(*(fold.sample(bag, scorer.sharpness * scores[bag]) for bag in bags))
            found = scorer.pool(
                scorer(standardiser(pad(list(features), 0))),
                to_device(pad(list(log_weights), -math.inf), fold.store.device),
            )
            optimiser.zero_grad()
            fold.task.detector_loss(found, fold.targets_of(bags)).sum(1).mean().backward()
            optimiser.step()
    bags = fold.train + fold.val
    found = torch.stack(
        [scorer.pool(s := scorer.scan(fold.store.read(bag), standardiser), s.new_zeros(len(s))) for bag in bags]
    )
    loss = fold.task.detector_loss(found, fold.targets_of(bags)).mean(0)
    if len(loss) == 2:
        scorer.trust = (loss == loss.min()).float()
