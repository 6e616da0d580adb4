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

from wsipipe.encoders.engine import Engine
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
    A GPU has one for each of its streams. A lane keeps its device and its stream.
    """

    def __init__(self, engines: list[Engine], threads: int, patch_count: int, compile_model: bool | None) -> None:
        self.engines, self._patch_count, self._compile_model = engines, patch_count, compile_model
        # Every GPU comes once before any comes twice, since threads are started only as they are needed.
        on_cpu: list[Any] = [None] * threads
        turns = zip(*(engine.streams or on_cpu for engine in engines), strict=True)
        self._lanes = [lane for streams in turns for lane in zip(engines, streams, strict=True)]
        self._lane, self._lock = threading.local(), threading.Lock()
        self._busy_s = 0.0
        self.started_s = time.perf_counter()

    @property
    def busy_share(self) -> float:
        """The share of the lanes' time spent encoding, since tuning ended."""
        return self._busy_s / len(self._lanes) / (time.perf_counter() - self.started_s)

    def encode(self, pieces: Iterable[tuple[Tag, np.ndarray]]) -> Iterator[tuple[Tag, np.ndarray]]:
        """Map each piece's patches [n, side, side, 3] to features [n, D], in order. A piece may be empty."""
        waiting: deque[tuple[Tag, int]] = deque()
        rows: list[np.ndarray] = []
        ready = 0
        # The last, empty result releases empty pieces that trail the final batch.
        for features in itertools.chain(self._encoded(self._batches(pieces, waiting)), [None]):
            if features is not None:
                rows.append(features)
                ready += len(features)
            while waiting and waiting[0][1] <= ready:
                tag, count = waiting.popleft()
                joined = rows[0] if len(rows) == 1 else np.concatenate(rows or [np.empty((0, 0), np.float16)])
                rows, ready = [joined[count:]] if rows else [], ready - count
                yield tag, joined[:count]

    def _batches(
        self, pieces: Iterable[tuple[Tag, np.ndarray]], waiting: deque[tuple[Tag, int]]
    ) -> Iterator[list[np.ndarray]]:
        batch: list[np.ndarray] = []
        room = self.engines[0].batch_size
        for tag, patches in pieces:
            waiting.append((tag, len(patches)))
            while len(patches):
                batch.append(patches[:room])
                patches, room = patches[room:], room - len(batch[-1])
                if not room:
                    yield batch
                    batch, room = [], self.engines[0].batch_size
        if batch:
            yield batch

    def _encoded(self, batches: Iterator[list[np.ndarray]]) -> Iterator[np.ndarray]:
        if (first := next(batches, None)) is None:
            return
        callers_threads, unclaimed = torch.get_num_threads(), list(self._lanes)
        pool = ThreadPoolExecutor(len(self._lanes), initializer=lambda: self._claim(*unclaimed.pop(0)))
        with _timed_and_exact_kernels():
            try:
                self._tune(first)
                self.started_s = time.perf_counter()
                futures = (pool.submit(self._encode, batch) for batch in itertools.chain([first], batches))
                for future in run_ahead(futures, 3 * len(self._lanes)):
                    yield future.result()
            finally:
                pool.shutdown(cancel_futures=True)
                torch.set_num_threads(callers_threads)

    def _tune(self, sample: list[np.ndarray]) -> None:
        if not (untuned := [engine for engine in self.engines if not engine.is_tuned]):
            return
        checked = itertools.islice(itertools.chain(*sample), min(_CHECKED_PATCHES, untuned[0].batch_size))
        expected = untuned[0].backbone.plain_features(checked)
        # In turn, since torch traces and compiles for the whole process at once
        for engine in untuned:
            # In a thread like a lane's, or a compiled model would be compiled again there
            with ThreadPoolExecutor(1, initializer=engine.bind_thread) as thread:
                share = self._patch_count // len(self.engines)
                thread.submit(engine.tune, sample, expected, share, self._compile_model).result()

    def _claim(self, engine: Engine, stream: "torch.cuda.Stream | None") -> None:
        engine.bind_thread(stream)
        self._lane.engine = engine

    def _encode(self, batch: list[np.ndarray]) -> np.ndarray:
        started_s = time.perf_counter()
        try:
            return self._lane.engine.encode(batch)
        finally:
            with self._lock:
                self._busy_s += time.perf_counter() - started_s
