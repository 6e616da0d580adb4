"""Random numbers and sums that repeat. The caller's generators and flags are left alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_WARN, _RAISE = 1, 2  # what torch does about an operation that has no deterministic kernel


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators, and give the caller's back afterwards."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else [], device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def deterministic_kernels(device: torch.device, *, strict: bool) -> Iterator[None]:
    """Have a GPU add in a fixed order, as a CPU does anyway. Attention's gradient repeats only when `strict`."""
    if device.type != "cuda":
        yield
        return
    memory: Any = torch.utils.deterministic
    cudnn, callers_mode = torch.backends.cudnn, torch.get_deterministic_debug_mode()
    callers_flags = cudnn.benchmark, memory.fill_uninitialized_memory
    # `use_deterministic_algorithms` would also import the compiler, which is slow.
    torch.set_deterministic_debug_mode(max(callers_mode, _RAISE if strict else _WARN))
    cudnn.benchmark = memory.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(callers_mode)
        cudnn.benchmark, memory.fill_uninitialized_memory = callers_flags
