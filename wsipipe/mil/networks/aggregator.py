"""What every aggregator takes and gives."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from wsipipe.mil.batch import Batch
from wsipipe.mil.objectives import Objective


class Pooled(NamedTuple):
    """An aggregator's output for B bags, with the workings that losses and maps need."""

    output: Tensor  # [B, outputs]
    embedding: Tensor  # [B, ..., H]: what MHIM's student and teacher must agree on
    attention: Tensor  # [B, N, maps]: the logits that pooling used
    patches: Tensor  # [B, N, ...]: whatever `evidence` and `loss` need from each patch
    salience: Tensor | None = None  # [B, N, voters]: what MHIM masks by, where that is not `attention`

    @property
    def masking_scores(self) -> Tensor:
        """[B, N, voters]: what MHIM ranks the patches by."""
        return self.attention if self.salience is None else self.salience


class Aggregator(nn.Module, ABC):
    """Pools a bag's patches into its output."""

    has_attention = True  # without it, a heatmap shows the evidence for the prediction in its place

    @abstractmethod
    def forward(self, patches: Tensor, batch: Batch) -> Pooled:
        """Pool the embeddings [B, N, H] of a batch, honouring its bias."""

    @abstractmethod
    def evidence(self, pooled: Pooled) -> Tensor:
        """Each patch's own output [B, N, outputs]. Under attention pooling, their weighted mean is the bag's."""

    def loss(self, pooled: Pooled, batch: Batch, objective: Objective, targets: Tensor) -> Tensor:
        """The training loss of each bag, [B]."""
        return objective.loss(pooled.output, targets)
