"""What a device can compute in."""

from functools import cache

import torch

_FIRST_WITH_BFLOAT16 = (8, 0)


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether the device computes in it natively."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= _FIRST_WITH_BFLOAT16
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
