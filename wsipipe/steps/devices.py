"""Which devices a command runs on."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from wsipipe.errors import WsipipeError
from wsipipe.hardware import use_prebuilt_kernels
from wsipipe.resources import cpu_allowance

DRIVER_FILE = Path("/proc/driver/nvidia/version")
_LAST_WITH_CUDA_12 = "torch==2.14.1 torchvision==0.29.1"
_LEAST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
_LAST_CAPABILITY_OF_CUDA_12 = (9, 0)


def _another_build(cuda: str) -> str:
    index = f"https://download.pytorch.org/whl/{cuda}"
    return (
        f"run `pip install --force-reinstall {_LAST_WITH_CUDA_12} --index-url {index}`, "
        f"or build the image with `--build-arg CUDA={cuda}`"
    )


def _driver_version() -> int | None:
    stated = re.search(r"\s(\d{3,})\.\d+", DRIVER_FILE.read_text()) if DRIVER_FILE.exists() else None
    return int(stated[1]) if stated else None


def _why_no_gpu(warned: str) -> str:
    if not torch.version.cuda:
        return f"this PyTorch is built for CPUs only. To use a GPU, {_another_build('cu126')}"
    driver, needed = _driver_version(), _LEAST_DRIVERS.get(int(torch.version.cuda.partition(".")[0]), 0)
    if "too old" in warned or (driver and driver < needed):
        problem = (
            f"the NVIDIA driver{f' ({driver})' if driver else ''} is too old for PyTorch's CUDA {torch.version.cuda}"
        )
        has_older_build = needed > _LEAST_DRIVERS[12] <= (driver or needed)
        return f"{problem}. Have it updated to {needed} or later" + (
            f", or {_another_build('cu126')}" * has_older_build
        )
    return (
        f"PyTorch sees no GPU{f' ({warned})' if warned else ''}. In Docker add `--gpus all`, under Apptainer `--nv`, "
        "and on a cluster ask for a GPU"
    )


def _require_kernels(device: torch.device) -> None:
    """A kernel runs on later GPUs of its generation, and PTX on any later one."""
    capability, built = torch.cuda.get_device_capability(device), torch.cuda.get_arch_list()
    targets = [
        (found[1], divmod(int(found[2]), 10)) for name in built if (found := re.match(r"(sm|compute)_(\d+)", name))
    ]
    if not targets or any(
        own <= capability and (kind == "compute" or own[0] == capability[0]) for kind, own in targets
    ):
        return
    cuda = "cu126" if capability <= _LAST_CAPABILITY_OF_CUDA_12 else "cu130"
    raise WsipipeError(
        f"This PyTorch has no kernels for {torch.cuda.get_device_name(device)} ({device}, compute capability "
        f"{capability[0]}.{capability[1]}), only for {', '.join(built)}. To use it, {_another_build(cuda)}."
    )


def find_devices(gpu: bool) -> list[torch.device]:
    """Every visible GPU, or else the CPU. Asking for a GPU where none can be used is an error that says why."""
    if not gpu:
        return [torch.device("cpu")]
    with warnings.catch_warnings(record=True) as caught:  # torch only warns of the cause
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            warned = str(caught[0].message).partition(". ")[0] if caught else ""
            raise WsipipeError(f"--gpu was given, but {_why_no_gpu(warned)}; or leave --gpu out to use the CPU.")
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        for device in devices:
            _require_kernels(device)
            use_prebuilt_kernels(device)
    return devices


@contextmanager
def torch_threads(threads: int | None) -> Iterator[None]:
    """torch sizes its pool by the machine, which in a container can be far more than the job may use."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or min(before, cpu_allowance()))
    try:
        yield
    finally:
        torch.set_num_threads(before)
