"""What one fit is given, and its record of epochs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from wsipipe.mil.bags import BagStore
from wsipipe.results import EpochRecord, Task


@dataclass
class FitContext:
    """One network's data. `train` and `val` index `store`, whose bags each have a row in `targets` and `groups`."""

    store: BagStore
    targets: np.ndarray
    groups: np.ndarray
    train: list[int]
    val: list[int]
    task: Task
    outputs: int
    on_epoch: Callable[[EpochRecord], None] | None = None
    history: list[EpochRecord] = field(default_factory=list)

    def record(self, stage: str, epoch: int, train_loss: Tensor, *validation: Tensor) -> EpochRecord:
        """Add an epoch to the history, and report it. `validation` is the loss and the score, if there are any."""
        figures = (train_loss, *(validation or torch.full((2,), math.nan)))
        record = EpochRecord(stage, epoch, *(float(value) if value.isfinite() else None for value in figures))
        self.history.append(record)
        if self.on_epoch:
            self.on_epoch(record)
        return record
