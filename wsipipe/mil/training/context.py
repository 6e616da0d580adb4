"""What the stages of one fit share: the bags, their targets and the record of epochs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from wsipipe.mil.bags import BagStore, to_device
from wsipipe.mil.batch import BagTensors
from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.memory import SAMPLE_PATCHES, STEP_PATCHES
from wsipipe.mil.objectives import Objective
from wsipipe.mil.training.sampling import draw
from wsipipe.results import EpochRecord


@dataclass
class FitContext:
    """One network's training data. `train` and `val` are indices into `store`."""

    store: BagStore
    targets: Tensor  # of the whole store, on the CPU
    train: list[int]
    val: list[int]
    objective: Objective
    hp: Hyperparameters
    on_epoch: Callable[[EpochRecord], None] | None = None
    history: list[EpochRecord] = field(default_factory=list)
    # From the scorer, by bag: the attention prior, on the CPU, and the output.
    priors: dict[int, Tensor] = field(default_factory=dict)
    verdicts: dict[int, Tensor] = field(default_factory=dict)

    @cached_property
    def bags_per_step(self) -> int:
        """Fewer than the setting where the bags are large, which keeps a step within the memory budget."""
        largest = max(self.store.sizes[bag] for bag in self.train + self.val)
        return max(1, min(self.hp.bags_per_step, STEP_PATCHES // min(largest, self.hp.sampled_tiles or largest)))

    @property
    def steps_per_epoch(self) -> int:
        """Enough to visit every training bag once."""
        return math.ceil(len(self.train) / self.bags_per_step)

    @property
    def epochs(self) -> int:
        """The setting, or more where that would fall short of `min_steps`."""
        return max(self.hp.epochs, math.ceil(self.hp.min_steps / self.steps_per_epoch))

    def groups(self, bags: Sequence[int]) -> Iterator[list[int]]:
        """Divide bags evenly into the fewest groups that a step can take."""
        count = math.ceil(len(bags) / self.bags_per_step)
        return (list(bags[start::count]) for start in range(count))

    def shuffled_groups(self) -> Iterator[list[int]]:
        """One epoch's steps."""
        return self.groups([self.train[i] for i in torch.randperm(len(self.train)).tolist()])

    def targets_of(self, bags: list[int]) -> Tensor:
        """These bags' targets, on the device."""
        return to_device(self.targets[bags], self.store.device)

    def prior(self, index: int) -> Tensor:
        """The scorer's attention logits [N] for a bag. Zeros without a scorer."""
        return self.priors[index] if self.priors else torch.zeros(self.store.sizes[index])

    def whole_bag(self, index: int) -> BagTensors:
        """All of a bag's patches, on the device."""
        return BagTensors(
            self.store.read(index), to_device(self.prior(index), self.store.device), self.store.mean(index)
        )

    def sampled_bag(
        self, index: int, generator: torch.Generator | None = None, among: Tensor | None = None
    ) -> BagTensors:
        """Read only the patches that `draw` picks, from the whole bag or from `among` its rows."""
        rows, bias = among, self.prior(index)
        if rows is not None:
            bias = to_device(bias, rows.device)[rows]
        if 0 < self.hp.sampled_tiles < len(bias):
            drawn, log_weights = draw(bias, self.hp.sampled_tiles, generator)
            rows, bias = drawn if rows is None else rows[drawn], bias[drawn] + log_weights
        return BagTensors(self.store.read(index, rows), to_device(bias, self.store.device), self.store.mean(index))

    def sample_of_patches(self) -> Tensor:
        """Random patches [n, D], equally many from each training bag as far as it has them."""
        count = math.ceil(SAMPLE_PATCHES / len(self.train))
        rows = (torch.randperm(self.store.sizes[bag])[:count].sort().values for bag in self.train)
        return torch.cat([self.store.read(bag, chosen) for bag, chosen in zip(self.train, rows, strict=True)])

    def record(self, stage: str, epoch: int, train_loss: Tensor, val_outputs: Tensor | None) -> EpochRecord:
        """Add an epoch to the history, and report it. `val_outputs` are [len(val), outputs]."""
        val_loss = val_score = torch.tensor(math.nan)
        if val_outputs is not None:
            targets = self.targets_of(self.val)
            val_loss, val_score = (
                self.objective.loss(val_outputs, targets).mean(),
                self.objective.score(val_outputs, targets),
            )
        figures = (float(value) if value.isfinite() else None for value in (train_loss, val_loss, val_score))
        record = EpochRecord(stage, epoch, *figures)
        self.history.append(record)
        if self.on_epoch:
            self.on_epoch(record)
        return record
