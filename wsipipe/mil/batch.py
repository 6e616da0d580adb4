"""Bags of different sizes, padded into one tensor."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class BagTensors(NamedTuple):
    """One bag, or a sample of its patches, as a network takes it."""

    patches: Tensor  # [N, width], from the network's reducer
    bias: Tensor  # [N], added to the attention logits


class Batch(NamedTuple):
    """B bags, padded to the largest. `sizes` are their own numbers of patches."""

    patches: Tensor  # [B, N, width]
    bias: Tensor  # [B, N], -inf on padding
    sizes: list[int]


def collate(bags: Sequence[BagTensors]) -> Batch:
    """Pad the bags into one batch."""
    patches, bias = [bag.patches for bag in bags], [bag.bias for bag in bags]
    return Batch(pad(patches, 0), pad(bias, -math.inf), list(map(len, patches)))


def unpadded(patches: Tensor, bias: Tensor) -> Batch:
    """A batch of bags [B, N, width] that are all of one size. A bag's biases [B, N] are shifted to weigh N in all."""
    bag_count, size, _ = patches.shape
    return Batch(patches, bias.log_softmax(1) + math.log(size), [size] * bag_count)


def pad(tensors: list[Tensor], value: float) -> Tensor:
    """Stack along a new first axis. A lone tensor is not copied."""
    if len(tensors) == 1:
        return tensors[0][None]
    return pad_sequence(tensors, batch_first=True, padding_value=value)


def hide_padding(values: Tensor, bias: Tensor, fill: float = -math.inf) -> Tensor:
    """Overwrite the padding of values [B, N, K]."""
    return values.masked_fill(bias.isneginf()[..., None], fill)
