"""A cohort's bags, held in memory as far as a budget allows."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from wsipipe.errors import WsipipeError
from wsipipe.mil.config import Hyperparameters, resolve
from wsipipe.mil.layers import mean_patch
from wsipipe.mil.memory import release_freed_memory, working_bytes
from wsipipe.mil.unusual import Atypical, atypical_rows
from wsipipe.resources import run_ahead

_GPU_SHARE = 0.6


class BagReader(Protocol):
    """Where a `BagStore` gets its bags from."""

    @property
    def sizes(self) -> Sequence[int]:
        """The number of patches in each bag."""

    @property
    def width(self) -> int:
        """The number of features of a patch."""

    def read(self, index: int, rows: np.ndarray | None = None) -> np.ndarray:
        """Return [n, width] in float16 or float32: the whole bag, or `rows`, which ascend."""


class ArrayReader:
    """Bags that are already arrays of [patches, width]."""

    def __init__(self, bags: Sequence[np.ndarray]) -> None:
        self._bags = bags
        self.sizes = [len(bag) for bag in bags]
        self.width = bags[0].shape[1]

    def read(self, index: int, rows: np.ndarray | None = None) -> np.ndarray:
        """The bag [N, width], or its `rows`."""
        return self._bags[index] if rows is None else self._bags[index][rows]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting for the GPU, which needs pinned memory."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")


class BagStore:
    """Keeps bags as they are first read: on the GPU, then in host memory, until each is full.

    Nothing is evicted, since an epoch visits every bag once and no bag is likelier than another to come next.
    The budget is for host memory. It covers the kept bags and the work of a fit, but not Python and its libraries.
    """

    def __init__(
        self,
        reader: BagReader,
        memory_budget_bytes: int,
        device: torch.device | str = "cpu",
        hp: Hyperparameters | None = None,
    ) -> None:
        self.sizes, self.width, self.device = list(reader.sizes), reader.width, torch.device(device)
        self._reader = reader
        # Each bag's number in the reader, by which it is also kept
        self._numbers: Sequence[int] = range(len(self.sizes))
        self._kept: dict[int, Tensor] = {}
        self._means: dict[int, Tensor] = {}
        self._atypical: dict[int, Atypical] = {}
        working = working_bytes(self.sizes, self.width, hp or resolve("abmil"))
        self._room = {torch.device("cpu"): memory_budget_bytes - working}
        if self.device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(self.device)
            self._room = {self.device: int(free * _GPU_SHARE) - working, **self._room}

    def subset(self, indices: Sequence[int]) -> "BagStore":
        """These bags, numbered from 0. What either store has read or worked out, the other need not."""
        subset = copy.copy(self)
        subset.sizes = [self.sizes[index] for index in indices]
        subset._numbers = [self._numbers[index] for index in indices]
        return subset

    def read(self, index: int, rows: Tensor | None = None) -> Tensor:
        """Return a bag, or its ascending `rows`, on the device and in the stored precision."""
        number = self._numbers[index]
        bag = self._kept.get(number)
        if bag is None:
            if rows is not None and not self._would_fit(index):
                return to_device(torch.from_numpy(self._reader.read(number, rows.cpu().numpy())), self.device)
            bag = self._keep(number, torch.from_numpy(self._reader.read(number)))
        if rows is not None:
            bag = bag.index_select(0, to_device(rows, bag.device))
        return to_device(bag, self.device)

    def fill(self, threads: int) -> None:
        """Read as many bags as can be kept, several at a time: one thread leaves a disk and the other cores idle."""
        with ThreadPoolExecutor(threads) as pool:
            absent = (index for index, number in enumerate(self._numbers) if number not in self._kept)
            wanted = (self._numbers[index] for index in itertools.takewhile(self._would_fit, absent))
            readings = ((number, pool.submit(self._reader.read, number)) for number in wanted)
            for number, reading in run_ahead(readings, threads):
                self._keep(number, torch.from_numpy(reading.result()))

    def _would_fit(self, index: int) -> bool:
        return self.sizes[index] * self.width * torch.float32.itemsize <= max(self._room.values())

    def _mean(self, index: int) -> Tensor:
        if (number := self._numbers[index]) not in self._means:
            self._means[number] = mean_patch(self.read(index))
        return self._means[number]

    def means(self, indices: Iterable[int] | None = None) -> np.ndarray:
        """The mean patches [bags, width] of these bags, or of all."""
        wanted = range(len(self.sizes)) if indices is None else indices
        means = np.array([self._mean(index).cpu().numpy() for index in wanted]).reshape(-1, self.width)
        if not np.isfinite(means).all():
            raise WsipipeError("The features of a slide are not finite. Check them for NaN or infinity.")
        return means

    def atypical_rows(self, index: int) -> Atypical:
        """The rows of a bag's least typical patches. They depend on no label, so all folds share one read."""
        if (number := self._numbers[index]) not in self._atypical:
            bag = self.read(index)
            self._means[number], self._atypical[number] = mean_patch(bag), atypical_rows(bag)
        return self._atypical[number]

    def _keep(self, number: int, bag: Tensor) -> Tensor:
        for place, room in self._room.items():
            if bag.nbytes <= room:
                self._room[place] -= bag.nbytes
                self._kept[number] = bag.to(place)
                return self._kept[number]
        release_freed_memory()
        return bag
