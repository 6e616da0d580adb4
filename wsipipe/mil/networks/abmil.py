"""Attention pooling (Ilse, Tomczak and Welling, 2018)."""

from torch import Tensor, nn

from wsipipe.mil.batch import Batch
from wsipipe.mil.layers import Dropout, mean_and_deviation
from wsipipe.mil.networks.aggregator import Aggregator, Pooled
from wsipipe.mil.options import AbmilOptions

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}


class Attention(nn.Module):
    """Plain or gated attention logits: [B, N, H] to [B, N, maps]."""

    def __init__(self, options: AbmilOptions, maps: int) -> None:
        super().__init__()

        def branch(activation: nn.Module) -> nn.Module:
            linear = nn.Linear(options.hidden, options.attention_width, options.attention_bias)
            return nn.Sequential(linear, activation, Dropout(options.attention_dropout))

        self.content = branch(_ACTIVATIONS[options.attention_activation]())
        self.gate = branch(nn.Sigmoid()) if options.attention == "gated" else None
        self.score = nn.Linear(options.attention_width, maps, options.attention_bias)

    def forward(self, patches: Tensor) -> Tensor:
        """Logits [B, N, maps] of embeddings [B, N, H]."""
        content = self.content(patches)
        return self.score(content if self.gate is None else content * self.gate(patches))


class ABMIL(Aggregator):
    """One attention map for all outputs, or one for each."""

    def __init__(self, options: AbmilOptions, outputs: int, maps: int = 1) -> None:
        super().__init__()
        self.options = options
        self.attention = Attention(options, maps)
        self.head = nn.Linear(options.hidden * (2 if options.pool_deviation else 1), outputs)

    def forward(self, patches: Tensor, batch: Batch) -> Pooled:
        """Classify the attention-weighted mean of the embeddings [B, N, H], with their deviation if that is pooled."""
        attention = self.attention(patches) + batch.bias[..., None]
        weights = attention.mT.softmax(-1)
        embedding = mean_and_deviation(patches, weights) if self.options.pool_deviation else weights @ patches
        output = (embedding * self.head.weight).sum(-1) + self.head.bias
        return Pooled(output, embedding, attention, patches)

    def evidence(self, pooled: Pooled) -> Tensor:
        """The bag's output [B, N, outputs] with each patch in place of the mean. Their weighted mean is the output."""
        of_mean = self.head.weight[:, : self.options.hidden]
        mean = pooled.embedding[..., : self.options.hidden]
        return pooled.patches @ of_mean.T + (pooled.output - (mean * of_mean).sum(-1))[:, None]
