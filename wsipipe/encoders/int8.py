"""Eight-bit quantisation of a convolutional encoder, with PyTorch's own kernels."""

import copy
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from wsipipe.encoders.backbone import Preprocess

_CALIBRATION_PATCHES = 16
_GLASS = ((1, 243), (0.7, 255), (0.5, 235), (0.85, 243), (1, 255), (0.7, 235))  # share of a patch, and its grey
# Optical densities of haematoxylin, eosin and DAB in red, green and blue (Ruifrok and Johnston, 2001)
_STAINS = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])


def _calibration_patches(side_px: int) -> Tensor:
    """Drawn stain textures. Being fixed, they give every slide, shard and machine the same scales."""
    generator = torch.Generator().manual_seed(0)

    def field(knots: int) -> Tensor:
        noise = torch.randn(_CALIBRATION_PATCHES, 3, knots, knots, generator=generator)
        return functional.interpolate(noise, side_px, mode="bicubic")

    def per_patch(*highest: float) -> Tensor:
        return torch.rand(_CALIBRATION_PATCHES, 3, 1, 1, generator=generator) * torch.tensor(highest).view(3, 1, 1)

    structures = torch.sigmoid(5 * (field(24) + 0.6 * field(5) + 0.3 * field(56) - per_patch(1.8, 0.5, 3)))
    stain = (structures * (0.4 + per_patch(2, 1.2, 0.5)) * (1 + 0.2 * field(96))).clamp_min(0)
    patches = (245 * torch.exp(-stain.permute(0, 2, 3, 1) @ _STAINS)).to(torch.uint8)
    # Bare glass drives some channels further than any tissue does.
    for patch, (share, grey) in zip(patches, _GLASS, strict=False):
        patch[: round(share * side_px)] = grey
    return patches


def _stem(network: nn.Module) -> Iterator[str]:
    """The names of the layers before the second convolution."""
    convolutions = 0
    for name, module in network.named_modules():
        if (convolutions := convolutions + isinstance(module, nn.Conv2d)) > 1:
            return
        if not any(module.children()):
            yield name


def quantise(network: nn.Module, preprocess: Preprocess) -> nn.Module:
    """An int8 copy of the network for the CPU. Its first convolution stays in float32."""
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx

    images = preprocess(_calibration_patches(preprocess.input_px))
    has_vnni = torch.cpu._is_vnni_supported()  # without it, full-range products overflow
    config = quantization.QConfig(
        activation=quantization.MinMaxObserver.with_args(reduce_range=not has_vnni),
        weight=quantization.default_per_channel_weight_observer,
    )
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # notices about the interface's future
        mapping = quantization.QConfigMapping().set_global(config).set_object_type("mean", None)
        for name in _stem(network):  # rounding the pixels themselves would turn faint texture on glass into steps
            mapping.set_module_name(name, None)
        observed = quantize_fx.prepare_fx(copy.deepcopy(network), mapping, (images,))
        for batch in images.split(4):
            observed(batch)
        return quantize_fx.convert_fx(observed)
