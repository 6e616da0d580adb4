"""Training as the papers do it: on whole bags, with a validation set that picks the epoch."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from wsipipe.hardware import has_bfloat16
from wsipipe.mil.bags import to_device
from wsipipe.mil.batch import BagTensors, Batch, collate
from wsipipe.mil.memory import STEP_PATCHES
from wsipipe.mil.networks.aggregator import Pooled
from wsipipe.mil.networks.network import Network
from wsipipe.mil.objectives import CLASS_OBJECTIVES, DiscreteHazards, Objective, Regression
from wsipipe.mil.options import WholeBagOptions
from wsipipe.mil.training.checkpoint import Checkpoint
from wsipipe.mil.training.context import FitContext
from wsipipe.mil.training.optimiser import Adam, cosine

_MIN_BFLOAT16_VALUES = 2**19  # below this, preparing a kernel for each new shape costs more than bfloat16 saves


def _objective(context: FitContext, options: WholeBagOptions) -> Objective:
    targets = context.targets[context.train]
    if context.task == "survival":
        return DiscreteHazards(targets, options.time_bins)
    if context.task == "regression":
        return Regression(targets)
    counts = np.bincount(targets, minlength=context.outputs).clip(min=1)
    weights = len(targets) / (len(counts) * counts) if options.balance_classes else np.ones(len(counts))
    return CLASS_OBJECTIVES[context.task](weights)


class WholeBagTrainer:
    """Plain supervised training. MHIM's student overrides `loss` and `step`."""

    def __init__(self, network: Network, context: FitContext, options: WholeBagOptions) -> None:
        self.network, self.context, self.options, self.store = network, context, options, context.store
        self.objective = _objective(context, options).to(self.store.device)
        self.optimiser = Adam(network.parameters(), options.learning_rate, options.weight_decay)
        largest = max(self.store.sizes[bag] for bag in context.train + context.val)
        # Fewer than the setting where the bags are large, which keeps a step within the memory budget
        fitting = STEP_PATCHES // min(largest, options.sampled_tiles or largest)
        self.bags_per_step = max(1, min(options.bags_per_step, fitting))
        self.steps_per_epoch = math.ceil(len(context.train) / self.bags_per_step)
        self.epochs = max(options.epochs, math.ceil(options.min_steps / self.steps_per_epoch))

    def _in_steps(self, bags: Sequence[int]) -> Iterator[list[int]]:
        count = math.ceil(len(bags) / self.bags_per_step)
        return (list(bags[start::count]) for start in range(count))

    def _targets(self, bags: list[int]) -> Tensor:
        return to_device(self.objective.encode(self.context.targets[bags]), self.store.device)

    def sampled(self, bag: int, generator: torch.Generator | None = None) -> BagTensors:
        """A bag's reduced patches: all of them, or at most `sampled_tiles` if that is set."""
        rows, size = None, self.store.sizes[bag]
        if 0 < self.options.sampled_tiles < size:
            rows = torch.randperm(size, generator=generator)[: self.options.sampled_tiles].sort().values
        patches = self.network.reducer(self.store.read(bag, rows))
        return BagTensors(patches, patches.new_zeros(len(patches)))

    def autocast(self, batch: Batch) -> torch.autocast:
        """bfloat16, where the hardware has it and the batch is large enough to gain."""
        device, is_large = batch.patches.device, batch.patches.numel() >= _MIN_BFLOAT16_VALUES
        return torch.autocast(
            device.type, torch.bfloat16, self.options.mixed_precision and is_large and has_bfloat16(device)
        )

    def supervise(self, batch: Batch, bags: list[int]) -> tuple[Tensor, Pooled]:
        """The mean loss of a batch against the targets of `bags`, and the network's workings."""
        with self.autocast(batch):
            pooled = self.network(batch)
            losses = self.network.aggregator.loss(pooled, batch, self.objective, self._targets(bags))
        return losses.mean(), pooled

    def loss(self, bags: list[int]) -> Tensor:
        """The loss of one step on these bags."""
        return self.supervise(collate([self.sampled(bag) for bag in bags]), bags)[0]

    def step(self, bags: list[int]) -> Tensor:
        """Update the weights once, and return the loss."""
        loss = self.loss(bags)
        self.optimiser.descend(loss)
        return loss.detach()

    @torch.no_grad()
    def _validate(self) -> tuple[Tensor, ...]:
        """The loss and the score. Each call sees the same sample of the bags' patches."""
        if not self.context.val:
            return ()
        self.network.eval()
        generator, steps, parts = torch.Generator().manual_seed(0), list(self._in_steps(self.context.val)), []
        for bags in steps:
            batch = collate([self.sampled(bag, generator=generator) for bag in bags])
            with self.autocast(batch):
                parts.append(self.network(batch).output.float())
        outputs, targets = torch.cat(parts), self._targets([bag for bags in steps for bag in bags])
        return self.objective.loss(outputs, targets).mean(), self.objective.score(outputs, targets)

    def run(self, stage: str) -> Network:
        """Train, and leave the network with the weights that `select_by` asks for."""
        checkpoint, train = Checkpoint(self.options, self.epochs), self.context.train
        self.network.centre.fill_(self.objective.centre)
        self.network.spread.fill_(self.objective.spread)
        for epoch in range(1, self.epochs + 1):
            if self.options.cosine_schedule:
                self.optimiser.learning_rate = self.options.learning_rate * cosine((epoch - 1) / self.epochs)
            self.network.train()
            shuffled = [train[index] for index in torch.randperm(len(train)).tolist()]
            loss = torch.stack([self.step(bags) for bags in self._in_steps(shuffled)]).mean()
            checkpoint.offer(self.context.record(stage, epoch, loss, *self._validate()), self.network)
            if checkpoint.should_stop(epoch):
                break
        checkpoint.restore(self.network)
        return self.network.eval()
