"""The training loop and the choice of checkpoint."""

import math
from functools import cache

import torch
from torch import Tensor

from wsipipe.mil.batch import Batch, collate
from wsipipe.mil.networks.aggregator import Pooled
from wsipipe.mil.networks.network import Network
from wsipipe.mil.training.checkpoint import Checkpoint
from wsipipe.mil.training.context import FitContext
from wsipipe.mil.training.optimiser import Adam

_MIN_BFLOAT16_VALUES = 2**19  # below this, preparing a kernel for each new shape costs more than bfloat16 saves


def cosine(progress: float) -> float:
    """Falls from 1 to 0 as progress goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


@cache
def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


class Trainer:
    """Plain supervised training. Other methods override `loss` and `step`."""

    def __init__(self, network: Network, context: FitContext) -> None:
        self.network, self.context, self.hp = network, context, context.hp
        self.optimiser = Adam(network.parameters(), self.hp.learning_rate, self.hp.weight_decay)

    def autocast(self, batch: Batch) -> torch.autocast:
        """bfloat16, where the hardware has it and the batch is large enough to gain."""
        device = batch.features.device
        enabled = self.hp.mixed_precision and batch.features.numel() >= _MIN_BFLOAT16_VALUES and _has_bfloat16(device)
        return torch.autocast(device.type, torch.bfloat16, enabled)

    def supervise(self, batch: Batch, bags: list[int]) -> tuple[Tensor, Pooled]:
        """The mean loss of a batch against the targets of `bags`, and the network's workings."""
        with self.autocast(batch):
            pooled = self.network(batch)
            losses = self.network.aggregator.loss(pooled, batch, self.context.objective, self.context.targets_of(bags))
        return losses.mean(), pooled

    def loss(self, bags: list[int]) -> Tensor:
        """The loss of one step on these bags."""
        return self.supervise(collate([self.context.sampled_bag(bag) for bag in bags]), bags)[0]

    def step(self, bags: list[int]) -> Tensor:
        """Update the weights once, and return the loss."""
        loss = self.loss(bags)
        self.optimiser.descend(loss)
        return loss.detach()

    @torch.no_grad()
    def outputs(self, bags: list[int]) -> Tensor:
        """The network's outputs in evaluation mode. Each call sees the same sample of the bags' patches."""
        self.network.eval()
        generator = torch.Generator().manual_seed(0)
        outputs: dict[int, Tensor] = {}
        for group in self.context.groups(bags):
            batch = collate([self.context.sampled_bag(bag, generator) for bag in group])
            with self.autocast(batch):
                outputs.update(zip(group, self.network(batch).output.float(), strict=True))
        return torch.stack([outputs[bag] for bag in bags])

    def run(self, stage: str) -> Network:
        """Train, and leave the network with the weights that `select_by` asks for."""
        checkpoint = Checkpoint(self.hp, self.context.epochs)
        for epoch in range(1, self.context.epochs + 1):
            if self.hp.cosine_schedule:
                self.optimiser.learning_rate = self.hp.learning_rate * cosine((epoch - 1) / self.context.epochs)
            self.network.train()
            loss = torch.stack([self.step(bags) for bags in self.context.shuffled_groups()]).mean()
            val_outputs = self.outputs(self.context.val) if self.context.val else None
            checkpoint.offer(self.context.record(stage, epoch, loss, val_outputs), self.network)
            if checkpoint.should_stop(epoch):
                break
        checkpoint.restore(self.network)
        return self.network.eval()
