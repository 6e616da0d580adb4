"""The advice for a GPU that cannot be used."""

import warnings

import pytest
import torch

from wsipipe import WsipipeError
from wsipipe.resources import memory_allowance_bytes
from wsipipe.steps import devices

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


def pretend(monkeypatch, cuda="13.0", **answers):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    for name, answer in ({"is_available": True, "device_count": 1, "get_device_name": "Card"} | answers).items():
        monkeypatch.setattr(torch.cuda, name, answer if callable(answer) else lambda *_, answer=answer: answer)


@pytest.mark.parametrize(
    ("capability", "built", "advice"),
    [
        ((7, 0), CUDA_13, "whl/cu126.*CUDA=cu126"),
        ((6, 0), CUDA_13, "whl/cu126"),
        ((12, 0), ["sm_60", "sm_90"], "whl/cu130"),
        ((8, 9), CUDA_13, None),
        ((13, 0), [*CUDA_13, "compute_120"], None),
    ],
)
def test_a_card_without_kernels_is_told_which_build_has_them(monkeypatch, capability, built, advice):
    pretend(monkeypatch, get_device_capability=capability, get_arch_list=built)
    if advice is None:
        assert devices.find_devices(gpu=True) == [torch.device("cuda:0")]
        return
    with pytest.raises(WsipipeError, match=f"no kernels for Card.*{advice}"):
        devices.find_devices(gpu=True)


def test_an_old_driver_a_cpu_build_and_a_missing_gpu_are_told_apart(monkeypatch, tmp_path):
    def too_old():
        warnings.warn(
            "CUDA initialization: The NVIDIA driver on your system is too old (found version 12020).", stacklevel=1
        )
        return False

    monkeypatch.setattr(devices, "DRIVER_FILE", driver := tmp_path / "version")
    for cuda, is_available, advice in (
        ("13.0", too_old, "too old.*580.*cu126"),
        (None, False, "CPUs only"),
        ("13.0", False, "--gpus all"),
    ):
        pretend(monkeypatch, cuda, is_available=is_available)
        with pytest.raises(WsipipeError, match=advice):
            devices.find_devices(gpu=True)
    driver.write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  470.256.02  Thu May  2 14:37:44 UTC 2024")
    with pytest.raises(WsipipeError, match=r"driver \(470\) is too old.*580 or later; or leave"):
        devices.find_devices(gpu=True)


@pytest.mark.parametrize(
    "stated",
    [
        {"MEM_PER_NODE": "600"},
        {"MEM_PER_CPU": "150", "CPUS_PER_TASK": "4", "CPUS_ON_NODE": "8"},
        {"MEM_PER_CPU": "300", "CPUS_ON_NODE": "2"},
        {"MEM_PER_GPU": "300", "GPUS_ON_NODE": "2", "MEM_PER_NODE": "0"},
    ],
)
def test_slurms_memory_limit_is_read_from_the_environment(monkeypatch, stated):
    monkeypatch.setattr("os.environ", {f"SLURM_{name}": value for name, value in stated.items()})
    assert memory_allowance_bytes() == 600 * 2**20
