"""Fused convolutions on a CPU, by the oneDNN operators that torch's own compiler emits.

torch does not document them, and has no other way to them short of compiling, which takes a minute. With them ResNet-50
is 1.15 times as fast in bfloat16 and 1.45 in float32. This is the only module that uses any, and `tuning` steps down to
plain torch if one fails or gives other features.
"""

from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from wsipipe.encoders.fusion import Chain, chains, replace_chains, values_of


class FusedConvolution(nn.Module):
    """Convolution, residual sum and ReLU as one call, on weights packed once."""

    def __init__(self, chain: Chain, input_shape: list[int], dtype: torch.dtype) -> None:
        super().__init__()
        convolution = chain.convolution
        self.geometry = (convolution.padding, convolution.stride, convolution.dilation, convolution.groups)
        weight = convolution.weight.to(dtype, memory_format=torch.channels_last)
        self.packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *self.geometry, input_shape)
        self.bias = None if convolution.bias is None else convolution.bias.detach().to(dtype)
        self.dtype, self.activation = dtype, "relu" if chain.has_relu else "none"

    def forward(self, images: Tensor, residual: Tensor | None = None) -> Tensor:
        """Convolve images [B, C, H, W], add `residual` if it is given, and activate."""
        convolve, images = torch.ops.mkldnn._convolution_pointwise, images.to(self.dtype)
        if residual is None:
            return convolve.default(images, self.packed, self.bias, *self.geometry, self.activation, [], "")
        operands = (images, residual.to(self.dtype), self.packed, self.bias)
        return convolve.binary(*operands, *self.geometry, "add", None, self.activation, [], "")


def batch_shapes(graph: fx.GraphModule, example: Tensor) -> dict[fx.Node, list[int]]:
    """Each node's shape for a batch like `example`."""
    return values_of(graph, example[:1], lambda value: [len(example), *value.shape[1:]])


def fuse_for_cpu(graph: fx.GraphModule, example: Tensor, dtype: torch.dtype) -> fx.GraphModule:
    """Replace the convolutions of a folded graph, in place. `example` has the shape of every later batch."""
    shapes = batch_shapes(graph, example)
    fused = [(chain, FusedConvolution(chain, shapes[chain.inputs[0]], dtype)) for chain in chains(graph, shapes)]
    return replace_chains(graph, list(fused))


class Steps(NamedTuple):
    """Bytes stand for `scale * (byte - zero)`, and go up to `top`."""

    scale: float
    zero: int
    top: int

    @classmethod
    def spanning(cls, low: float, high: float) -> "Steps":
        """Those that cover a range, and zero."""
        capabilities = torch.cpu.get_capabilities()
        top = 255 if capabilities.get("avx512_vnni") or capabilities.get("avx_vnni") else 127  # or products overflow
        scale = max(max(high, 0) - min(low, 0), 1e-6) / top
        return cls(scale, round(-min(low, 0) / scale), top)

    def as_bytes(self, values: Tensor) -> Tensor:
        """Values that are bytes already stay as they are."""
        if values.dtype == torch.uint8:
            return values
        return (values / self.scale).add_(self.zero + 0.5).clamp_(0, self.top).to(torch.uint8)


class Int8Convolution(nn.Module):
    """As FusedConvolution, in 8 bits. Without `output` steps, it gives float32."""

    def __init__(self, chain: Chain, input_shape: list[int], inputs: list[Steps], output: Steps | None) -> None:
        super().__init__()
        convolution, self.inputs, self.output = chain.convolution, inputs, output
        self.geometry = (convolution.stride, convolution.padding, convolution.dilation, convolution.groups)
        scales = (convolution.weight.abs().amax((1, 2, 3)) / 127).clamp(min=1e-12)
        weight = (convolution.weight / scales.view(-1, 1, 1, 1)).round().to(torch.int8)
        packed = torch.ops.onednn.qconv_prepack(weight, scales, *inputs[0][:2], *self.geometry, input_shape)
        self.weights, self.bias = (packed, scales, torch.zeros_like(scales, dtype=torch.int64)), convolution.bias
        self.activation = "relu" if chain.has_relu else "none"

    def forward(self, images: Tensor, residual: Tensor | None = None) -> Tensor:
        """Inputs may be bytes or float32."""
        convolve, first = torch.ops.onednn.qconv2d_pointwise, self.inputs[0]
        operands = (first.as_bytes(images), first.scale, first.zero, *self.weights)
        result = (self.output.scale, self.output.zero, None) if self.output else (1.0, 0, torch.float32)
        if residual is None:
            found = convolve.default(*operands, self.bias, *self.geometry, *result, self.activation, [], "")
        else:  # the sum is written over the residual, which must have the result's type
            steps = self.inputs[1]
            if self.output:
                total, units = steps.as_bytes(residual).clone(), steps[:2]
            else:
                is_bytes = residual.dtype == torch.uint8
                total, units = (residual.float() - steps.zero) * steps.scale if is_bytes else residual.clone(), (1.0, 0)
            summing: tuple[object, ...] = (*units, "sum", 1.0, self.activation, [], "")
            found = convolve.binary(*operands, total, self.bias, *self.geometry, *result, *summing)
        return found.clamp_(max=self.output.top) if self.output and self.output.top < 255 else found
