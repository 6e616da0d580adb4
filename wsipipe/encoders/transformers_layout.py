"""Renames a DINOv2 checkpoint of the transformers library for timm's vision transformer."""

import math

import torch
from torch.nn import functional

from wsipipe.encoders.weights import State

_RENAMED = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "mlp.weights_in": "mlp.fc1",
    "mlp.weights_out": "mlp.fc2",
    "layernorm": "norm",
}


def to_timm_layout(state: State, input_px: int) -> State:
    """The same weights under timm's names, with positions for images of `input_px`."""
    renamed = {}
    for name, tensor in state.items():
        for old, new in _RENAMED.items():
            name = name.replace(old, new)
        renamed[name] = tensor
    renamed.pop("embeddings.mask_token", None)
    for query in [name for name in renamed if "attention.attention.query" in name]:
        parts = [renamed.pop(query.replace("query", part)) for part in ("query", "key", "value")]
        renamed[query.replace("attention.attention.query", "attn.qkv")] = torch.cat(parts)
    # Resized here, since timm would antialias the position grid and transformers does not.
    class_position, grid = renamed["pos_embed"][:, :1], renamed["pos_embed"][:, 1:]
    stored, wanted = math.isqrt(grid.shape[1]), input_px // renamed["patch_embed.proj.weight"].shape[-1]
    grid = functional.interpolate(grid.mT.unflatten(2, (stored, stored)).float(), (wanted, wanted), mode="bicubic")
    renamed["pos_embed"] = torch.cat([class_position, grid.flatten(2).mT], dim=1)
    return renamed
