"""The first layer of every network, which is fitted in closed form: standardisation and principal components."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from wsipipe.errors import WsipipeError
from wsipipe.mil.layers import blocks, mean_patch, project
from wsipipe.mil.options import InputOptions


class Components(NamedTuple):
    """The principal components of standardised patches, the strongest first."""

    axes: Tensor  # [D, count]
    variances: Tensor  # [count]


class Reducer(nn.Module):
    """Standardises stored features [N, D] and, with `components`, projects them on that many principal components."""

    mean: Tensor
    scale: Tensor
    axes: Tensor | None  # [D, width], on standardised features

    def __init__(self, options: InputOptions, feature_count: int) -> None:
        super().__init__()
        self._standardises, self.width = options.standardise, min(options.components or feature_count, feature_count)
        self.register_buffer("mean", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(feature_count))
        self.register_buffer("axes", torch.eye(feature_count, self.width) if options.components else None)

    def fit(self, sample: Tensor) -> Components | None:
        """Fit it to training patches [N, D]. Return all components, of which the kept have a mean variance of 1."""
        mean = mean_patch(sample)
        if not mean.isfinite().all():
            raise WsipipeError("The features of a training slide are not finite. Check them for NaN or infinity.")
        if self._standardises:
            squares = torch.stack([(block - mean).square_().sum(0) for block in blocks(sample)])
            deviation = (squares.sum(0) / len(sample)).sqrt()
            # A feature that is constant in training, up to rounding, would otherwise explode on a new slide.
            is_constant = deviation <= 1e-5 * mean.abs() + 1e-3 * deviation.median()
            self.mean, self.scale = mean, torch.where(is_constant, 0, 1 / deviation)
        if self.axes is None:
            return None
        moments = mean.new_zeros(len(mean), len(mean))
        for block in blocks(sample):
            standardised = (block - self.mean).mul_(self.scale)
            moments.addmm_(standardised.T, standardised)
        variances, axes = (part.flip(-1) for part in torch.linalg.eigh(moments / len(sample)))
        unit = variances[: self.width].mean().clamp(min=1e-12)
        components = Components(axes / unit.sqrt(), variances.clamp(min=0) / unit)
        # Adam takes steps of one size on every input, which would favour the weak components. A rotation mixes them.
        rotation = torch.linalg.qr(torch.randn(self.width, self.width, device=mean.device)).Q
        self.axes = components.axes[:, : self.width] @ rotation
        return components

    def forward(self, features: Tensor, axes: Tensor | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
        """A new tensor in `dtype`: the features along `axes` [D, count], or else along its own if it has any."""
        axes = self.axes if axes is None else axes
        if axes is None:
            return (features - self.mean).mul_(self.scale).to(dtype)
        return project(features, self.mean, (self.scale[:, None] * axes).to(dtype))
