"""Attention pooling (Ilse, Tomczak and Welling, 2018)."""

from torch import Tensor, nn

from wsipipe.mil.batch import Batch
from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.layers import Dropout
from wsipipe.mil.networks.aggregator import Aggregator, Pooled

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}


class Attention(nn.Module):
    """Plain or gated attention logits: [B, N, H] to [B, N, maps]."""

    def __init__(self, hp: Hyperparameters, maps: int) -> None:
        super().__init__()

        def branch(activation: nn.Module) -> nn.Module:
            linear = nn.Linear(hp.hidden, hp.attention_width, hp.attention_bias)
            return nn.Sequential(linear, activation, Dropout(hp.attention_dropout))

        self.content = branch(_ACTIVATIONS[hp.attention_activation]())
        self.gate = branch(nn.Sigmoid()) if hp.attention == "gated" else None
        self.score = nn.Linear(hp.attention_width, maps, hp.attention_bias)

    def forward(self, patches: Tensor) -> Tensor:
        """Logits [B, N, maps] of embeddings [B, N, H]."""
        content = self.content(patches)
        return self.score(content if self.gate is None else content * self.gate(patches))


class ABMIL(Aggregator):
    """One attention map for all outputs, or one for each."""

    def __init__(self, hp: Hyperparameters, outputs: int, maps: int = 1) -> None:
        super().__init__(hp, outputs)
        self.attention = Attention(hp, maps)
        self.head = nn.Linear(hp.hidden, outputs)

    def forward(self, patches: Tensor, batch: Batch) -> Pooled:
        """Classify the attention-weighted mean of the embeddings [B, N, H]."""
        attention = self.attention(patches) + batch.bias[..., None]
        embedding = attention.mT.softmax(-1) @ patches
        output = (embedding * self.head.weight).sum(-1) + self.head.bias
        return Pooled(output, embedding, attention, patches)

    def evidence(self, pooled: Pooled) -> Tensor:
        """Each patch's own output [B, N, outputs]. Their attention-weighted mean is the bag's."""
        return self.head(pooled.patches)
