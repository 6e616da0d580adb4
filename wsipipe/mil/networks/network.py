"""The whole network: a reducer, detectors that guide attention, a projection and an aggregator."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wsipipe.mil.batch import BagTensors, Batch, collate
from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.layers import Dropout
from wsipipe.mil.networks.abmil import ABMIL
from wsipipe.mil.networks.aggregator import Aggregator, Pooled
from wsipipe.mil.networks.baselines import MaxPooling, MeanPooling
from wsipipe.mil.networks.clam import CLAM
from wsipipe.mil.networks.custom import CustomAggregator
from wsipipe.mil.networks.detectors import Detectors
from wsipipe.mil.networks.dsmil import DSMIL
from wsipipe.mil.networks.linear import LinearModel
from wsipipe.mil.networks.reducer import Reducer
from wsipipe.mil.networks.transmil import TransMIL
from wsipipe.mil.networks.unshared import build_unshared
from wsipipe.mil.options import NetworkOptions, SampledOptions
from wsipipe.settings import AggregatorClass

# Each takes its options and the number of outputs.
AGGREGATORS: dict[str, Callable[[Any, int], Aggregator]] = {
    "abmil": ABMIL,
    "transmil": TransMIL,
    "dsmil": DSMIL,
    "clam": CLAM,
    "mean": MeanPooling,
    "max": MaxPooling,
}

# Builds a module from patches [N, width] to embeddings [N, hidden].
Projection = Callable[[], nn.Module]

_SMALL_SCALE = 0.3
_EXAMPLE_PATCHES = 8


class Answer(NamedTuple):
    """What a network makes of a whole bag, in the units that it was trained in."""

    output: Tensor  # [outputs]
    attention: Tensor  # [N, maps]
    evidence: Callable[[], Tensor]  # gives [N, outputs], which only maps need


class Network(nn.Module):
    """From stored features to an output. In the target's units that is `centre + spread * output`.

    It starts untrained, and a fitted one's `state_dict()` restores it completely.
    """

    centre: Tensor  # [outputs]
    spread: Tensor

    def __init__(
        self,
        hp: Hyperparameters,
        feature_count: int,
        outputs: int,
        projection: Projection | None = None,
        custom: AggregatorClass | None = None,
    ) -> None:
        super().__init__()
        sampling = hp.training if isinstance(hp.training, SampledOptions) else None
        self.outputs, self._has_equal_lengths = outputs, hp.inputs.equal_lengths
        self._training_size = sampling.sampled_tiles if sampling else None
        self.reducer = Reducer(hp.inputs, feature_count)
        width = self.reducer.width
        self.detectors = Detectors(feature_count, width) if hp.has_detectors else None
        self.projection: nn.Module = nn.Identity()
        self.aggregator: Aggregator
        if options := hp.network:
            first_layer = nn.Sequential(
                nn.Linear(width, options.hidden), nn.ReLU(inplace=True), Dropout(options.dropout)
            )
            self.projection = build_unshared(projection, (_EXAMPLE_PATCHES, width)) if projection else first_layer
            self.aggregator = AGGREGATORS[hp.aggregator](options, outputs)
            self._initialise(options)
        else:
            self.aggregator = CustomAggregator(width, outputs, custom) if custom else LinearModel(width, outputs)
        self.register_buffer("centre", torch.zeros(outputs))
        self.register_buffer("spread", torch.tensor(1.0))

    @property
    def axes(self) -> Tensor | None:
        """[D, width + K]: the components and then the detectors' filters, so that one product gives both."""
        if self.reducer.axes is None or self.detectors is None:
            return self.reducer.axes
        return torch.cat([self.reducer.axes, self.detectors.filters], 1)

    def heads(self) -> list[nn.Linear]:
        """The aggregator's layers that give outputs."""
        return [layer for name, layer in self.aggregator.named_children() if name.endswith("head")]  # type: ignore[misc]

    @torch.no_grad()
    def _initialise(self, options: NetworkOptions) -> None:
        if options.initialisation == "xavier":
            for layer in self.modules():
                if isinstance(layer, nn.Linear):
                    nn.init.xavier_normal_(layer.weight)
                    if layer.bias is not None:
                        layer.bias.zero_()
        elif options.initialisation == "small":  # a short run must not spend its steps on unlearning a random answer
            next(self.projection.parameters()).mul_(_SMALL_SCALE)
            for head in self.heads():
                head.weight.zero_()
                head.bias.zero_()

    def forward(self, batch: Batch) -> Pooled:
        """The aggregator's answer for a batch of reduced patches."""
        patches = batch.patches.flatten(0, 1)
        if self._has_equal_lengths:
            patches = nn.functional.rms_norm(patches, patches.shape[1:], eps=1e-6)
        embeddings = self.projection(patches)
        return self.aggregator(embeddings.unflatten(0, batch.bias.shape), batch)

    def answer(self, features: Tensor) -> Answer:
        """Score a whole bag [N, D] of stored features, in float32."""
        patches = self.reducer(features, self.axes)
        bias = self.detectors.prior(patches) if self.detectors else patches.new_zeros(len(patches))
        if self._training_size:
            # Training drew patches in proportion to exp(prior). Weighted so, the bag counts as one such sample.
            bias = bias.log_softmax(0) + math.log(self._training_size)
        return self.answer_inputs(patches[:, : self.reducer.width], bias)

    def answer_inputs(self, patches: Tensor, bias: Tensor) -> Answer:
        """As `answer`, for reduced patches [N, width] and a bias [N] on their attention logits."""
        pooled = self.eval()(collate([BagTensors(patches, bias)]))
        return Answer(pooled.output[0], pooled.attention[0], lambda: self.aggregator.evidence(pooled)[0])
