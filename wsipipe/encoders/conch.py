"""CONCH's image tower (Lu et al., 2024): a vision transformer, pooled by one learnt query."""

import timm
import torch
from torch import Tensor, nn

from wsipipe.encoders.checkpoints import State

_WIDTH, _HEADS = 512, 8


class _QueryPooling(nn.Module):
    def __init__(self, token_width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(1, _WIDTH))
        self.ln_q, self.ln_k = nn.LayerNorm(_WIDTH), nn.LayerNorm(token_width)
        self.attn = nn.MultiheadAttention(_WIDTH, _HEADS, kdim=token_width, vdim=token_width, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        keys, queries = self.ln_k(tokens), self.ln_q(self.query).expand(len(tokens), -1, -1)
        return self.attn(queries, keys, keys, need_weights=False)[0][:, 0]


class ConchTower(nn.Module):
    """Layers have the checkpoint's names. It stops before the projection for text, which MIL does not need."""

    def __init__(self, timm_name: str, **timm_arguments: int) -> None:
        super().__init__()
        self.trunk = timm.create_model(timm_name, num_classes=0, **timm_arguments)  # type: ignore[arg-type]
        self.attn_pool_contrast = _QueryPooling(self.trunk.num_features)  # type: ignore[arg-type]
        self.ln_contrast = nn.LayerNorm(_WIDTH)

    def load(self, state: State) -> None:
        """Take its own weights, and leave those for captions."""
        own = {name: state[name] for name in self.state_dict()}
        grid = self.trunk.patch_embed.grid_size  # type: ignore[union-attr]
        own["trunk.pos_embed"] = timm.layers.resample_abs_pos_embed(
            own["trunk.pos_embed"], grid, interpolation="bilinear", antialias=False
        )
        self.load_state_dict(own)

    def forward(self, images: Tensor) -> Tensor:
        """Features [B, 512] of normalised images [B, 3, S, S]."""
        tokens = self.trunk.forward_features(images)  # type: ignore[operator]
        return self.ln_contrast(self.attn_pool_contrast(tokens))
