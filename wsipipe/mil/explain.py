"""Inference: the one path from a whole bag to its output and maps."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wsipipe.mil.batch import BagTensors, collate
from wsipipe.mil.layers import mean_patch
from wsipipe.mil.networks.aggregator import Pooled
from wsipipe.mil.networks.network import Network
from wsipipe.mil.networks.scorer import scan


class Explanation(NamedTuple):
    """One network's uncalibrated answer for a bag of N patches."""

    output: np.ndarray  # class logits [C], a regression's value [1], or a risk [1] (higher is worse)
    attention: np.ndarray  # [N]: the logit that pooling used
    evidence: np.ndarray  # [N, C or 1]: log-odds of each class, or the shift from the training mean, by one patch


@torch.inference_mode()
def predict(network: Network, features: Tensor) -> np.ndarray:
    """Return exactly `explain(network, features).output`, without the maps."""
    return _run(network, features)[0]


@torch.inference_mode()
def explain(network: Network, features: Tensor) -> Explanation:
    """Score a whole bag [N, D], in float32 on the network's device."""
    output, pooled, scores = _run(network, features)
    evidence = network.stretch * network.aggregator.evidence(pooled)[0]
    if network.scorer is not None and scores is not None:
        evidence = network.scorer.to_output(scores).lerp(evidence, network.share)
    evidence = _log_odds(evidence) if network.outputs > 1 else evidence * network.spread
    maps = pooled.attention[0].expand(-1, network.outputs) if network.aggregator.has_attention else evidence
    # Where each class has its own map, the predicted class's is the one that decided.
    attention = maps[:, output.argmax()]
    return Explanation(output, attention.contiguous().cpu().numpy(), evidence.cpu().numpy())


def _run(network: Network, features: Tensor) -> tuple[np.ndarray, Pooled, Tensor | None]:
    """Return the output, the network's workings and the scorer's patch scores."""
    features = features.to(network.centre.device)
    if network.scorer is None:
        scores, prior, verdict = None, network.centre.new_zeros(len(features)), network.centre.new_zeros(1)
    else:
        scores = scan(features, network.scorer.weight, network.standardiser)
        prior, verdict = network.scorer.guide(scores)
    pooled = network.eval()(collate([BagTensors(features, prior, mean_patch(features))]))
    output = network.centre + network.spread * verdict.lerp(network.stretch * pooled.output[0], network.share)
    return output.cpu().numpy(), pooled, scores


def _log_odds(logits: Tensor) -> Tensor:
    """Each class against the mean of the others, so that equal logits give zero."""
    count = logits.shape[1]
    rivals = [torch.cat([logits[:, :c], logits[:, c + 1 :]], 1).logsumexp(1) for c in range(count)]
    return logits - torch.stack(rivals, 1) + float(np.log(count - 1))
