"""The ways to run a backbone, fastest first, and the check that picks the first one that is right."""

import copy
import logging
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from wsipipe.encoders.fusion import fold_batch_norm, fuse_for_cpu, is_convolutional
from wsipipe.recipes import Precision

log = logging.getLogger(__name__)

Forward = Callable[[Tensor], Tensor]

MIN_COSINE = 0.998


class Setting(NamedTuple):
    """One way to run a backbone."""

    dtype: torch.dtype
    compiled: bool = False

    def __str__(self) -> str:
        return str(self.dtype).removeprefix("torch.") + (", compiled" if self.compiled else "")


def candidate_settings(device: torch.device, precision: Precision, compiled: bool) -> list[Setting]:
    """Those worth trying on the device, fastest first."""
    dtypes = [torch.float32]
    if precision == "auto" and device.type == "cuda":
        # float16 is the more exact of the two, and bfloat16 cannot overflow.
        dtypes = [torch.float16, torch.bfloat16, *dtypes]
    elif precision == "auto" and torch.cpu._is_avx512_bf16_supported():
        dtypes = [torch.bfloat16, *dtypes]
    plain = [Setting(dtype) for dtype in dtypes]
    return [Setting(dtypes[0], compiled=True), *plain] if compiled else plain


def tuned_forward(reference: nn.Module, setting: Setting, example: Tensor) -> Forward:
    """A copy of the float32 network for batches like `example`."""
    network = fold_batch_norm(reference) if is_convolutional(reference) else copy.deepcopy(reference)
    if isinstance(network, torch.fx.GraphModule) and example.is_cpu and torch.backends.mkldnn.is_available():
        network = fuse_for_cpu(network, example, setting.dtype)
    for module in network.modules():
        # Cast once what autocast would cast at every call. Norms and residual streams stay float32.
        if isinstance(module, nn.Conv2d):
            module.to(setting.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        elif isinstance(module, nn.Linear):
            module.to(setting.dtype)
        elif hasattr(module, "fused_attn") and example.is_cpu and setting.dtype == torch.bfloat16:
            module.fused_attn = False  # type: ignore[assignment]  # there, plain products are three times as fast
    run = torch.compile(network, dynamic=False) if setting.compiled else network

    def forward(images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, setting.dtype, enabled=setting.dtype != torch.float32):
            return run(images)

    return forward


def lowest_cosine(found: Tensor, expected: Tensor) -> float:
    """NaN counts as the worst."""
    cosines = functional.cosine_similarity(found[: len(expected)].float(), expected.float())
    return float(cosines.nan_to_num(-1).min())


def first_faithful(
    reference: nn.Module, settings: list[Setting], images: Tensor, expected: Tensor
) -> tuple[Forward, str]:
    """`expected` holds the float32 features of the first few `images`."""
    for setting in settings:
        try:
            network = tuned_forward(reference, setting, images)
            cosine = lowest_cosine(network(images), expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # tracing and compiling fail in many ways, and the plain network still works
            log.warning("The encoder cannot run as %s (%s); stepping down.", setting, str(error).partition("\n")[0])
            continue
        if cosine >= MIN_COSINE:
            return network, str(setting)
        log.warning("As %s the encoder's cosine to float32 is %.4f; stepping down.", setting, cosine)
    return reference, "float32, untuned"
