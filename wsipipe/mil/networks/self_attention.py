"""TransMIL's self-attention layer: exact, or by the Nyström approximation (Xiong et al., 2021)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from wsipipe.mil.layers import Dropout
from wsipipe.mil.options import TransmilOptions

_TAPS = 33


class Attended(NamedTuple):
    """What one layer makes of T tokens."""

    update: Tensor  # [B, T, H], to be added to the tokens
    class_attention: Tensor  # [B, T, heads]: the weights that the first token gives to all tokens
    values: Tensor  # [B, T, H]


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """Without cuDNN's attention, which builds a new plan for each length that it meets, and bags all differ."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return functional.scaled_dot_product_attention(query, key, value, bias)


def pseudo_inverse(matrices: Tensor, iterations: int = 6) -> Tensor:
    """An iterative Moore-Penrose inverse of square matrices [..., M, M]."""
    identity = torch.eye(matrices.shape[-1], device=matrices.device)
    inverse = matrices.mT / (matrices.abs().sum(-1).max() * matrices.abs().sum(-2).max())
    for _ in range(iterations):
        product = matrices @ inverse
        inverse = inverse @ (13 * identity - product @ (15 * identity - product @ (7 * identity - product))) / 4
    return inverse


def nystrom(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, landmarks: int, first: int = 0
) -> tuple[Tensor, Tensor]:
    """Approximate attention on [B, heads, T, width], where T is a multiple of `landmarks`.

    Also returns the weights [B, heads, 1, T] of token `first`.
    Fused attention never stores a [T, landmarks] matrix for each head, which would be most of a step's memory.
    """
    query_marks, key_marks = (part.unflatten(2, (landmarks, -1)).mean(3) for part in (query, key))
    from_marks = _attend(query_marks, key, value, bias)
    with torch.autocast(query.device.type, enabled=False):  # the iteration needs float32
        inverse = pseudo_inverse(_weights(query_marks.float(), key_marks.float()))
        summary = inverse @ from_marks.float()
    mixed = _attend(query, key_marks, summary.to(query.dtype))
    with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
        on_marks = _weights(query[:, :, first, None].float(), key_marks.float()) @ inverse
        heads = zip(*(part.split(1, 1) for part in (on_marks, query_marks, key)), strict=True)
        weights = [head @ _weights(marks.float(), keys.float(), bias) for head, marks, keys in heads]
    return mixed, torch.cat(weights, 1)


def _weights(query: Tensor, key: Tensor, bias: Tensor | float = 0) -> Tensor:
    return (query * query.shape[-1] ** -0.5 @ key.mT + bias).softmax(-1)


def _representatives(key: Tensor, value: Tensor, bias: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The class token and `count` patches that stand for all, so that attention takes time linear in the bag.

    They are evenly spaced in the weight that `bias` [B, 1, 1, T] gives, and share that weight equally.
    """
    of_patches = bias[:, 0, 0, 1:].float()
    marks = ((torch.arange(count, device=bias.device) + 0.5) / count).repeat(len(bias), 1)
    patches = torch.searchsorted(of_patches.softmax(1).cumsum(1), marks).clamp(max=of_patches.shape[1] - 1)
    tokens = functional.pad(patches + 1, (1, 0))[:, None, :, None]
    each = (of_patches.logsumexp(1, keepdim=True) - math.log(count)).expand(-1, count)
    return key.take_along_dim(tokens, 2), value.take_along_dim(tokens, 2), functional.pad(each, (1, 0))[:, None, None]


class SelfAttention(nn.Module):
    """Multi-head attention after a layer norm. The caller adds the update to the tokens."""

    def __init__(self, options: TransmilOptions) -> None:
        super().__init__()
        self.heads, self.landmarks = options.heads, options.landmarks
        self._attended_patches = options.attended_patches
        self.norm = nn.LayerNorm(options.hidden)
        self.query_key_value = nn.Linear(options.hidden, 3 * options.hidden, bias=False)
        self.output = nn.Sequential(nn.Linear(options.hidden, options.hidden), Dropout(0.1))
        if self.landmarks:  # makes up for the local detail that landmarks lose
            self.local = nn.Conv2d(
                options.heads, options.heads, (_TAPS, 1), padding=(_TAPS // 2, 0), groups=options.heads, bias=False
            )

    def forward(self, tokens: Tensor, bias: Tensor, class_token_only: bool = False) -> Attended:
        """Attend over tokens [B, T, H], with `bias` [B, T] on their logits."""
        # Zeros in front fill the landmarks' segments. Added here, they need no second copy of the three parts.
        padding = -tokens.shape[1] % self.landmarks if self.landmarks else 0
        parts = self.query_key_value(functional.pad(self.norm(tokens), (0, 0, padding, 0)))
        query, key, value = parts.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        bias = functional.pad(bias, (padding, 0))[:, None, None]
        wanted = slice(padding, padding + 1 if class_token_only else None)
        values = parts[:, padding:].chunk(3, -1)[2]
        if self.landmarks:
            mixed, weights = nystrom(query, key, value, bias, self.landmarks, first=padding)
            nearby = self._convolve(values[:, :_TAPS])[:, :1] if class_token_only else self._convolve(values)
            mixed = nearby.add_(mixed[:, :, wanted].transpose(1, 2).flatten(2))
        else:
            attended = (key, value, bias)
            if not class_token_only and 0 < self._attended_patches < tokens.shape[1] - 1:
                attended = _representatives(key, value, bias, self._attended_patches)
            mixed = _attend(query[:, :, wanted], *attended)
            mixed, weights = mixed.transpose(1, 2).flatten(2), _weights(query[:, :, :1], key, bias)
        return Attended(self.output(mixed), weights[:, :, 0, padding:].mT, values)

    def _convolve(self, values: Tensor) -> Tensor:
        """`self.local` along the tokens of values [B, T, H]. Laid out by heads, a CPU would make four copies."""
        kernel = self.local.weight.repeat_interleave(values.shape[2] // self.heads, 0)
        column = values.contiguous()[:, :, None].permute(0, 3, 1, 2)
        return functional.conv2d(column, kernel, padding=self.local.padding, groups=len(kernel))[..., 0].mT
