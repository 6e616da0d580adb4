"""Eight-bit quantisation of a convolutional encoder."""

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from wsipipe.encoders.backbone import Preprocess
from wsipipe.encoders.fusion import Chain, chains, fold_batch_norm, replace_chains, values_of
from wsipipe.encoders.onednn import FusedConvolution, Int8Convolution, Steps, batch_shapes

_CALIBRATION_PATCHES = 16
_GLASS = ((1, 243), (0.7, 255), (0.5, 235), (0.85, 243), (1, 255), (0.7, 235))  # share of a patch, and its grey
# Optical densities of haematoxylin, eosin and DAB in red, green and blue (Ruifrok and Johnston, 2001)
_STAINS = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])


def drawn_patches(side_px: int) -> Tensor:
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


def quantise(network: nn.Module, preprocess: Preprocess, example: Tensor) -> nn.Module:
    """An int8 copy of the network for the CPU, for batches like `example`."""
    graph = fold_batch_norm(network)
    shapes, calibration = batch_shapes(graph, example), preprocess(drawn_patches(preprocess.input_px))
    ranges = [values_of(graph, batch, torch.aminmax) for batch in calibration.split(4)]

    def steps(node: fx.Node) -> Steps:
        lows, highs = zip(*(found[node] for found in ranges), strict=True)
        return Steps.spanning(float(min(lows)), float(max(highs)))

    # Rounding the pixels themselves would turn faint texture on glass into steps.
    stem, *others = chains(graph, shapes)
    replacements: list[tuple[Chain, nn.Module]] = [
        (stem, FusedConvolution(stem, shapes[stem.inputs[0]], torch.float32))
    ]
    take_bytes = {node for chain in others for node in chain.nodes}
    for chain in others:
        last = chain.nodes[-1]
        output = steps(last) if take_bytes.issuperset(last.users) else None
        layer = Int8Convolution(chain, shapes[chain.inputs[0]], list(map(steps, chain.inputs)), output)
        replacements.append((chain, layer))
    return replace_chains(graph, replacements)
