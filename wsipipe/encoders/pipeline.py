"""Feeds a stream of patches, from any number of slides, to every engine in full batches."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from wsipipe.encoders.engine import Engine, bind_thread, in_batches
from wsipipe.resources import run_ahead

Tag = TypeVar("Tag")

_CHECKED_PATCHES = 8  # on the host, where a large encoder takes a second for each


@contextmanager
def _timed_and_exact_kernels() -> Iterator[None]:
    """With one batch shape, timing cuDNN's kernels once repays itself. TF32 would keep only 10 bits of float32."""
    cudnn: Any = torch.backends.cudnn  # its own `flags` fails for a caller who has set `fp32_precision`
    callers_choices = cudnn.benchmark, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.benchmark, cudnn.allow_tf32 = True, False  # the compiler reads this older flag, which sets the newer too
    try:
        yield
    finally:
        cudnn.allow_tf32 = callers_choices[1] == "tf32"
        cudnn.benchmark, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = callers_choices


class Pipeline(Generic[Tag]):
    """A lane is a thread that encodes one batch at a time.

    A CPU has a single-threaded lane for each core, which needs no barriers and shares cores with the reader.
    A GPU has one for each of its streams, which stages a batch and waits for it. A lane keeps its device.
    """

    def __init__(self, engines: list[Engine], threads: int, patch_count: int, compile_model: bool | None) -> None:
        self.engines, self._patch_count, self._compile_model = engines, patch_count, compile_model
        # Every GPU comes once before any comes twice, since threads are started only as they are needed.
        self._lanes = engines * (len(engines[0].streams) or threads)
        self._lane, self._lock = threading.local(), threading.Lock()
        self._busy_s = 0.0
        self.started_s = time.perf_counter()

    @property
    def busy_share(self) -> float:
        """The share of the lanes' time spent encoding, since tuning ended."""
        return self._busy_s / len(self._lanes) / (time.perf_counter() - self.started_s)

    def encode(self, pieces: Iterable[tuple[Tag, np.ndarray]]) -> Iterator[tuple[Tag, np.ndarray]]:
        """Map each piece's patches [n, side, side, 3] to float32 features [n, D], in order. A piece may be empty."""
        waiting: deque[tuple[Tag, int]] = deque()
        rows: list[np.ndarray] = []
        ready = 0

        def noted_patches() -> Iterator[np.ndarray]:
            for tag, patches in pieces:
                waiting.append((tag, len(patches)))
                yield patches

        batches = in_batches(noted_patches(), lambda: self.engines[0].batch_size)
        # The last, empty result releases empty pieces that trail the final batch.
        for features in itertools.chain(self._encoded(batches), [None]):
            if features is not None:
                rows.append(features)
                ready += len(features)
            while waiting and waiting[0][1] <= ready:
                tag, count = waiting.popleft()
                joined = rows[0] if len(rows) == 1 else np.concatenate(rows or [np.empty((0, 0), np.float32)])
                rows, ready = [joined[count:]] if rows else [], ready - count
                yield tag, joined[:count]

    def _encoded(self, batches: Iterator[list[np.ndarray]]) -> Iterator[np.ndarray]:
        callers_threads, unclaimed = torch.get_num_threads(), list(self._lanes)
        pool = ThreadPoolExecutor(len(self._lanes), initializer=lambda: self._claim(unclaimed.pop(0)))
        with _timed_and_exact_kernels():
            try:
                # An engine that must step down ends a round, so that no lane is at work while it is tuned again.
                for round_number, first in enumerate(batches):
                    self._tune(first)
                    if round_number == 0:
                        self.started_s = time.perf_counter()
                    futures = (pool.submit(self._encode, batch) for batch in self._while_tuned(first, batches))
                    for future in run_ahead(futures, 3 * len(self._lanes)):
                        yield future.result()
            finally:
                pool.shutdown(cancel_futures=True)
                torch.set_num_threads(callers_threads)

    def _while_tuned(self, first: list[np.ndarray], later: Iterator[list[np.ndarray]]) -> Iterator[list[np.ndarray]]:
        yield first
        while all(engine.is_tuned for engine in self.engines) and (batch := next(later, None)):
            yield batch

    def _tune(self, sample: list[np.ndarray]) -> None:
        if not (untuned := [engine for engine in self.engines if not engine.is_tuned]):
            return
        checked = itertools.islice(itertools.chain(*sample), min(_CHECKED_PATCHES, untuned[0].batch_size))
        expected = untuned[0].backbone.plain_features(checked)
        # In turn, since torch traces and compiles for the whole process at once
        for engine in untuned:
            # In a thread like a lane's, or a compiled model would be compiled again there
            with ThreadPoolExecutor(1, initializer=bind_thread, initargs=(engine.device,)) as thread:
                share = self._patch_count // len(self.engines)
                thread.submit(engine.tune, sample, expected, share, self._compile_model).result()

    def _claim(self, engine: Engine) -> None:
        bind_thread(engine.device)
        self._lane.engine = engine

    def _encode(self, batch: list[np.ndarray]) -> np.ndarray:
        started_s = time.perf_counter()
        try:
            return self._lane.engine.encode(batch)
        finally:
            with self._lock:
                self._busy_s += time.perf_counter() - started_s
