"""Which devices a command runs on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from wsipipe.errors import WsipipeError
from wsipipe.resources import cpu_allowance


def find_devices(gpu: bool) -> list[torch.device]:
    """Every visible GPU, or else the CPU. Asking for a GPU where there is none is an error."""
    if not gpu:
        return [torch.device("cpu")]
    if not torch.cuda.is_available():
        raise WsipipeError(
            "--gpu was given, but PyTorch sees no GPU. In Docker add `--gpus all`, under Apptainer `--nv`, and on a "
            "cluster ask for a GPU; or leave --gpu out to use the CPU."
        )
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


@contextmanager
def torch_threads(threads: int | None) -> Iterator[None]:
    """torch sizes its pool by the machine, which in a container can be far more than the job may use."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or min(before, cpu_allowance()))
    try:
        yield
    finally:
        torch.set_num_threads(before)
