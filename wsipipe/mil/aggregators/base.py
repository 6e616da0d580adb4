"""What every aggregator takes and gives."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from wsipipe.mil.batch import Batch
from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.tasks import Task


class Pooled(NamedTuple):
    output: Tensor  # [B, outputs]
    embedding: Tensor  # [B, ..., H]: what MHIM's student and teacher must agree on
    attention: Tensor  # [B, N, maps]: the logits that pooling used
    tiles: Tensor  # [B, N, ...]: whatever `evidence` and `loss` need from each tile
    salience: Tensor | None = None  # [B, N, voters]: what MHIM masks by, where that is not `attention`


class Aggregator(nn.Module, ABC):
    def __init__(self, hp: Hyperparameters, outputs: int) -> None:
        super().__init__()
        self.hp = hp

    @abstractmethod
    def forward(self, tiles: Tensor, batch: Batch) -> Pooled:
        """Pool the embeddings [B, N, H] of a batch, honouring its bias."""

    @abstractmethod
    def evidence(self, pooled: Pooled) -> Tensor:
        """The output [B, N, outputs] that each tile would give if it had all the attention."""

    def loss(self, pooled: Pooled, batch: Batch, task: Task, targets: Tensor) -> Tensor:
        """The training loss of each bag, [B]."""
        return task.training_loss(pooled.output, targets)
