"""The linear tile scorer of the default recipe: one detector for each way in which a tile can move the output."""

import torch
from torch import Tensor, nn

from wsipipe.mil.layers import BLOCK_TILES, Standardiser


class TileScorer(nn.Module):
    directions: Tensor  # [K, outputs]
    trust: Tensor  # [K]: the weight of each detector in the output; 0 for one that is not used

    def __init__(self, width: int, directions: Tensor, sharpness: float) -> None:
        super().__init__()
        self.sharpness = sharpness
        self.weight = nn.Parameter(torch.zeros(len(directions), width))
        self.bias = nn.Parameter(torch.zeros(len(directions)))
        self.register_buffer("directions", directions)
        self.register_buffer("trust", torch.ones(len(directions)))

    def forward(self, standardised: Tensor) -> Tensor:
        return standardised @ self.weight.T + self.bias

    @torch.no_grad()
    def scan(self, features: Tensor, standardiser: Standardiser) -> Tensor:
        """Score a whole stored bag, [N, D] to [N, K], without making a standardised copy of it."""
        weight = self.weight * standardiser.scale
        blocks = features.split(BLOCK_TILES) if features.is_cpu else [features]
        return torch.cat([block.float() @ weight.T for block in blocks]) + (self.bias - weight @ standardiser.mean)

    def pool(self, scores: Tensor, log_weights: Tensor) -> Tensor:
        """A smooth maximum (log-mean-exp) of scores [..., N, K] whose tiles count exp(log_weights [..., N]) times."""
        return (self.sharpness * scores + log_weights.log_softmax(-1)[..., None]).logsumexp(-2) / self.sharpness

    def to_output(self, scores: Tensor) -> Tensor:
        """[..., K] to [..., outputs]."""
        return (scores * self.trust) @ self.directions

    def prior(self, scores: Tensor) -> Tensor:
        """The attention prior [N] of scores [N, K]: high where any trusted detector fires."""
        return (scores * self.trust).masked_fill(self.trust == 0, -torch.inf).logsumexp(-1)
