"""Renames a vision transformer's weights, as transformers or DINOv2's training saves them, for timm."""

import math
import re
from typing import Any

import torch
from torch.nn import functional

from wsipipe.encoders.checkpoints import State

# To DINOv2's own names, which timm converts
_FROM_TRANSFORMERS = {
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.": "",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "mlp.weights_in": "mlp.w12",
    "mlp.weights_out": "mlp.w3",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layernorm": "norm",
}
_CHUNKED_BLOCK = re.compile(r"^blocks\.\d+\.(?=\d+\.)")


def _renamed(name: str) -> str:
    for old, new in _FROM_TRANSFORMERS.items():
        name = name.replace(old, new)
    return name


def timm_name_of(name: str, *, from_transformers: bool) -> str:
    """Good enough to recognise most of a network's weights."""
    return _renamed(name) if from_transformers else _CHUNKED_BLOCK.sub("blocks.", name)


def from_transformers(state: State, input_px: int) -> State:
    """The weights of a ViTModel or a Dinov2Model, with positions for images of `input_px`."""
    renamed = {_renamed(name): tensor for name, tensor in state.items() if not name.startswith("pooler.")}
    for query in [name for name in renamed if "attention.attention.query" in name]:
        parts = [renamed.pop(query.replace("query", part)) for part in ("query", "key", "value")]
        renamed[query.replace("attention.attention.query", "attn.qkv")] = torch.cat(parts)
    # Resized here, since timm would antialias the position grid and transformers does not.
    class_position, grid = renamed["pos_embed"][:, :1], renamed["pos_embed"][:, 1:]
    stored, wanted = math.isqrt(grid.shape[1]), input_px // renamed["patch_embed.proj.weight"].shape[-1]
    grid = functional.interpolate(grid.mT.unflatten(2, (stored, stored)).float(), (wanted, wanted), mode="bicubic")
    renamed["pos_embed"] = torch.cat([class_position, grid.flatten(2).mT], dim=1)
    return renamed


def from_dinov2(state: State) -> State:
    """Training groups the blocks in chunks, so that they can be sharded."""
    return {timm_name_of(name, from_transformers=False): tensor for name, tensor in state.items()}


def dinov2_arguments(state: State) -> dict[str, Any]:
    """What DINOv2's weights show of their network, which its training's settings may have changed from timm's."""
    patch_px, arguments = state["patch_embed.proj.weight"].shape[-1], dict[str, Any]()
    arguments |= {"patch_size": patch_px, "img_size": patch_px * math.isqrt(state["pos_embed"].shape[1] - 1)}
    if "blocks.0.ls1.gamma" in state:
        arguments["init_values"] = 1e-5
    if "register_tokens" in state:
        arguments |= {"reg_tokens": state["register_tokens"].shape[1], "no_embed_class": True}
    if (gated := state.get("blocks.0.mlp.w12.weight")) is not None:
        ratio = (len(gated) + 0.5) / gated.shape[1]  # timm rounds the width down
        arguments |= {"mlp_layer": "SwiGLUPacked", "act_layer": "silu", "mlp_ratio": ratio}
    return arguments
