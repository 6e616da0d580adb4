"""Bags of different sizes, padded into one tensor."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class BagTensors(NamedTuple):
    """One bag, or a sample of its patches, as a network takes it."""

    features: Tensor  # [N, D], as stored
    bias: Tensor  # [N], added to the attention logits: the scorer's prior and the sampling correction
    mean: Tensor  # [D]: of the whole bag, before any patch was masked or left out


class Batch(NamedTuple):
    """B bags, padded to the largest. `sizes` are their own numbers of patches."""

    features: Tensor  # [B, N, D]
    bias: Tensor  # [B, N], -inf on padding
    means: Tensor  # [B, D]
    sizes: list[int]


def collate(bags: Sequence[BagTensors]) -> Batch:
    """Pad the bags into one batch."""
    features, bias, means = (list(part) for part in zip(*bags, strict=True))
    return Batch(pad(features, 0), pad(bias, -math.inf), torch.stack(means), [len(bag) for bag in features])


def pad(tensors: list[Tensor], value: float) -> Tensor:
    """Stack along a new first axis. A lone tensor is not copied."""
    if len(tensors) == 1:
        return tensors[0][None]
    if len({tensor.dtype for tensor in tensors}) > 1:
        tensors = [tensor.float() for tensor in tensors]
    return pad_sequence(tensors, batch_first=True, padding_value=value)


def hide_padding(values: Tensor, bias: Tensor, fill: float = -math.inf) -> Tensor:
    """Overwrite the padding of values [B, N, K]."""
    return values.masked_fill(bias.isneginf()[..., None], fill)
