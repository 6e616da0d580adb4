"""ABMIL and MHIM as they are usually written in PyTorch: the baseline of the training benchmarks."""

import copy
import math

import numpy as np
import torch
from lifelines.utils import concordance_index
from sklearn.metrics import r2_score, roc_auc_score
from torch import nn
from torch.nn import functional

from tests.benchmarks.train_cohorts import is_judged_by_accuracy
from wsipipe.cohort.splits import plan_folds
from wsipipe.steps.labelling import target_array


class PlainABMIL(nn.Module):
    """The network of `--recipe paper`."""

    def __init__(self, width, activation=nn.Tanh, bias=True, outputs=2):
        super().__init__()
        self.projection = nn.Sequential(nn.Linear(width, 512), nn.ReLU(), nn.Dropout(0.25))
        self.attention = nn.Sequential(nn.Linear(512, 128, bias), activation(), nn.Linear(128, 1, bias))
        self.head = nn.Linear(512, outputs)

    def forward(self, features):
        patches = self.projection(features)
        attention = self.attention(patches)[:, 0].softmax(0)
        embedding = attention @ patches
        return self.head(embedding), embedding, attention


class PlainTraining:
    """One whole, already standardised float32 bag a step."""

    def __init__(self, network):
        self.network = network
        self.optimiser = torch.optim.Adam(network.parameters(), 2e-4, weight_decay=1e-5, fused=True)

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


def task_loss(task, outputs, targets):
    if task == "classification":
        return functional.cross_entropy(outputs, targets)
    if task == "regression":
        return functional.mse_loss(outputs[:, 0], targets)
    (time, event), risk = targets.T, outputs[:, 0]
    return (risk.masked_fill(time[:, None] > time, -math.inf).logsumexp(1) - risk) @ event / event.sum().clamp(min=1)


def held_out_outputs(bags, targets, task, fold, epochs):
    """From the epoch with the lowest validation loss. A step is one bag, or 16 for Cox's loss."""
    scaled, outputs = standardised(bags, fold.train), int(targets.max()) + 1 if task == "classification" else 1
    training, best_loss, best_outputs = PlainTraining(PlainABMIL(bags[0].shape[1], outputs=outputs)), math.inf, None
    for _ in range(epochs):
        training.network.train()
        for step in torch.tensor(fold.train)[torch.randperm(len(fold.train))].split(16 if task == "survival" else 1):
            found = torch.stack([training.network(scaled[index])[0] for index in step])
            training.descend(task_loss(task, found, targets[step]))
        if (loss := task_loss(task, training.logits(scaled, fold.val), targets[fold.val])) < best_loss:
            best_loss, best_outputs = loss, training.logits(scaled, fold.test)
    return best_outputs


def plain_figure(model, features, epochs):
    """Plain ABMIL's main figure on a model's cohort and test folds."""
    cohort, recipe, task = model.card.cohort, model.card.recipe, model.target.task
    bags = [torch.from_numpy(features[bag.name].features) for bag in cohort.bags]
    targets = torch.tensor(target_array(cohort), dtype=torch.int64 if model.classes else torch.float32)
    targets = (targets - targets.mean()) / targets.std() if task == "regression" else targets
    torch.manual_seed(recipe.seed)
    found = []
    for fold in plan_folds(cohort, recipe.folds, recipe.repeats, recipe.group_by, recipe.seed).folds:
        outputs, truth = held_out_outputs(bags, targets, task, fold, epochs), targets[fold.test]
        if task == "survival":
            found.append(concordance_index(truth[:, 0], -outputs[:, 0], truth[:, 1]))
        elif task == "regression":
            found.append(r2_score(truth, outputs[:, 0]))
        elif is_judged_by_accuracy(model):
            found.append((outputs.argmax(1) == truth).float().mean())
        else:
            found.append(np.mean([roc_auc_score(truth == c, outputs.softmax(1)[:, c]) for c in truth.unique()]))
    return np.nanmean(found)
