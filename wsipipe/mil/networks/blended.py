"""Scores with the models of training versions 1 and 2, whose output blends a network with linear patch scorers."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from wsipipe.mil.config import from_blended
from wsipipe.mil.networks.network import Answer, Network
from wsipipe.settings import AggregatorClass

_LENGTH_SLACK = 256


class BlendedNetwork(Network):
    """A present-day network with the stored one's weights, and the scorers beside it. It cannot be trained."""

    def __init__(
        self, stored: Mapping[str, Any], feature_count: int, outputs: int, custom: AggregatorClass | None
    ) -> None:
        hp = from_blended(stored)
        super().__init__(hp, feature_count, outputs, custom=custom)
        self._centring, self._sharpness = stored["bag_centring"], stored["scorer_sharpness"]
        self._has_scorer, self._is_transmil = stored["scorer"], hp.aggregator == "transmil"
        self._blend = torch.nn.ParameterDict()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Migrate the stored weights. The damping of components was linear, so it goes into the projection."""
        state = {name.replace("standardiser.", "reducer."): tensor for name, tensor in state_dict.items()}
        components, damping, gain = (state.pop(f"conditioner.{name}") for name in ("components", "damping", "gain"))
        if len(components):
            weight = state["projection.0.weight"]
            state["projection.0.weight"] = gain * (weight - weight @ components.T * damping @ components)
        state["centre"] = state["centre"].expand(self.outputs)
        beside = ["stretch", "share", *(name for name in state if name.startswith("scorer."))]
        loaded = super().load_state_dict({name: state[name] for name in state.keys() - beside}, strict, assign)
        self._blend.update({name.removeprefix("scorer."): state[name] for name in beside})
        return loaded

    def answer(self, features: Tensor) -> Answer:
        """Score a whole bag [N, D] of stored features, in float32."""
        blend, patches = self._blend, self.reducer(features)
        centred = patches - self._centring * patches.mean(0)
        if not self._has_scorer:
            own = self.answer_inputs(centred, patches.new_zeros(len(patches)))
            return Answer(blend["stretch"] * own.output, own.attention, lambda: blend["stretch"] * own.evidence())

        lengths = ((patches.square().sum(1, keepdim=True) + _LENGTH_SLACK) / (patches.shape[1] + _LENGTH_SLACK)).sqrt()
        scores = patches @ blend["weight"].T / lengths
        to_output = blend["trust"][:, None] * blend["directions"]
        strength = scores @ to_output * (blend["merit"] / blend["trust"].sum().clamp(min=1e-6))
        prior = strength.logsumexp(1) if self.outputs > 1 else strength[:, 0].abs()
        own = self.answer_inputs(centred, prior.log_softmax(0) if self._is_transmil else prior)
        smooth_maximum = ((self._sharpness * scores).logsumexp(0) - math.log(len(scores))) / self._sharpness

        def blended(of_scorer: Tensor, of_network: Tensor) -> Tensor:
            return (of_scorer @ to_output + blend["bias"]).lerp(blend["stretch"] * of_network, blend["share"])

        return Answer(blended(smooth_maximum, own.output), own.attention, lambda: blended(scores, own.evidence()))
