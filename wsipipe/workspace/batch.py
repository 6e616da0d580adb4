"""The per-slide loop: shards, and failures that cost only their slide."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from typing import Protocol, TypeVar

from wsipipe.errors import SlideError, UsageError, WsipipeError
from wsipipe.names import as_text
from wsipipe.progress import Progress
from wsipipe.resources import run_ahead
from wsipipe.workspace.outcome import Outcome

log = logging.getLogger(__name__)


class HasSlideId(Protocol):
    """Anything that the loop can name in a failure."""

    @property
    def slide_id(self) -> str:
        """The id that a failure is recorded under."""


Item = TypeVar("Item", bound=HasSlideId)
T = TypeVar("T")


def in_shard(
    items: Iterable[Item], shard: str | None, name: Callable[[Item], str] = attrgetter("slide_id")
) -> list[Item]:
    """The items of shard "I/N", or all for None. An item's shard depends on its name alone."""
    if shard is None:
        return list(items)
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(f"--shard {shard} must be I/N with I from 0 to N-1, such as 0/4.")
    index, count = int(match[1]), int(match[2])
    return [item for item in items if int.from_bytes(hashlib.sha256(name(item).encode()).digest()[:8]) % count == index]


def failure_reason(slide_id: str, error: Exception) -> str:
    """Describe an error that concerns one slide. One that would hit every slide, like a full disk, is raised again."""
    if isinstance(error, SlideError):
        return str(error)
    if isinstance(error, WsipipeError):
        raise error
    log.debug("%s failed", slide_id, exc_info=error)
    if isinstance(error, OSError | MemoryError):
        return as_text(
            f"{slide_id} could not be processed just now ({str(error) or 'out of memory'}). Run the command again."
        )
    return as_text(
        f"{slide_id} could not be processed ({type(error).__name__}: {error}). Check that it opens in a slide viewer."
    )


def for_each_slide(
    title: str, items: Sequence[Item], work: Callable[[Item], T], outcome: Outcome, threads: int = 1
) -> Iterator[tuple[Item, T]]:
    """Yield each item with its result, in order. Failures go to `outcome` and the rest carry on."""
    progress = Progress(title, len(items), "slides")

    def attempt(item: Item) -> T | Exception:
        try:
            return work(item)
        except Exception as error:
            return error

    pool = ThreadPoolExecutor(threads)
    try:
        futures = run_ahead((pool.submit(attempt, item) for item in items), 8 * threads)
        results = map(attempt, items) if threads == 1 else (future.result() for future in futures)
        for item, result in zip(items, results, strict=True):
            progress.advance()
            if isinstance(result, Exception):
                outcome.failed[item.slide_id] = failure_reason(item.slide_id, result)
            else:
                yield item, result
    finally:
        pool.shutdown(cancel_futures=True)
