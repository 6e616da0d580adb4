"""What is predicted: classes, a number or survival. An objective is built from the training targets alone."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class Objective(nn.Module, ABC):
    """Outputs are [B, outputs]. In the target's units they are `centre + spread * output`."""

    centre = 0.0
    spread = 1.0

    @staticmethod
    def encode(targets: np.ndarray) -> Tensor:
        """The targets as the tensor that `loss` takes."""
        return torch.tensor(targets, dtype=torch.float32)

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each bag, [B]."""

    @abstractmethod
    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The share of pairs of bags that are put in the right order. NaN if no pair has an order."""

    def disagreement(self, outputs: Tensor, taught: Tensor) -> Tensor:
        """How far a student's outputs lie from its teacher's."""
        return functional.mse_loss(outputs, taught)


def concordance(values: Tensor, should_exceed: Tensor) -> Tensor:
    """Of the pairs (i, j) marked in `should_exceed`, the share with values[i] > values[j]. A tie counts half."""
    difference = values[:, None] - values
    return (difference.sign()[should_exceed].mean() + 1) / 2 if values.isfinite().all() else torch.tensor(torch.nan)


class Classification(Objective):
    """Cross-entropy. Targets are class indices, and outputs are logits."""

    weights: Tensor

    def __init__(self, weights: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32))

    def disagreement(self, outputs: Tensor, taught: Tensor) -> Tensor:
        """The cross-entropy against the teacher's probabilities."""
        return functional.cross_entropy(outputs, taught.softmax(1))

    @staticmethod
    def encode(targets: np.ndarray) -> Tensor:
        """The class indices as int64."""
        return torch.tensor(targets, dtype=torch.int64)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy [B], weighted by class."""
        return functional.cross_entropy(outputs, targets, self.weights, reduction="none")

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean one-against-rest AUC of the classes that are present."""
        ranked = outputs.double().log_softmax(1)
        members = {int(c): targets == c for c in targets.unique()}
        return torch.stack([concordance(ranked[:, c], has[:, None] & ~has) for c, has in members.items()]).mean()


class Ordinal(Classification):
    """Ordered classes. The logits are a classifier's, and the loss grows with the distance from the true class."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """[B]: the cross-entropy of "above this step or not", summed over the steps between classes."""
        logs = outputs.log_softmax(1)
        at_or_below, above = logs.logcumsumexp(1)[:, :-1], logs.flip(1).logcumsumexp(1).flip(1)[:, 1:]
        is_above = targets[:, None] > torch.arange(above.shape[1], device=outputs.device)
        return -torch.where(is_above, above, at_or_below).sum(1) * self.weights[targets]


CLASS_OBJECTIVES = {"classification": Classification, "ordinal": Ordinal}


class Regression(Objective):
    """A number, learnt in standard deviations of the training targets."""

    def __init__(self, targets: np.ndarray) -> None:
        super().__init__()
        self.centre, self.spread = float(targets.mean()), float(targets.std()) or 1.0

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The Huber loss [B]."""
        return functional.huber_loss(outputs[:, 0], (targets - self.centre) / self.spread, reduction="none", delta=2.0)

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The concordance of the outputs with the values."""
        return concordance(outputs[:, 0], targets[:, None] > targets)


class Cox(Objective):
    """Cox's partial likelihood, among the bags of one batch. Targets are (time, event observed)."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """[B], which is 0 for a censored bag and scaled so that its mean is that over the events."""
        (time, event), risk = targets.T, outputs[:, 0]
        at_risk = risk.masked_fill(time[:, None] > time, -torch.inf).logsumexp(1)
        return (at_risk - risk) * event * len(event) / event.sum().clamp(min=1)

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Harrell's C-index."""
        time, event = targets.T
        return concordance(outputs[:, 0], (time[:, None] < time) & (event[:, None] > 0))


class DiscreteHazards(Cox):
    """logit(hazard in bin k) = baseline[k] + risk. It needs no other bag, so one a step works.

    The baseline is the training life table, so a risk of 0 is a typical training patient in every fold.
    """

    edges: Tensor
    baseline: Tensor

    def __init__(self, targets: np.ndarray, bins: int) -> None:
        super().__init__()
        event_times = targets[targets[:, 1] > 0, 0] if targets[:, 1].any() else targets[:, 0]
        edges = np.unique(np.quantile(event_times, np.arange(1, bins) / bins))
        self.register_buffer("edges", self.encode(edges))
        died, survived = self._exposure(self.encode(targets))
        self.register_buffer("baseline", ((died.sum(0) + 0.5) / (survived.sum(0) + 0.5)).log())

    def _exposure(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each patient died in, or was last seen alive in or after, each bin: two of [B, bins]."""
        last = torch.bucketize(targets[:, 0].contiguous(), self.edges)[:, None]
        bins = torch.arange(len(self.edges) + 1, device=targets.device)
        died = (bins == last) & (targets[:, 1:] > 0)
        return died, (bins <= last) & ~died

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The negative log-likelihood [B] of each bag's time and event."""
        died, survived = self._exposure(targets)
        hazard = self.baseline + outputs
        return -(died * functional.logsigmoid(hazard) + survived * functional.logsigmoid(-hazard)).sum(1)
