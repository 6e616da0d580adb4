"""What a device can compute in, and which of its kernels are used."""

from functools import cache

import torch

_FIRST_WITH_BFLOAT16 = (8, 0)


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether the device computes in it natively."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= _FIRST_WITH_BFLOAT16
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def use_prebuilt_kernels(device: torch.device) -> None:
    """Turn off, for this process, the GPU kernels that torch would compile at their first call.

    It sends every batched outer product, such as the gradient of attention pooling, to one that needs a C compiler.
    """
    if device.type == "cuda" and (overrides := getattr(torch.backends, "python_native", None)):  # torch 2.11 has none
        overrides.disable_dispatch_keys("CUDA")
