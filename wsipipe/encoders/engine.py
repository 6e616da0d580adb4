"""A backbone on one device, which several threads feed with uint8 patches."""

import copy
import itertools
import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from wsipipe.encoders.backbone import Backbone
from wsipipe.encoders.fusion import is_convolutional
from wsipipe.encoders.int8 import quantise
from wsipipe.encoders.tuning import (
    MIN_COSINE,
    PLAIN,
    Setting,
    candidate_settings,
    compiled_twin,
    lowest_cosine,
    tuned_copy,
)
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
_MOST_OVERFLOWED_BATCHES = 3  # each sends the float32 weights to the device
_ALLOCATION_FAILED = re.compile(r"out of memory|ALLOC(ATION)?_FAILED|can't allocate memory")
# cuDNN and cuBLAS say the same when they lack memory as when they lack a kernel.
_LIBRARY_FAILED = re.compile(r"unable to find an engine|cudnn|cublas", re.IGNORECASE)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _is_out_of_memory(error: BaseException | None) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_ALLOCATION_FAILED.search(str(error)))


def _may_be_out_of_memory(error: Exception) -> bool:
    return _is_out_of_memory(error) or bool(_LIBRARY_FAILED.search(str(error)))


def bind_thread(device: torch.device) -> None:
    """Give this thread one core and this device. Left on the first GPU, it would take memory there too."""
    torch.set_num_threads(1)
    torch.get_device_module(device).set_device(device)


def in_batches(pieces: Iterable[np.ndarray], batch_size: Callable[[], int]) -> Iterator[list[np.ndarray]]:
    """Cut and group pieces into lists of that many patches. Only the last may have fewer."""
    batch: list[np.ndarray] = []
    room = batch_size()
    for patches in pieces:
        while len(patches):
            batch.append(patches[:room])
            patches, room = patches[room:], room - len(batch[-1])
            if not room:
                yield batch
                batch, room = [], batch_size()
    if batch:
        yield batch


