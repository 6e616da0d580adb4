"""Inference: the one path from a whole bag to its output and maps."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wsipipe.mil.aggregators.base import Pooled
from wsipipe.mil.batch import Bag, collate
from wsipipe.mil.network import Network


class Explanation(NamedTuple):
    output: np.ndarray  # class logits [C], a regression's value [1], or a risk [1] (higher is worse)
    attention: np.ndarray  # [N]: the logit that pooling used
    evidence: np.ndarray  # [N, C or 1]: log-odds of each class, or the shift from the training mean, by one tile


@torch.inference_mode()
def predict(network: Network, features: Tensor) -> np.ndarray:
    """Return exactly `explain(network, features).output`, without the maps."""
    return _output(network, _pool(network, features.to(network.centre.device)))


@torch.inference_mode()
def explain(network: Network, features: Tensor) -> Explanation:
    """Score a whole bag [N, D], in float32 on the network's device."""
    features = features.to(network.centre.device)
    pooled = _pool(network, features)
    evidence = network.aggregator.evidence(pooled)[0]
    if network.scorer is not None:
        evidence = evidence + network.scorer.to_output(network.scorer.scan(features, network.standardiser))
    # Where each class has its own map, the predicted class's is the one that decided.
    attention = pooled.attention[0].expand(-1, network.outputs)[:, pooled.output[0].argmax()]
    evidence = _log_odds(evidence) if network.outputs > 1 else evidence * network.spread
    return Explanation(_output(network, pooled), attention.contiguous().cpu().numpy(), evidence.cpu().numpy())


def _pool(network: Network, features: Tensor) -> Pooled:
    return network.eval()(collate([Bag(features, *network.guide(features))]))


def _output(network: Network, pooled: Pooled) -> np.ndarray:
    return (network.centre + network.spread * pooled.output[0]).cpu().numpy()


def _log_odds(logits: Tensor) -> Tensor:
    """Each class against the mean of the others, so that equal logits give zero."""
    count = logits.shape[1]
    rivals = [torch.cat([logits[:, :c], logits[:, c + 1 :]], 1).logsumexp(1) for c in range(count)]
    return logits - torch.stack(rivals, 1) + float(np.log(count - 1))
