"""Builds a frozen timm backbone with its preprocessing and pooling."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from wsipipe.encoders.transformers_layout import to_timm_layout
from wsipipe.encoders.weights import State, fetch_weights, read_weights, weights_digest
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.recipes import EncoderRecipe


def _class_and_mean(network: Any, images: Tensor) -> Tensor:
    tokens = network.forward_features(images).float()
    return torch.cat([tokens[:, 0], tokens[:, network.num_prefix_tokens :].mean(1)], dim=1)


_POOLINGS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "model": lambda network, images: network(images),
    "spatial_mean": lambda network, images: network(images)[-1].mean((2, 3), dtype=torch.float32),
    "class": lambda network, images: network.forward_features(images)[:, 0],
    "class_and_mean": _class_and_mean,
}


class PooledNetwork(nn.Module):
    """Normalised images [B, 3, S, S] -> features [B, D]."""

    def __init__(self, network: nn.Module, pooling: str) -> None:
        super().__init__()
        self.network, self.pooling = network, pooling

    def forward(self, images: Tensor) -> Tensor:
        """Features [B, D] of normalised images [B, 3, S, S]."""
        return _POOLINGS[self.pooling](self.network, images)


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
    weights_digest: str


def require_known(recipe: EncoderRecipe) -> None:
    """Raise UsageError unless timm can build the recipe's network."""
    source, name = timm.models.parse_model_name(recipe.timm_name)
    if source is None and not (name in timm.list_pretrained() if "." in name else timm.is_model(name)):
        raise UsageError(f"{recipe.name!r} is neither listed by `wsipipe encoders` nor the name of a timm model.")


def _head_weights(timm_name: str) -> set[str]:
    with torch.device("meta"):
        with_head, without = (timm.create_model(timm_name, num_classes=count).state_dict() for count in (1, 0))
    return with_head.keys() - without.keys()


def create_model(recipe: EncoderRecipe, state: State | None) -> Any:
    """The recipe's timm model, loaded strictly from `state`, or with random weights."""
    arguments = dict(recipe.timm_arguments)
    if "mlp_layer" in arguments:
        arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
    if state is not None:
        if recipe.weights_layout == "transformers":
            state = to_timm_layout(state, arguments["img_size"])
        # If timm had a classifier to drop, it would also let missing weights pass, and leave them random.
        head = _head_weights(recipe.timm_name)
        headless = {name: tensor for name, tensor in state.items() if name not in head}
        overlay = {"source": "timm", "state_dict": headless, "custom_load": False, "num_classes": 0, "label_offset": 0}
        arguments |= {"pretrained": True, "pretrained_cfg_overlay": overlay}
    return timm.create_model(recipe.timm_name, num_classes=0, **arguments).eval().requires_grad_(False)


def load_backbone(recipe: EncoderRecipe, weights: Path | None) -> Backbone:
    """Build the encoder from a file of weights, or else from its published ones."""
    require_known(recipe)
    weights = weights or fetch_weights(recipe)
    state = read_weights(weights)
    digest = weights_digest(state)
    try:
        network = create_model(recipe, state)
    except (RuntimeError, KeyError) as error:
        raise WsipipeError(
            f"{weights} does not fit the encoder {recipe.name}: {' '.join(str(error).split())[:300]}. "
            "Check --encoder and --weights."
        ) from error
    preprocess = Preprocess(recipe, timm.data.resolve_data_config(model=network))
    return Backbone(recipe.name, preprocess, PooledNetwork(network, recipe.pooling).eval(), digest)