class Engine:
    """Call `tune`, and then `encode` from any thread. It halves its batch when memory runs out.

    The device holds the weights once, in the precision that is used. The float32 network stays on the host.
    If patches keep overflowing, `is_tuned` turns false, and the next `tune` steps down.
    """

    def __init__(self, backbone: Backbone, device: torch.device, precision: Precision, batch_size: int | None) -> None:
        if precision == "int8" and (device.type != "cpu" or not is_convolutional(backbone.network)):
            raise UsageError(
                "--precision int8 is for convolutional encoders with batch norm, on the CPU. Leave it out."
            )
        self.device, self._precision, self.backbone = device, precision, backbone
        self.batch_size = batch_size or _BATCH_SIZES[device.type]
        # Each stream has memory of its own, so there are no more than the threads that use them.
        self.streams = [torch.cuda.Stream(device) for _ in range(_STREAMS_PER_GPU * (device.type == "cuda"))]
        self._streams_in_turn = itertools.cycle(self.streams)
        self._launcher = ThreadPoolExecutor(1, initializer=bind_thread, initargs=(device,)) if self.streams else None
        self._preprocess = copy.deepcopy(backbone.preprocess).to(device)
        self._candidates = candidate_settings(backbone.network, device, precision)
        self._setting = self._candidates[0]
        self._network: nn.Module | None = None
        self._compiled: nn.Module | None = None
        self._overflows = itertools.count(1)
        self.is_tuned = False

    @property
    def setting(self) -> str:
        """Such as "float16, compiled"."""
        precision = "int8" if self._precision == "int8" else str(self._setting)
        return precision + ("" if self._compiled is None else ", compiled")

    def _launch(self, work: Callable[[], T]) -> T:
        """cuDNN remembers its fastest kernels by thread, so one thread tunes a GPU and queues all of its work."""
        work = torch.no_grad()(work)
        if self._launcher is None:
            return work()

        def on_the_next_stream() -> T:
            torch.cuda.set_stream(next(self._streams_in_turn))
            return work()

        return self._launcher.submit(on_the_next_stream).result()

    def tune(self, sample: list[np.ndarray], expected: Tensor, patch_count: int, compile_model: bool | None) -> None:
        """Choose the fastest setting that matches `expected`, the plain features of the first patches of `sample`.

        No batch may be under way meanwhile.
        """

        def choose_and_compile() -> None:
            if self._precision == "int8":
                self._quantise(sample, expected)
                return
            self._choose_setting(sample, expected)
            if self._within_memory(lambda: self._should_compile(self.batch_of(sample), patch_count, compile_model)):
                self._compile(sample, expected)
            torch.get_device_module(self.device).synchronize(self.device)
            torch.cuda.empty_cache()  # one stream cannot use what another has cached

        self._launch(choose_and_compile)
        self._overflows, self.is_tuned = itertools.count(1), True

    def _choose_setting(self, sample: list[np.ndarray], expected: Tensor) -> None:
        for self._setting in self._candidates:  # noqa: B020
            if not (problem := self._try_setting(sample, expected)):
                return
            # The step to another way of running one precision is no news.
            level = logging.DEBUG if self._setting.channels_last or self._setting == PLAIN else logging.WARNING
            log.log(level, "%s cannot run as %s (%s); stepping down.", self.backbone.name, self._setting, problem)
        remedy = "Free the device, leave out --gpu, or change the encoder" if self.streams else "Change the encoder"
        raise WsipipeError(f"{self.backbone.name} cannot run on {self.device} ({problem}). {remedy}.")

    def _try_setting(self, sample: list[np.ndarray], expected: Tensor) -> str | None:
        """Build the network for the present setting, and return what is wrong with it."""

        def build_and_run() -> Tensor:
            self._network = self._compiled = None  # they must leave the device before the next one comes
            self._network = tuned_copy(self.backbone.network, self._setting, self.batch_of(sample))
            return self.forward(self.batch_of(sample))

        batch_size = self.batch_size
        try:
            features = self._within_memory(build_and_run)
            return None if self._setting == PLAIN else self._fault_of(features, expected)
        except Exception as error:  # tracing fails in many ways, and the plain network may still work
            cause = error.__cause__ if isinstance(error, WsipipeError) and error.__cause__ else error
            if _is_out_of_memory(cause):  # no later setting needs less
                raise
            self.batch_size = batch_size
            return _first_line(cause)

    @staticmethod
    def _fault_of(features: Tensor, expected: Tensor) -> str | None:
        if not features.isfinite().all():
            return "it overflows"
        cosine = lowest_cosine(features, expected)
        return None if cosine >= MIN_COSINE else f"its cosine to float32 is {cosine:.4f}"

    def _quantise(self, sample: list[np.ndarray], expected: Tensor) -> None:
        name = self.backbone.name
        try:
            self._network = quantise(self.backbone.network, self._preprocess, self.batch_of(sample))
            cosine = lowest_cosine(self.forward(self.batch_of(sample)), expected)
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
        return bool(compile_model)

    def _compile(self, sample: list[np.ndarray], expected: Tensor) -> None:
        assert self._network is not None
        try:
            with torch.compiler.config.patch(recompile_limit=_COMPILED_VERSIONS):  # type: ignore[attr-defined]
                compiled = compiled_twin(self._network)
                problem = self._fault_of(self._run(compiled, self._setting, self.batch_of(sample)), expected)
        except Exception as error:  # it fails in many ways
            problem = _first_line(error)
        if problem:
            log.warning("The encoder cannot be compiled (%s), and runs without.", problem)
        else:
            self._compiled = compiled

    def _run(self, network: nn.Module, setting: Setting, images: Tensor) -> Tensor:
        with torch.autocast(self.device.type, setting.dtype, enabled=setting.dtype != torch.float32):
            return network(images).reshape(len(images), -1)  # `squeeze` also drops a batch of one

    def forward(self, batch: Tensor) -> Tensor:
        """The tuned network's features of normalised images that are on the device."""
        network = self._network if (compiled := self._compiled) is None else compiled
        assert network is not None
        return self._run(network, self._setting, batch)

    def encode(self, pieces: list[np.ndarray]) -> np.ndarray:
        """Patches [n, side, side, 3] of any sides -> float32 [sum of n, D]."""
        features = self._within_memory(lambda: self._encode(pieces))
        overflowed = np.flatnonzero(~np.isfinite(features).all(axis=1))
        if len(overflowed) and (self._setting.dtype != torch.float32 or self._precision == "int8"):
            patches = list(itertools.chain.from_iterable(pieces))
            features[overflowed] = self._launch(lambda: self._in_float32([patches[row] for row in overflowed]))
            self._note_overflow(len(overflowed))
        return features

    def _encode(self, pieces: list[np.ndarray]) -> np.ndarray:
        size, parts = self.batch_size, []
        for batch in in_batches(pieces, lambda: size):
            features, wait = self._launch(partial(self._start, self._staged(batch), size))
            wait()
            parts.append(features.numpy())
        return np.concatenate(parts)

    def _start(self, staged: list[Tensor], size: int) -> tuple[Tensor, Callable[[], None]]:
        """Queue one batch. Return its features on the host, and a call that waits until they have arrived."""
        found = self.forward(self._images(staged, size, self._setting))[: sum(map(len, staged))]
        features = found.float().contiguous().to("cpu", non_blocking=True)
        if not self.streams:
            return features, lambda: None
        arrived = torch.cuda.Event(blocking=True)  # any other way to wait spins on a core that decoding needs
        arrived.record()
        return features, arrived.synchronize

    def _in_float32(self, patches: list[np.ndarray]) -> np.ndarray:
        """One at a time, which needs the least memory and only one shape. The weights leave the device afterwards."""

        def image_of(patch: np.ndarray) -> Tensor:
            return self._images(self._staged([patch[None]]), 1, PLAIN)

        try:
            network = tuned_copy(self.backbone.network, PLAIN, image_of(patches[0]))
            return torch.cat([self._run(network, PLAIN, image_of(patch)) for patch in patches]).float().cpu().numpy()
        except (RuntimeError, MemoryError) as error:
            if not _may_be_out_of_memory(error):
                raise
        log.warning("%s has no room for the float32 weights, so the CPU redoes patches that overflow.", self.device)
        return torch.cat([self.backbone.plain_features([patch]) for patch in patches]).float().numpy()

    def _note_overflow(self, patch_count: int) -> None:
        batch_count, dtype = next(self._overflows), self._setting.dtype
        if batch_count <= _MOST_OVERFLOWED_BATCHES:
            log.warning(
                "As %s, %d of a batch's patches overflowed, and were redone in float32.", self.setting, patch_count
            )
        if batch_count == _MOST_OVERFLOWED_BATCHES and self._precision != "int8":
            log.warning("%s keeps overflowing as %s; stepping down.", self.backbone.name, self._setting)
            later = self._candidates[self._candidates.index(self._setting) :]
            self._candidates, self.is_tuned = [setting for setting in later if setting.dtype != dtype], False

    def batch_of(self, pieces: list[np.ndarray]) -> Tensor:
        """One batch on the device, from the first of these patches."""
        first = next(in_batches(pieces, lambda: self.batch_size))
        return self._images(self._staged(first), self.batch_size, self._setting)

    def _staged(self, pieces: list[np.ndarray]) -> list[Tensor]:
        """Each run of pieces of one side, joined and ready to be sent."""
        staged = []
        for shape, group in itertools.groupby(pieces, key=lambda piece: piece.shape[1:]):
            alike = list(group)
            # torch recycles a pinned buffer only once the copy that reads it has finished.
            joined = torch.empty(sum(map(len, alike)), *shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
            np.concatenate(alike, out=joined.numpy())
            staged.append(joined)
        return staged

    def _images(self, staged: list[Tensor], size: int, setting: Setting) -> Tensor:
        """Every batch is padded to one shape, so that kernels are chosen and compiled once."""
        prepared = [self._preprocess(patches.to(self.device, non_blocking=True)) for patches in staged]
        if missing := size - sum(map(len, prepared)):
            prepared.append(prepared[-1][-1:].expand(missing, -1, -1, -1))
        images = torch.cat(prepared) if len(prepared) > 1 else prepared[0]
        return images.contiguous(
            memory_format=torch.channels_last if setting.channels_last else torch.contiguous_format
        )

    def _within_memory(self, work: Callable[[], T]) -> T:
        while True:
            tried = self.batch_size
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not _may_be_out_of_memory(error):
                    raise
                if tried == 1:
                    raise WsipipeError(
                        f"{self.backbone.name} does not fit on {self.device}, even one patch at a time "
                        f"({_first_line(error)}). Free the device, or choose a smaller encoder."
                    ) from error
                verb = "ran" if _is_out_of_memory(error) else "may have run"
            # Compiling for the new shape would take more memory, and could fail in the middle of the run.
            self._compiled = None
            self.batch_size = min(self.batch_size, tried // 2)
            log.warning("%s %s out of memory; the batch size is now %d.", self.device, verb, self.batch_size)
            torch.cuda.empty_cache()
