"""What the stages of one fit share: the bags, their targets and the record of epochs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
import torch
from torch import Tensor

from wsipipe.mil.bags import BagStore, to_device
from wsipipe.mil.batch import Bag
from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.sampling import draw
from wsipipe.mil.tasks import Task


class EpochRecord(msgspec.Struct, frozen=True):
    """Epochs count from 1 in each stage. A figure that is undefined or not finite is None."""

    stage: str
    epoch: int
    train_loss: float | None
    val_loss: float | None
    val_score: float | None


@dataclass
class Fold:
    store: BagStore
    targets: Tensor  # of the whole store, on the CPU
    train: list[int]
    val: list[int]
    task: Task
    hp: Hyperparameters
    on_epoch: Callable[[EpochRecord], None] | None = None
    history: list[EpochRecord] = field(default_factory=list)
    # By bag: the scorer's attention prior, on the CPU, and its output. Empty without a scorer.
    guides: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.train) / self.hp.bags_per_step)

    @property
    def epochs(self) -> int:
        return max(self.hp.epochs, math.ceil(self.hp.min_steps / self.steps_per_epoch))

    def groups(self, bags: Sequence[int]) -> Iterator[list[int]]:
        """Divide bags evenly into the fewest groups that a step can take."""
        count = math.ceil(len(bags) / self.hp.bags_per_step)
        return (list(bags[start::count]) for start in range(count))

    def shuffled_groups(self) -> Iterator[list[int]]:
        return self.groups([self.train[i] for i in torch.randperm(len(self.train)).tolist()])

    def targets_of(self, bags: list[int]) -> Tensor:
        return to_device(self.targets[bags], self.store.device)

    def needs_sampling(self, size: int) -> bool:
        return 0 < self.hp.sampled_tiles < size

    def whole_bag(self, index: int) -> Bag:
        prior, offset = self._guide(index)
        return Bag(self.store.read(index), to_device(prior, self.store.device), offset)

    def sampled_bag(self, index: int, generator: torch.Generator | None = None) -> Bag:
        prior, offset = self._guide(index)
        features, rows, log_weights = self.sample(index, prior[:, None], generator)
        return Bag(features, to_device(prior[rows] + log_weights, self.store.device), offset)

    def sample(
        self, index: int, prior: Tensor, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor | slice, Tensor]:
        """Read only the tiles that `draw` picks. Return their features, rows and log weights."""
        if not self.needs_sampling(len(prior)):
            return self.store.read(index), slice(None), torch.zeros(len(prior))
        rows, log_weights = draw(prior, self.hp.sampled_tiles, generator)
        return self.store.read(index, rows), rows, log_weights

    def _guide(self, index: int) -> tuple[Tensor, Tensor]:
        return self.guides.get(index) or (
            torch.zeros(self.store.sizes[index]),
            torch.zeros(1, device=self.store.device),
        )

    def record(self, stage: str, epoch: int, train_loss: Tensor, val_outputs: Tensor | None) -> EpochRecord:
        val_loss = val_score = torch.tensor(math.nan)
        if val_outputs is not None:
            targets = self.targets_of(self.val)
            val_loss, val_score = self.task.loss(val_outputs, targets).mean(), self.task.score(val_outputs, targets)
        figures = (float(value) if value.isfinite() else None for value in (train_loss, val_loss, val_score))
        record = EpochRecord(stage, epoch, *figures)
        self.history.append(record)
        if self.on_epoch:
            self.on_epoch(record)
        return record
