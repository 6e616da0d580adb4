"""What every kind of encoder is reduced to: its preprocessing, and a frozen network that gives features."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from wsipipe.recipes import EncoderRecipe


class Preprocess(nn.Module):
    """uint8 patches [B, H, W, 3] -> normalised float32 [B, 3, S, S], channels last."""

    gain: Tensor
    offset: Tensor

    def __init__(self, recipe: EncoderRecipe, config: dict[str, Any]) -> None:
        super().__init__()
        self.input_px: int = recipe.input_px or config["input_size"][-1]
        self.resize_px, self.interpolation = recipe.resize_px or self.input_px, recipe.interpolation
        mean, std = torch.tensor(recipe.mean or config["mean"]), torch.tensor(recipe.std or config["std"])
        # A whole image row long, since broadcasting over three channels does not vectorise.
        self.register_buffer("gain", (1 / (255 * std)).repeat(self.input_px))
        self.register_buffer("offset", (-mean / std).repeat(self.input_px))

    def forward(self, patches: Tensor) -> Tensor:
        """Resize, crop and normalise uint8 patches [B, H, W, 3]."""
        images = patches.permute(0, 3, 1, 2)
        if images.shape[-2:] != (self.resize_px, self.resize_px):
            images = images.float() if images.is_cuda else images  # only the CPU resizes bytes
            images = functional.interpolate(images, self.resize_px, mode=self.interpolation, antialias=True)
            images = images.clamp_(0, 255) if self.interpolation == "bicubic" else images
        crop = slice(margin := (self.resize_px - self.input_px) // 2, margin + self.input_px)
        rows = images[..., crop, crop].permute(0, 2, 3, 1).flatten(2).float()
        return torch.addcmul(self.offset, rows, self.gain).unflatten(2, (-1, 3)).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class Backbone:
    """An encoder's two stages, in float32 on the CPU."""

    name: str
    preprocess: Preprocess
    network: nn.Module
    # It also covers any config files
    weights_digest: str
    # The commit of published weights
    revision: str = ""

    def plain_images(self, patches: Iterable[np.ndarray]) -> Tensor:
        """[B, 3, S, S] of B uint8 patches [H, W, 3], in the layout that any network takes."""
        return torch.cat([self.preprocess(torch.tensor(patch[None])) for patch in patches]).contiguous()

    @torch.no_grad()
    def plain_features(self, patches: Iterable[np.ndarray]) -> Tensor:
        """[B, D] of B uint8 patches [H, W, 3], on the host and with nothing tuned."""
        images = self.plain_images(patches)
        return self.network(images).reshape(len(images), -1)  # `squeeze` also drops a batch of one
