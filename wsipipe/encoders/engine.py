"""A backbone on one device, which several threads feed with uint8 patches."""

import copy
import itertools
import logging
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from wsipipe.encoders.backbone import Backbone
from wsipipe.encoders.fusion import is_convolutional
from wsipipe.encoders.int8 import quantise
from wsipipe.encoders.tuning import MIN_COSINE, Setting, candidate_settings, compiled_twin, lowest_cosine, tuned_copy
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.recipes import Precision

log = logging.getLogger(__name__)

T = TypeVar("T")

# On a CPU a batch's activations should fit the cache. On a GPU this is halved until it fits the memory.
_BATCH_SIZES = {"cpu": 4, "cuda": 256}
_STREAMS_PER_GPU = 2  # so that one copies while the other computes
_MIN_INT8_COSINE = 0.98
_COMPILE_REPAID_S = 600
# Each GPU needs versions of its own of a compiled function, and past torch's limit of 8 it would run uncompiled.
_COMPILED_VERSIONS = 256


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


class Engine:
    """Call `tune` once, and then `encode` from any thread. It halves its batch when memory runs out.

    The device holds the weights once, in the precision that is used. The float32 network stays on the host.
    """

    def __init__(self, backbone: Backbone, device: torch.device, precision: Precision, batch_size: int | None) -> None:
        if precision == "int8" and (device.type != "cpu" or not is_convolutional(backbone.network)):
            raise UsageError(
                "--precision int8 is for convolutional encoders with batch norm, on the CPU. Leave it out."
            )
        self.device, self._precision, self.backbone = device, precision, backbone
        self.batch_size = batch_size or _BATCH_SIZES[device.type]
        self._accelerator = torch.get_device_module(device)
        # Each stream has memory of its own, so there are no more than the threads that use them.
        self.streams = [torch.cuda.Stream(device) for _ in range(_STREAMS_PER_GPU * (device.type == "cuda"))]
        self._preprocess = copy.deepcopy(backbone.preprocess).to(device)
        self._setting = Setting(torch.float32, rewritten=False)
        self._network: nn.Module | None = None
        self._compiled: nn.Module | None = None
        self.is_tuned = False

    @property
    def setting(self) -> str:
        """Such as "float16, compiled"."""
        precision = "int8" if self._precision == "int8" else str(self._setting)
        return precision + ("" if self._compiled is None else ", compiled")

    def bind_thread(self, stream: "torch.cuda.Stream | None" = None) -> None:
        """Give this thread one core and this device. Left on the first GPU, it would take memory there too."""
        torch.set_num_threads(1)
        self._accelerator.set_device(self.device)
        if stream is not None:
            torch.cuda.set_stream(stream)

    @torch.no_grad()
    def tune(self, sample: list[np.ndarray], expected: Tensor, patch_count: int, compile_model: bool | None) -> None:
        """Choose the fastest setting that matches `expected`, the plain features of the first patches of `sample`."""
        self._within_memory(lambda: self._choose_setting(self.batch_of(sample), expected))
        if self._within_memory(lambda: self._should_compile(self.batch_of(sample), patch_count, compile_model)):
            self._compile(self.batch_of(sample), expected)
        self._accelerator.synchronize(self.device)
        torch.cuda.empty_cache()  # the streams that encode cannot use what this one has cached
        self.is_tuned = True

    def _choose_setting(self, batch: Tensor, expected: Tensor) -> None:
        reference, name = self.backbone.network, self.backbone.name
        if self._precision == "int8":
            self._quantise(batch, expected)
            return
        for self._setting in candidate_settings(reference, self.device, self._precision):  # noqa: B020
            self._network = None  # it must leave the device before the next one comes
            try:
                self._network = tuned_copy(reference, self._setting, batch)
                cosine = lowest_cosine(self.forward(batch), expected)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # tracing fails in many ways, and the plain network may still work
                self._network, problem = None, _first_line(error)
                level = logging.DEBUG if self._setting.rewritten else logging.WARNING
                log.log(level, "%s cannot run as %s (%s); stepping down.", name, self._setting, problem)
                continue
            if cosine >= MIN_COSINE or self._setting == (torch.float32, False):
                return
            log.warning("As %s the encoder's cosine to float32 is %.4f; stepping down.", self._setting, cosine)
        raise WsipipeError(f"{name} cannot run on {self.device} ({problem}). Leave out --gpu, or change the encoder.")

    def _quantise(self, batch: Tensor, expected: Tensor) -> None:
        name = self.backbone.name
        try:
            self._network = quantise(self.backbone.network, self._preprocess, batch)
            cosine = lowest_cosine(self.forward(batch), expected)
        except Exception as error:
            raise WsipipeError(
                f"{name} cannot run as int8 here ({_first_line(error)}). Leave --precision out."
            ) from error
        if cosine < _MIN_INT8_COSINE:
            raise WsipipeError(f"As int8, {name}'s cosine to float32 is {cosine:.3f}. Leave --precision out.")

    def _should_compile(self, batch: Tensor, patch_count: int, compile_model: bool | None) -> bool:
        if compile_model is None and batch.is_cuda:
            started_s = time.perf_counter()
            self.forward(batch).cpu()
            compile_model = (time.perf_counter() - started_s) * patch_count / len(batch) > _COMPILE_REPAID_S
        if compile_model and self.streams:  # a batch is compiled for once, so it must fit with every stream at work
            self.forward(torch.cat([batch] * len(self.streams)))
        return bool(compile_model) and self._precision != "int8"

    def _compile(self, batch: Tensor, expected: Tensor) -> None:
        assert self._network is not None
        try:
            with torch.compiler.config.patch(recompile_limit=_COMPILED_VERSIONS):  # type: ignore[attr-defined]
                compiled = compiled_twin(self._network)
                cosine = lowest_cosine(self._run(compiled, batch), expected)
        except Exception as error:  # it fails in many ways
            log.warning("The encoder cannot be compiled (%s), and runs without.", _first_line(error))
            return
        if cosine >= MIN_COSINE:
            self._compiled = compiled
        else:
            log.warning("Compiled, the encoder's cosine to float32 is %.4f; it runs without.", cosine)

    def _run(self, network: nn.Module, images: Tensor) -> Tensor:
        dtype = self._setting.dtype
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            return network(images)

    def forward(self, batch: Tensor) -> Tensor:
        """The tuned network's features of normalised images that are on the device."""
        network = self._network if (compiled := self._compiled) is None else compiled
        assert network is not None
        return self._run(network, batch)

    @torch.no_grad()
    def encode(self, pieces: list[np.ndarray]) -> np.ndarray:
        """Patches [n, side, side, 3] of any sides -> float16 [sum of n, D]. Rows that overflow stay non-finite."""
        stored = self._within_memory(lambda: self._encode(self._prepare(pieces)))
        if len(overflowed := np.flatnonzero(~np.isfinite(stored).all(axis=1))):
            patches = list(itertools.chain.from_iterable(pieces))
            for row in overflowed.tolist():
                stored[row] = self.backbone.plain_features([patches[row]]).half().numpy()[0]
        return stored

    def _encode(self, images: Tensor) -> np.ndarray:
        size = self.batch_size
        features = [self.forward(self._padded(batch, size))[: len(batch)] for batch in images.split(size)]
        return torch.cat(features).half().cpu().numpy()

    def batch_of(self, pieces: list[np.ndarray]) -> Tensor:
        """One batch on the device, from the first of these patches."""
        return self._padded(self._prepare(pieces)[: self.batch_size], self.batch_size)

    def _prepare(self, pieces: list[np.ndarray]) -> Tensor:
        prepared = []
        for shape, group in itertools.groupby(pieces, key=lambda piece: piece.shape[1:]):
            alike = list(group)
            # torch recycles a pinned buffer only once the copy that reads it has finished.
            staged = torch.empty(sum(map(len, alike)), *shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
            np.concatenate(alike, out=staged.numpy())
            prepared.append(self._preprocess(staged.to(self.device, non_blocking=True)))
        return torch.cat(prepared) if len(prepared) > 1 else prepared[0]

    @staticmethod
    def _padded(images: Tensor, size: int) -> Tensor:
        """Every batch has one shape, so that kernels are chosen and compiled once."""
        if missing := size - len(images):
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
                        f"{self.backbone.name} does not fit on {self.device}, even one patch at a time. "
                        "Free the device, or choose a smaller encoder."
                    ) from error
            # Compiling for the new shape would take more memory, and could fail in the middle of the run.
            self._compiled = None
            self.batch_size = min(self.batch_size, tried // 2)
            log.warning("%s ran out of memory; the batch size is now %d.", self.device, self.batch_size)
            torch.cuda.empty_cache()
