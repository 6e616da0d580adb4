"""The default recipe's patch scorer: linear detectors, each for one way in which a patch can move the output."""

import math

import torch
from torch import Tensor, nn

from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.layers import Standardiser, blocks

SCALES = 2  # each direction has a detector for large findings and one for small
_SLACK = 256  # with far fewer features than this, a finding is much of a patch's length and must not be divided out


def scan(features: Tensor, weight: Tensor, standardiser: Standardiser) -> Tensor:
    """Score a stored bag [N, D] with detectors [K, D].

    A score is relative to the patch's length, or any patch unlike the training set would be a likely false alarm.
    """
    patches = (standardiser(block) for block in blocks(features))
    scores = [block @ weight.T / (block.norm(dim=1, keepdim=True).square() + _SLACK).sqrt() for block in patches]
    return torch.cat(scores) * math.sqrt(features.shape[1] + _SLACK)


def smooth_max(scores: Tensor, sharpness: float) -> Tensor:
    """Log-mean-exp, [N, K] to [K]: the mean at a low sharpness, the maximum at a high one."""
    return ((sharpness * scores).logsumexp(0) - math.log(len(scores))) / sharpness


class PatchScorer(nn.Module):
    """K detectors. It is fitted in closed form, so it has buffers and no parameters."""

    weight: Tensor  # [K, D], on standardised features; scores have about unit variance over the training patches
    directions: Tensor  # [K, outputs]
    trust: Tensor  # [K]: the weight of each detector in the output, 0 or more
    bias: Tensor  # [outputs]
    merit: Tensor  # the share of the training loss that it explains, from 0 to 1

    def __init__(self, width: int, directions: Tensor, hp: Hyperparameters) -> None:
        super().__init__()
        self.sharpness = hp.scorer_sharpness
        self.register_buffer("directions", directions.repeat(SCALES, 1))
        self.register_buffer("weight", torch.zeros(len(self.directions), width))
        self.register_buffer("trust", torch.zeros(len(self.directions)))
        self.register_buffer("bias", torch.zeros(directions.shape[1]))
        self.register_buffer("merit", torch.tensor(0.0))

    def to_output(self, scores: Tensor) -> Tensor:
        """[..., K] to [..., outputs]."""
        return (scores * self.trust) @ self.directions + self.bias

    def guide(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """From a bag's scores [N, K], the attention prior [N] and the scorer's verdict [outputs]."""
        # Scores have a known spread and trust does not, so the prior is scaled by how well the scorer did instead.
        strength = (scores * self.trust) @ self.directions * (self.merit / self.trust.sum().clamp(min=1e-6))
        prior = strength.logsumexp(1) if len(self.bias) > 1 else strength[:, 0].abs()
        return prior, self.to_output(smooth_max(scores, self.sharpness))
