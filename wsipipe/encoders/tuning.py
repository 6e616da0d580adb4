"""The ways to run a backbone, fastest first, and how each is built."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from wsipipe.encoders.fusion import fold_batch_norm, is_convolutional
from wsipipe.encoders.onednn import fuse_for_cpu
from wsipipe.hardware import has_bfloat16
from wsipipe.recipes import Precision

MIN_COSINE = 0.998
_FEWEST_BLOCKS = 4


class Setting(NamedTuple):
    """One way to run a backbone. A convolutional one is faster once it is `rewritten`."""

    dtype: torch.dtype
    rewritten: bool
    # Faster, but a network that calls `view` on its feature maps cannot take it
    channels_last: bool

    def __str__(self) -> str:
        return str(self.dtype).removeprefix("torch.")


PLAIN = Setting(torch.float32, rewritten=False, channels_last=False)


def candidate_settings(network: nn.Module, device: torch.device, precision: Precision) -> list[Setting]:
    """Those worth trying on the device, fastest first. The last is PLAIN: the network as it is."""
    # float16 is the more exact of the two, and bfloat16 cannot overflow.
    halves = [torch.float16] * (device.type == "cuda") + [torch.bfloat16] * has_bfloat16(device)
    dtypes = [*(halves if precision == "auto" else []), torch.float32]
    ways = [(True, True)] * is_convolutional(network) + [(False, True), (False, False)]
    return [Setting(dtype, rewritten, channels_last) for dtype in dtypes for rewritten, channels_last in ways]


def _loose_tensors(network: nn.Module) -> list[Tensor]:
    """Its buffers, and what its layers hold without registering it, as oneDNN's and some users' do."""
    held = (value for module in network.modules() for value in vars(module).values())
    return [*network.buffers(), *(value for value in held if isinstance(value, Tensor))]


def _copy_with(network: nn.Module, tensors: dict[int, Any]) -> nn.Module:
    """A copy that has these tensors, by the id of those that they replace. No weight is copied on the way."""
    return copy.deepcopy(network, dict(tensors))


def tuned_copy(reference: nn.Module, setting: Setting, example: Tensor) -> nn.Module:
    """The host's float32 network for batches like `example`. Each weight is cast before it goes to their device."""
    network: Any = fold_batch_norm(reference) if setting.rewritten else reference
    if setting.rewritten and example.is_cpu:
        network = fuse_for_cpu(network, example, setting.dtype)
    moved = {id(tensor): tensor.to(example.device) for tensor in _loose_tensors(network)}
    for module in network.modules():
        # Cast once what autocast would cast at every call. Norms and residual streams stay float32.
        is_cast = isinstance(module, nn.Conv2d | nn.Linear)
        for weight in module.parameters(recurse=False):
            is_reordered = setting.channels_last and is_cast and weight.ndim == 4
            layout = torch.channels_last if is_reordered else torch.preserve_format
            cast = weight.to(setting.dtype if is_cast else weight.dtype, memory_format=layout)
            moved[id(weight)] = nn.Parameter(cast.to(example.device), requires_grad=False)
    network = _copy_with(network, moved)
    if example.is_cpu and setting.dtype == torch.bfloat16:
        _attend_by_plain_products(network)
    return network


def _attend_by_plain_products(network: nn.Module) -> None:
    """In bfloat16 on a CPU, they are three times as fast as fused attention."""
    module: Any
    for module in network.modules():
        if hasattr(module, "fused_attn"):  # timm
            module.fused_attn = False
        elif hasattr(module, "set_attn_implementation"):  # transformers
            module.set_attn_implementation("eager")


def _repeated_blocks(network: nn.Module) -> list[nn.Module]:
    """A transformer's layers, if they are all alike and hold most of the weights."""

    def shapes(module: nn.Module) -> tuple[torch.Size, ...]:
        return tuple(weight.shape for weight in module.parameters())

    for module in network.modules():
        blocks = list(module.children())
        are_alike = len(blocks) >= _FEWEST_BLOCKS and len({(type(block), shapes(block)) for block in blocks}) == 1
        if are_alike and 2 * len(shapes(module)) > len(shapes(network)):
            return blocks
    return []


def compiled_twin(network: nn.Module) -> nn.Module:
    """A network on the same weights that compiles at its first call. Of repeated blocks, only one need be compiled."""
    twin = _copy_with(network, {id(tensor): tensor for tensor in (*network.parameters(), *_loose_tensors(network))})
    if not (blocks := _repeated_blocks(twin)):
        return torch.compile(twin, dynamic=False)  # type: ignore[return-value]
    for block in blocks:
        block.compile(dynamic=False)
    return twin


def lowest_cosine(found: Tensor, expected: Tensor) -> float:
    """Over the first rows, which both have. NaN counts as the worst."""
    cosines = functional.cosine_similarity(found[: len(expected)].float().cpu(), expected[: len(found)].float())
    return float(cosines.nan_to_num(-1).min())
