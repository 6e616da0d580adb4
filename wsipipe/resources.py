"""How much of the machine this process may use, and a bounded way to keep it busy."""

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")


def _cgroup_values(*names: str) -> Iterator[list[str]]:
    """Yield the named files' words for this process's control group and each group above it."""
    lines = _OWN_CGROUP.read_text().splitlines() if _OWN_CGROUP.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            files = [_CGROUP_ROOT / controllers / folder / name for name in names]
            if all(os.access(file, os.R_OK) for file in files):
                yield [word for file in files for word in file.read_text().split()]


def cpu_allowance() -> int:
    """Cores granted by the scheduler's affinity mask, the container's quota and Slurm."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    # joblib.cpu_count reads only the top control group, and would add 0.05 s to a rerun of 0.2 s.
    for quota_us, period_us in (*_cgroup_values("cpu.max"), *_cgroup_values("cpu.cfs_quota_us", "cpu.cfs_period_us")):
        if quota_us.isdigit():
            limits.append(math.ceil(int(quota_us) / int(period_us)))
    if slurm := _slurm_number("CPUS_PER_TASK"):
        limits.append(slurm)
    return max(1, min(limits))


def memory_allowance_bytes() -> int:
    """Physical memory, or the container's or job's limit where that is lower."""
    limits = (*_cgroup_values("memory.max"), *_cgroup_values("memory.limit_in_bytes"))
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for (limit,) in limits if limit.isdigit()), *_slurm_memory_bytes()])


def memory_budget_bytes(memory_gb: float | None) -> int:
    """--memory-gb, or half of what the job may use."""
    return int(memory_gb * 1e9) if memory_gb else memory_allowance_bytes() // 2


def _slurm_number(*names: str) -> int:
    """The first that is set. Sizes are in MiB, and 0 is no limit."""
    values = (os.environ.get(f"SLURM_{name}", "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), 0)


def _slurm_memory_bytes() -> list[int]:
    """A cluster without control groups states the limit only here, and kills a job that passes it."""
    limits_mib = (
        _slurm_number("MEM_PER_NODE"),
        _slurm_number("MEM_PER_CPU") * (_slurm_number("CPUS_PER_TASK", "CPUS_ON_NODE") or 1),
        _slurm_number("MEM_PER_GPU") * (_slurm_number("GPUS_ON_NODE") or 1),
    )
    return [limit * 2**20 for limit in limits_mib if limit]


def run_ahead(items: Iterable[T], depth: int) -> Iterator[T]:
    """Yield `items` in order while drawing `depth` further ones, so that lazily submitted work overlaps."""
    drawn: deque[T] = deque()
    for item in items:
        drawn.append(item)
        if len(drawn) > depth:
            yield drawn.popleft()
    while drawn:
        yield drawn.popleft()
