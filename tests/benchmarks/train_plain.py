"""ABMIL and MHIM as they are usually written in PyTorch: the baseline of train_speed.py."""

import copy
import math

import torch
from torch import nn
from torch.nn import functional


class PlainABMIL(nn.Module):
    """The network of `--recipe paper`."""

    def __init__(self, width, activation=nn.Tanh, bias=True):
        super().__init__()
        self.projection = nn.Sequential(nn.Linear(width, 512), nn.ReLU(), nn.Dropout(0.25))
        self.attention = nn.Sequential(nn.Linear(512, 128, bias), activation(), nn.Linear(128, 1, bias))
        self.head = nn.Linear(512, 2)

    def forward(self, features):
        patches = self.projection(features)
        attention = self.attention(patches)[:, 0].softmax(0)
        embedding = attention @ patches
        return self.head(embedding), embedding, attention


class PlainTraining:
    """One whole, already standardised float32 bag a step."""

    def __init__(self, network):
        self.network = network
        self.optimiser = torch.optim.Adam(network.parameters(), 2e-4, weight_decay=1e-5)

    def descend(self, loss):
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()

    def step(self, bag, label):
        self.descend(functional.cross_entropy(self.network(bag)[0], label))

    def epoch(self, bags, labels, indices):
        self.network.train()
        for at in torch.randperm(len(indices)).tolist():
            self.step(bags[indices[at]], labels[indices[at]])

    @torch.no_grad()
    def logits(self, bags, indices):
        self.network.eval()
        return torch.stack([self.network(bags[index])[0] for index in indices])


class PlainMHIM(PlainTraining):
    """R-HAM at the CAMELYON16 settings. Masked patches are dropped before the projection, which is the faster way."""

    def __init__(self, width):
        super().__init__(PlainABMIL(width, nn.ReLU, bias=False))
        self.teacher = copy.deepcopy(self.network)

    def step(self, bag, label):
        with torch.no_grad():
            _, target, attention = self.teacher(bag)
        kept = torch.ones(len(bag), dtype=torch.bool)
        kept[torch.randperm(len(bag))[: math.ceil(len(bag) / 2)]] = False
        high = attention.topk(math.ceil(0.02 * len(bag))).indices
        kept[high[torch.randperm(len(high))[: math.ceil(len(high) / 2)]]] = False
        logits, embedding, _ = self.network(bag[kept])
        consistency = -((target / 0.1).softmax(0) * embedding.log_softmax(0)).sum()
        self.descend(functional.cross_entropy(logits, label) + 0.1 * consistency)
        with torch.no_grad():
            for slow, fast in zip(self.teacher.parameters(), self.network.parameters(), strict=True):
                slow.lerp_(fast, 1e-4)


def standardised(bags, train):
    """Float32 copies of all bags, scaled by those in `train`."""
    patches = torch.cat([bags[index] for index in train]).float()
    mean, deviation = patches.mean(0), patches.std(0) + 1e-6
    return [(bag.float() - mean) / deviation for bag in bags]


def cross_validate(bags, labels, folds, epochs):
    """Held-out log-odds of each bag, from each fold's epoch with the lowest validation loss."""
    log_odds = torch.zeros(len(bags))
    for fold in folds:
        scaled, training = standardised(bags, fold.train), PlainTraining(PlainABMIL(bags[0].shape[1]))
        best_loss, best_state = math.inf, None
        for _ in range(epochs):
            training.epoch(scaled, labels, fold.train)
            if (loss := functional.cross_entropy(training.logits(scaled, fold.val), labels[fold.val])) < best_loss:
                best_loss, best_state = loss, copy.deepcopy(training.network.state_dict())
        training.network.load_state_dict(best_state)
        log_odds[fold.test] = training.logits(scaled, fold.test).diff()[:, 0]
    return log_odds
