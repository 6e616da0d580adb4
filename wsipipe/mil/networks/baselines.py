"""Mean and max pooling, of the embeddings or of the patches' own scores."""

from abc import abstractmethod

from torch import Tensor, nn

from wsipipe.mil.batch import Batch, hide_padding
from wsipipe.mil.networks.aggregator import Aggregator, Pooled
from wsipipe.mil.options import BaselineOptions


class _Baseline(Aggregator):
    """These have no attention. How far a patch's own score leans to any one output stands in for it."""

    def __init__(self, options: BaselineOptions, outputs: int) -> None:
        super().__init__()
        self.options = options
        self.head = nn.Linear(options.hidden, outputs)

    @abstractmethod
    def pool(self, values: Tensor, bias: Tensor) -> Tensor:
        """[B, N, K] to [B, K]."""

    def pool_scores(self, scores: Tensor, bias: Tensor) -> Tensor:
        return self.pool(scores, bias)

    def forward(self, patches: Tensor, batch: Batch) -> Pooled:
        scores = self.head(patches).float()
        if self.options.level == "instance":
            embedding = output = self.pool_scores(scores, batch.bias)
        else:
            embedding = self.pool(patches, batch.bias)
            output = self.head(embedding)
        leaning = scores - scores.mean(-1, keepdim=True) if scores.shape[-1] > 1 else scores
        return Pooled(output, embedding, leaning, scores)

    def evidence(self, pooled: Pooled) -> Tensor:
        return pooled.patches


class MeanPooling(_Baseline):
    """Every patch counts equally."""

    def pool(self, values: Tensor, bias: Tensor) -> Tensor:
        """The mean [B, K] of values [B, N, K], weighted by the sampling correction in `bias`."""
        return (bias.softmax(1)[:, None] @ values)[:, 0]

    def pool_scores(self, scores: Tensor, bias: Tensor) -> Tensor:
        """Average probabilities: the mean of logits would be the embedding-level model again."""
        if scores.shape[-1] == 1:
            return self.pool(scores, bias)
        return (scores.log_softmax(-1) + bias.log_softmax(1)[..., None]).logsumexp(1)


class MaxPooling(_Baseline):
    """Each dimension is decided by one patch."""

    def pool(self, values: Tensor, bias: Tensor) -> Tensor:
        """The maximum [B, K] of values [B, N, K]."""
        return hide_padding(values, bias).max(1).values
