"""Feeds a stream of patches, from any number of slides, to every engine in full batches."""

import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

import numpy as np
import torch

from wsipipe.encoders.engine import Engine
from wsipipe.resources import run_ahead

Tag = TypeVar("Tag")

_LANES_PER_GPU = 2


class Pipeline(Generic[Tag]):
    """A lane is a thread that encodes one batch at a time.

    A CPU has a single-threaded lane for each core, which needs no barriers and shares cores with the reader.
    A GPU has two, so that one copies while the other computes.
    """

    def __init__(self, engines: list[Engine], threads: int, patch_count: int, compile_model: bool | None) -> None:
        self.engines, self._patch_count, self._compile_model = engines, patch_count, compile_model
        self._lanes = engines * (threads if engines[0].device.type == "cpu" else _LANES_PER_GPU)
        self._idle: queue.SimpleQueue[Engine] = queue.SimpleQueue()
        for engine in self._lanes:
            self._idle.put(engine)
        self._lock = threading.Lock()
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
        callers_threads, callers_choice = torch.get_num_threads(), torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = True  # with one batch shape, timing the kernels once repays itself
        pool = ThreadPoolExecutor(len(self._lanes), initializer=torch.set_num_threads, initargs=(1,))
        try:
            for engine in self.engines:  # in a lane, or a compiled model would be compiled again there
                if not engine.is_tuned:
                    pool.submit(
                        engine.tune, first, self._patch_count // len(self.engines), self._compile_model
                    ).result()
            self.started_s = time.perf_counter()
            futures = (pool.submit(self._encode, batch) for batch in itertools.chain([first], batches))
            for future in run_ahead(futures, 3 * len(self._lanes)):
                yield future.result()
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(callers_threads)
            torch.backends.cudnn.benchmark = callers_choice

    def _encode(self, batch: list[np.ndarray]) -> np.ndarray:
        engine, started_s = self._idle.get(), time.perf_counter()
        try:
            return engine.encode(batch)
        finally:
            self._idle.put(engine)
            with self._lock:
                self._busy_s += time.perf_counter() - started_s
