"""A backbone on one device, which several threads feed with uint8 patches."""

import copy
import itertools
import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from wsipipe.encoders.backbone import Backbone
from wsipipe.encoders.fusion import is_convolutional
from wsipipe.encoders.int8 import quantise
from wsipipe.encoders.tuning import Forward, candidate_settings, first_faithful, lowest_cosine
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.recipes import Precision

log = logging.getLogger(__name__)

T = TypeVar("T")

# On a CPU a batch's activations should fit the cache. On a GPU this is halved until it fits the memory.
_BATCH_SIZES = {"cpu": 4, "cuda": 256}
_CHECKED_PATCHES = 16
_MIN_INT8_COSINE = 0.98
_COMPILE_REPAID_S = 600


class Engine:
    """Call `tune` once, and then `encode` from any thread. It halves its batch when memory runs out."""

    def __init__(self, backbone: Backbone, device: torch.device, precision: Precision, batch_size: int | None) -> None:
        if precision == "int8" and (device.type != "cpu" or not is_convolutional(backbone.network)):
            raise UsageError(
                "--precision int8 is for convolutional encoders with batch norm, on the CPU. Leave it out."
            )
        self.device, self._precision, self._name = device, precision, backbone.name
        self.batch_size = batch_size or _BATCH_SIZES[device.type]
        self._preprocess = copy.deepcopy(backbone.preprocess).to(device)
        self._reference = backbone.network if device.type == "cpu" else copy.deepcopy(backbone.network).to(device)
        self._forward: Forward = self._reference
        self.setting, self.is_tuned = "float32, untuned", False
        self._thread = threading.local()

    @torch.no_grad()
    def tune(self, sample: list[np.ndarray], patch_count: int, compile_model: bool | None) -> None:
        """Choose the fastest setting whose features on `sample`, a batch of real patches, match float32."""
        self._within_memory(lambda: self._tune(self._prepare(sample), patch_count, compile_model))
        torch.get_device_module(self.device).synchronize(self.device)
        self.is_tuned = True

    def _tune(self, images: Tensor, patch_count: int, compile_model: bool | None) -> None:
        batch = self._padded(images[: self.batch_size])
        expected = self._reference(batch[:_CHECKED_PATCHES])
        if self._precision == "int8":
            self._forward, self.setting = quantise(self._reference, self._preprocess), "int8"
            if (cosine := lowest_cosine(self._forward(batch), expected)) < _MIN_INT8_COSINE:
                raise WsipipeError(f"As int8, {self._name}'s cosine to float32 is {cosine:.3f}. Leave --precision out.")
            return

        def choose(compiled: bool) -> None:
            settings = candidate_settings(self.device, self._precision, compiled)
            self._forward, self.setting = first_faithful(self._reference, settings, batch, expected)

        choose(bool(compile_model))
        if compile_model is None and batch.is_cuda:
            started_s = time.perf_counter()
            self._forward(batch).cpu()
            if (time.perf_counter() - started_s) * patch_count / len(batch) > _COMPILE_REPAID_S:
                choose(True)

    @torch.no_grad()
    def encode(self, pieces: list[np.ndarray]) -> np.ndarray:
        """Patches [n, side, side, 3] of any sides -> float16 [sum of n, D]. Rows that overflow stay non-finite."""
        accelerator = torch.get_device_module(self.device)
        if not hasattr(self._thread, "stream"):
            # A stream for each thread lets one thread's copies overlap another's compute.
            self._thread.stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        with accelerator.stream(self._thread.stream):
            return self._within_memory(lambda: self._encode(self._prepare(pieces)))

    def _encode(self, images: Tensor) -> np.ndarray:
        batches = images.split(self.batch_size)
        features = torch.cat([self._forward(self._padded(batch))[: len(batch)] for batch in batches])
        stored = features.half().cpu().numpy()
        for row in np.flatnonzero(~np.isfinite(stored).all(axis=1)).tolist():
            stored[row] = self._reference(images[row : row + 1]).half().cpu().numpy()[0]
        return stored

    def _prepare(self, pieces: list[np.ndarray]) -> Tensor:
        prepared = []
        for shape, group in itertools.groupby(pieces, key=lambda piece: piece.shape[1:]):
            alike = list(group)
            # torch recycles a pinned buffer only once the copy that reads it has finished.
            staged = torch.empty(sum(map(len, alike)), *shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
            np.concatenate(alike, out=staged.numpy())
            prepared.append(self._preprocess(staged.to(self.device, non_blocking=True)))
        return torch.cat(prepared) if len(prepared) > 1 else prepared[0]

    def _padded(self, images: Tensor) -> Tensor:
        """Every batch has one shape, so that kernels are chosen and compiled once."""
        if missing := max(0, self.batch_size - len(images)):
            images = torch.cat([images, images[-1:].expand(missing, -1, -1, -1)])
        return images.contiguous(memory_format=torch.channels_last)

    def _within_memory(self, work: Callable[[], T]) -> T:
        while True:
            tried = self.batch_size
            try:
                return work()
            except torch.OutOfMemoryError as error:
                if tried == 1:
                    raise WsipipeError(
                        f"{self._name} does not fit on {self.device}, even one patch at a time. "
                        "Free the device, or choose a smaller encoder."
                    ) from error
            self.batch_size = min(self.batch_size, tried // 2)
            log.warning("%s ran out of memory; the batch size is now %d.", self.device, self.batch_size)
            torch.cuda.empty_cache()
