"""The training loop and the choice of checkpoint."""

import copy
import math
from functools import cache

import torch
from torch import Tensor

from wsipipe.errors import WsipipeError
from wsipipe.mil.aggregators.base import Pooled
from wsipipe.mil.batch import Batch, collate
from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.fold import EpochRecord, Fold
from wsipipe.mil.network import Network
from wsipipe.mil.optimiser import Adam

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

    def __init__(self, network: Network, fold: Fold) -> None:
        self.network, self.fold, self.hp = network, fold, fold.hp
        self.optimiser = Adam(network.parameters(), self.hp.learning_rate, self.hp.weight_decay)

    def autocast(self, batch: Batch) -> torch.autocast:
        device = batch.features.device
        enabled = self.hp.mixed_precision and batch.features.numel() >= _MIN_BFLOAT16_VALUES and _has_bfloat16(device)
        return torch.autocast(device.type, torch.bfloat16, enabled)

    def supervise(self, batch: Batch, bags: list[int]) -> tuple[Tensor, Pooled]:
        with self.autocast(batch):
            pooled = self.network(batch)
            losses = self.network.aggregator.loss(pooled, batch, self.fold.task, self.fold.targets_of(bags))
        return losses.mean(), pooled

    def loss(self, bags: list[int]) -> Tensor:
        return self.supervise(collate([self.fold.sampled_bag(bag) for bag in bags]), bags)[0]

    def step(self, bags: list[int]) -> Tensor:
        loss = self.loss(bags)
        self.optimiser.descend(loss)
        return loss.detach()

    @torch.no_grad()
    def validate(self) -> Tensor | None:
        """The validation bags' outputs, if there are any. Each epoch sees the same sample of their tiles."""
        self.network.eval()
        generator = torch.Generator().manual_seed(0)
        outputs = {}
        for bags in self.fold.groups(self.fold.val):
            batch = collate([self.fold.sampled_bag(bag, generator) for bag in bags])
            with self.autocast(batch):
                outputs.update(zip(bags, self.network(batch).output, strict=True))
        return torch.stack([outputs[bag] for bag in self.fold.val]) if outputs else None

    def run(self, stage: str) -> Network:
        """Train, and leave the network at its best epoch."""
        checkpoint = Checkpoint(self.hp)
        for epoch in range(1, self.fold.epochs + 1):
            if self.hp.cosine_schedule:
                self.optimiser.learning_rate = self.hp.learning_rate * cosine((epoch - 1) / self.fold.epochs)
            self.network.train()
            loss = torch.stack([self.step(bags) for bags in self.fold.shuffled_groups()]).mean()
            checkpoint.offer(self.fold.record(stage, epoch, loss, self.validate()), self.network)
            if checkpoint.should_stop(epoch):
                break
        checkpoint.restore(self.network)
        return self.network.eval()


class Checkpoint:
    """Keeps the best epoch's weights. An undefined figure never beats a defined one."""

    def __init__(self, hp: Hyperparameters) -> None:
        self._hp = hp
        self._merit: tuple[float, ...] = ()
        self._state: dict[str, Tensor] | None = None
        self._worse_epochs = 0

    def offer(self, record: EpochRecord, network: torch.nn.Module) -> None:
        if record.train_loss is None or not torch.stack([p.isfinite().all() for p in network.parameters()]).all():
            self._worse_epochs += 1
            return
        score = -math.inf if record.val_score is None else record.val_score
        fit = -math.inf if record.val_loss is None else -record.val_loss
        # A few validation bags soon reach an AUC of 1, so the loss breaks ties. With neither, the later epoch wins.
        merit = {"score": (score, fit), "loss": (fit,), "last": (0.0,)}[self._hp.select_by]
        self._worse_epochs = self._worse_epochs + 1 if merit[:1] < self._merit[:1] else 0
        if merit >= self._merit:
            self._merit, self._state = merit, copy.deepcopy(network.state_dict())

    def should_stop(self, epoch: int) -> bool:
        return epoch >= self._hp.min_epochs and 0 < self._hp.patience <= self._worse_epochs

    def restore(self, network: torch.nn.Module) -> None:
        if self._state is None:
            raise WsipipeError(
                "Training gave no finite loss. Check the features for NaN or infinity, or lower learning_rate."
            )
        network.load_state_dict(self._state)
