"""TransMIL's self-attention layer: exact, or by the Nyström approximation (Xiong et al., 2021)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.layers import Dropout

_TAPS = 33


class Attended(NamedTuple):
    update: Tensor  # [B, T, H], to be added to the tokens
    class_attention: Tensor  # [B, T, heads]: the weights that the first token gives to all tokens
    values: Tensor  # [B, T, H]


def pseudo_inverse(matrices: Tensor, iterations: int = 6) -> Tensor:
    identity = torch.eye(matrices.shape[-1], device=matrices.device)
    inverse = matrices.mT / (matrices.abs().sum(-1).max() * matrices.abs().sum(-2).max())
    for _ in range(iterations):
        product = matrices @ inverse
        inverse = inverse @ (13 * identity - product @ (15 * identity - product @ (7 * identity - product))) / 4
    return inverse


def nystrom(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, landmarks: int) -> tuple[Tensor, Tensor]:
    """Approximate attention on [B, heads, T, width]. Also return the first token's weights [B, heads, 1, T]."""
    padding = -query.shape[2] % landmarks
    query, key, value = (functional.pad(part, (0, 0, padding, 0)) for part in (query, key, value))
    query = query * query.shape[-1] ** -0.5
    query_marks, key_marks = (part.unflatten(2, (landmarks, -1)).mean(3) for part in (query, key))
    to_marks = (query @ key_marks.mT).softmax(-1)[:, :, padding:]
    from_marks = (query_marks @ key.mT + functional.pad(bias, (padding, 0))).softmax(-1)
    with torch.autocast(query.device.type, enabled=False):  # the iteration needs float32
        inverse = pseudo_inverse((query_marks.float() @ key_marks.float().mT).softmax(-1))
        weights = to_marks[:, :, :1].float() @ inverse @ from_marks
        summary = inverse @ (from_marks @ value.float())
    return to_marks @ summary, weights[..., padding:]


class SelfAttention(nn.Module):
    def __init__(self, hp: Hyperparameters) -> None:
        super().__init__()
        self.heads, self.landmarks = hp.heads, hp.landmarks
        self.norm = nn.LayerNorm(hp.hidden)
        self.query_key_value = nn.Linear(hp.hidden, 3 * hp.hidden, bias=False)
        self.output = nn.Sequential(nn.Linear(hp.hidden, hp.hidden), Dropout(0.1))
        if self.landmarks:  # makes up for the local detail that landmarks lose
            self.local = nn.Conv2d(hp.heads, hp.heads, (_TAPS, 1), padding=(_TAPS // 2, 0), groups=hp.heads, bias=False)

    def forward(self, tokens: Tensor, bias: Tensor, class_token_only: bool = False) -> Attended:
        parts = self.query_key_value(self.norm(tokens))
        query, key, value = parts.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        bias = bias[:, None, None]
        wanted = slice(1 if class_token_only else None)
        if self.landmarks:
            mixed, weights = nystrom(query, key, value, bias, self.landmarks)
            mixed = (mixed + self.local(value))[:, :, wanted]
        else:
            mixed = functional.scaled_dot_product_attention(query[:, :, wanted], key, value, bias)
            weights = (query[:, :, :1] @ key.mT * key.shape[-1] ** -0.5 + bias).softmax(-1)
        return Attended(self.output(mixed.transpose(1, 2).flatten(2)), weights[:, :, 0].mT, parts.chunk(3, -1)[2])
