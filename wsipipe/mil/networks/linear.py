"""The baseline that every model must beat: a linear function of a bag's mean features."""

from torch import Tensor, nn

from wsipipe.mil.batch import Batch
from wsipipe.mil.networks.aggregator import Aggregator, Pooled


class LinearModel(Aggregator):
    """Its weights come from `stats.linear`."""

    has_attention = False

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.head = nn.Linear(width, outputs)

    def forward(self, patches: Tensor, batch: Batch) -> Pooled:
        """The mean of the outputs of the features [B, N, width]."""
        own_outputs = self.head(patches)
        output = (batch.bias.softmax(1)[:, None] @ own_outputs)[:, 0]
        return Pooled(output, output, batch.bias[..., None], own_outputs)

    def evidence(self, pooled: Pooled) -> Tensor:
        """Each patch's own output [B, N, outputs]. Their mean is the bag's."""
        return pooled.patches
