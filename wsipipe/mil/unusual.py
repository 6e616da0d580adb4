"""Finds a bag's least typical patches, without a label. A small lesion is likely to be among them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from wsipipe.hardware import has_bfloat16
from wsipipe.mil.layers import project

UNUSUAL_PATCHES = 32
_SAMPLE_PATCHES, _TYPICAL_PATCHES = 512, 64
_SKETCH_WIDTH = 128
_WIDE_PATCHES, _WIDE_SHARE = 1200, 1 / 8  # whichever is more


class Atypical(NamedTuple):
    """Ascending rows of a bag, on the host."""

    few: Tensor  # unlike a random sample, and unlike each other
    wide: Tensor  # unlike that sample. A finding that is too rare for any sample to hold is sought only here


def atypical_rows(features: Tensor) -> Atypical:
    """Of features [N, D]."""
    size, width = features.shape
    if size <= UNUSUAL_PATCHES:
        return Atypical(torch.arange(size), torch.arange(size))
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randperm(size, generator=generator)[:_SAMPLE_PATCHES].to(features.device)
    sample = features[drawn].float()
    mean, scale = sample.mean(0), 1 / (sample.std(0, correction=0) + 1e-6)
    if width > 2 * _SKETCH_WIDTH:  # random directions keep the angles between patches, and cost far less
        sketch = scale[:, None] * torch.randn(width, _SKETCH_WIDTH, generator=generator).to(features.device)
        sketch = sketch.to(torch.bfloat16 if has_bfloat16(features.device) else torch.float32)
        patches = project(features, mean, sketch).float()
    else:
        patches = (features - mean) * scale
    directions = functional.normalize(patches)
    typical = directions[drawn[: min(_TYPICAL_PATCHES, size // 2)]]
    likeness, rows = (directions @ typical.T).amax(1), []
    wide = likeness.argsort()[: max(_WIDE_PATCHES, int(_WIDE_SHARE * size))]
    for _ in range(UNUSUAL_PATCHES):
        rows.append(likeness.argmin(0, keepdim=True))
        likeness = torch.maximum(likeness, directions @ directions[rows[-1]][0])
    return Atypical(torch.cat(rows).unique().cpu(), wide.sort().values.cpu())
