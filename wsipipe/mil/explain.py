"""Inference: the one path from a whole bag to its output and maps."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wsipipe.mil.networks.network import Answer, Network
from wsipipe.mil.seeding import deterministic_kernels


class Explanation(NamedTuple):
    """One network's uncalibrated answer for a bag of N patches."""

    output: np.ndarray  # class logits [C], a regression's value [1], or a risk [1] (higher is worse)
    attention: np.ndarray  # [N]: the logit that pooling used
    evidence: np.ndarray  # [N, C or 1]: log-odds of each class, or the shift from the training mean, by one patch


@torch.inference_mode()
def predict(network: Network, features: Tensor) -> np.ndarray:
    """Return exactly `explain(network, features).output`, without the maps."""
    return _in_target_units(network, _answer(network, features).output).cpu().numpy()


@torch.inference_mode()
def explain(network: Network, features: Tensor) -> Explanation:
    """Score a whole bag [N, D], in float32 on the network's device."""
    answer = _answer(network, features)
    output, own_outputs = _in_target_units(network, answer.output), answer.evidence()
    evidence = (
        _log_odds(_in_target_units(network, own_outputs)) if network.outputs > 1 else own_outputs * network.spread
    )
    maps = answer.attention.expand(-1, network.outputs) if network.aggregator.has_attention else evidence
    # Where each class has its own map, the predicted class's is the one that decided.
    attention = maps[:, int(output.argmax())].contiguous()
    return Explanation(output.cpu().numpy(), attention.cpu().numpy(), evidence.cpu().numpy())


def _answer(network: Network, features: Tensor) -> Answer:
    device = network.centre.device
    with deterministic_kernels(device, strict=False):  # TransMIL picks its patches by a cumulative sum
        return network.answer(features.to(device))


def _in_target_units(network: Network, outputs: Tensor) -> Tensor:
    return network.centre + network.spread * outputs


def _log_odds(logits: Tensor) -> Tensor:
    """Each class against the mean of the others, so that equal logits give zero."""
    count = logits.shape[1]
    rivals = [torch.cat([logits[:, :c], logits[:, c + 1 :]], 1).logsumexp(1) for c in range(count)]
    return logits - torch.stack(rivals, 1) + float(np.log(count - 1))
