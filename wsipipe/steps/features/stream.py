"""One pipeline across all slides: open ahead, read and hash in threads, encode, and write behind."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from wsipipe.encoders.backbone import Backbone
from wsipipe.encoders.engine import Engine
from wsipipe.encoders.pipeline import Pipeline
from wsipipe.encoders.storage import FLOAT16_MAX, RESCALE, float16_problem, peak_of
from wsipipe.errors import SlideError
from wsipipe.progress import Progress
from wsipipe.recipes import FeatureRecipe
from wsipipe.resources import run_ahead
from wsipipe.slides.fingerprint import Stamp, require_stamp, whole_hash
from wsipipe.slides.formats.openslide_source import LIBRARY_VERSION
from wsipipe.slides.reading.windows import Block
from wsipipe.steps.features.reuse import known_patches
from wsipipe.steps.patches.segmentation import MAX_DAMAGED_SHARE
from wsipipe.steps.patches.tiler import TiledSlide
from wsipipe.workspace.arrays import read_arrays
from wsipipe.workspace.features import FeatureFile
from wsipipe.workspace.headers import FeatureHeader
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.result_folder import ResultFolder, grid_results

log = logging.getLogger(__name__)

_SLIDES_OPENED_AHEAD = 4
_SLIDES_HASHED_AT_ONCE = 4
_MOST_UNWRITTEN_BYTES = 500_000_000  # of features that wait for their slides' hashes
_NO_PATCHES = np.empty((0, 1, 1, 3), np.uint8)
_BUSY = 0.5


class Hardware(NamedTuple):
    """What extraction runs on. None leaves the choice to the engine."""

    devices: list[torch.device]
    threads: int
    batch_size: int | None = None
    compile_model: bool | None = None


@dataclass
class _Job:
    tiled: TiledSlide
    stamp: Stamp = (0, 0, 0)
    coords: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    # Of `coords`: the patches that had features already, and those that are to be encoded
    known_rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    new_rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    reads: Iterator[Callable[[], Block]] = field(default_factory=lambda: iter(()))
    # Only for a large slide, which `tile` does not hash
    hashing: Future[str] | None = None
    features: np.ndarray | None = None
    encoded: list[np.ndarray] = field(default_factory=list)
    # The largest magnitude among the features, before they were rounded
    peak: float = 0.0
    error: Exception | None = None


class _Write(NamedTuple):
    slide_id: str
    held_bytes: int
    failure: Future[str | None]


# The rows that a piece of patches belongs to. None marks the end of a slide.
_Tag = tuple[_Job, np.ndarray | None]


class Encoding:
    """One run over any number of slides. A slide that fails costs only itself."""

    def __init__(
        self,
        recipe: FeatureRecipe,
        backbone: Backbone,
        hardware: Hardware,
        grids_folder: Path,
        features_folder: Path,
        sources: Mapping[str, list[FeatureFile]],
    ) -> None:
        self._recipe, self._backbone, self._hardware = recipe, backbone, hardware
        # By slide: features of its scan with other regions, whose patches are not encoded again
        self._sources = sources
        self._grids = grid_results(grids_folder)
        self._features = ResultFolder(features_folder, FeatureHeader)
        self._engines = [Engine(backbone, device, recipe.precision, hardware.batch_size) for device in hardware.devices]
        self._decoding_s, self._stored_patches = 0.0, 0

    def run(self, slides: Sequence[TiledSlide], outcome: Outcome) -> str:
        """Write each slide's features, and return a sentence on the rate and what limited it."""
        threads, total = self._hardware.threads, sum(slide.header.patch_count for slide in slides)
        pipeline: Pipeline[_Tag] = Pipeline(self._engines, threads, total, self._hardware.compile_model)
        progress = Progress("Extracting", total, "patches")
        # Spare readers keep the cores decoding while others wait for the disk.
        readers, writer = ThreadPoolExecutor(threads + threads // 2), ThreadPoolExecutor(1)
        hashers = ThreadPoolExecutor(_SLIDES_HASHED_AT_ONCE)
        try:
            jobs = self._finished_jobs(pipeline.encode(self._pieces(slides, readers, hashers)), progress)
            for slide_id, reason in self._written(jobs, writer):
                if reason:
                    outcome.failed[slide_id] = reason
                else:
                    outcome.done.append(slide_id)
        finally:
            readers.shutdown(cancel_futures=True)
            hashers.shutdown(wait=False, cancel_futures=True)
            writer.shutdown()
        return self._describe_rate(pipeline, self._stored_patches)

    def _open(self, tiled: TiledSlide) -> _Job:
        job = _Job(tiled)
        try:
            slide = tiled.slide.open()
            job.stamp = slide.stamp
            job.coords = read_arrays(self._grids.path(tiled.slide_id), "coords")["coords"]
            correct = slide.colour_correction() if self._recipe.icc else None
            size_level0_px = tiled.header.patch_size_level0 or 0
            job.features, is_known = known_patches(job.coords, self._sources.get(tiled.slide_id, []))
            job.known_rows, job.new_rows = np.flatnonzero(is_known), np.flatnonzero(~is_known)
            job.reads = slide.plan_patches(
                job.coords[job.new_rows], size_level0_px, self._recipe.tiling.size_px, correct
            )
        except Exception as error:
            job.error = error
        return job

    def _reads(
        self, slides: Sequence[TiledSlide], pool: ThreadPoolExecutor, hashers: ThreadPoolExecutor
    ) -> Iterator[tuple[_Job, Future[Block] | None]]:
        for opening in run_ahead((pool.submit(self._open, slide) for slide in slides), _SLIDES_OPENED_AHEAD):
            job = opening.result()
            if not (job.error or job.tiled.slide.record.content_hash):
                # Beside the patches' reads, so that whichever comes second finds the bytes in the page cache
                job.hashing = hashers.submit(lambda slide: whole_hash(slide.path), job.tiled.slide)
            reads, job.reads = job.reads, iter(())  # the file closes when its last read is done
            for read in reads:
                if job.error:
                    break
                yield job, pool.submit(read)
            yield job, None

    def _pieces(
        self, slides: Sequence[TiledSlide], pool: ThreadPoolExecutor, hashers: ThreadPoolExecutor
    ) -> Iterator[tuple[_Tag, np.ndarray]]:
        for job, reading in run_ahead(self._reads(slides, pool, hashers), 2 * self._hardware.threads + 2):
            if reading is None:
                yield (job, None), _NO_PATCHES
                continue
            try:
                block = reading.result()
            except Exception as error:
                job.error = job.error or error
                continue
            self._decoding_s += block.cpu_s
            whole = ~block.damaged if block.damaged.any() else slice(None)
            yield (job, job.new_rows[block.indices[whole]]), block.pixels[whole]

    def _finished_jobs(self, results: Iterator[tuple[_Tag, np.ndarray]], progress: Progress) -> Iterator[_Job]:
        for (job, rows), features in results:
            if rows is None:
                progress.advance(job.tiled.header.patch_count - sum(map(len, job.encoded)))
                job.error = job.error or self._storage_error(job)
                yield job
            elif len(rows):
                if job.features is None:
                    job.features = np.empty((len(job.coords), features.shape[1]), np.float16)
                job.peak = float(np.maximum(job.peak, peak_of(features)))
                if job.peak <= FLOAT16_MAX:
                    job.features[rows] = features
                else:  # the rest of the slide need not be read
                    job.error = self._storage_error(job)
                job.encoded.append(rows)
                progress.advance(len(rows))

    def _storage_error(self, job: _Job) -> SlideError | None:
        if problem := float16_problem(job.peak):
            return SlideError(f"For {job.tiled.slide.path}, {self._backbone.name} gives {problem}. {RESCALE}")
        return None

    def _written(self, jobs: Iterator[_Job], writer: ThreadPoolExecutor) -> Iterator[tuple[str, str | None]]:
        """Each slide's id, with the reason if it failed. A slow hash holds up encoding only once memory is short."""
        writes: deque[_Write] = deque()
        for job in jobs:
            held_bytes = 0 if job.features is None else job.features.nbytes
            writes.append(_Write(job.tiled.slide_id, held_bytes, writer.submit(self._write, job)))
            while len(writes) > 1 and (
                writes[0].failure.done() or sum(write.held_bytes for write in writes) > _MOST_UNWRITTEN_BYTES
            ):
                oldest = writes.popleft()
                yield oldest.slide_id, oldest.failure.result()
        yield from ((write.slide_id, write.failure.result()) for write in writes)

    def _write(self, job: _Job) -> str | None:
        """Store the slide's features, or else its failure, whose reason is returned."""
        coords, features = job.coords, job.features
        damaged = len(job.new_rows) - sum(map(len, job.encoded))
        try:
            self._require_sound(job, damaged)
        except CancelledError:  # the run was stopped, which is no fault of the slide's
            raise
        except Exception as error:
            return self._features.write_failure(job.tiled.slide.record, error)
        record = job.tiled.slide.record
        assert features is not None
        if damaged:
            log.warning("%s: %d patches lie on damaged tiles and were left out.", record.slide_id, damaged)
            kept = np.sort(np.concatenate([job.known_rows, *job.encoded]))
            coords, features = coords[kept], features[kept]
        engine = self._engines[0]
        header = FeatureHeader(
            key=record.key(self._features.folder),
            scan_key=record.scan_key(self._features.folder),
            patch_count=len(coords),
            patch_size_level0=job.tiled.header.patch_size_level0,
            fingerprint=record.fingerprint,
            width=features.shape[1],
            weights_digest=self._backbone.weights_digest,
            damaged_patches=damaged,
            made_with={
                "device": engine.device.type,
                "setting": engine.setting,
                "batch_size": engine.batch_size,
                "threads": self._hardware.threads,
                "torch": str(torch.__version__),
                "openslide": LIBRARY_VERSION,
                "revision": self._backbone.revision,
            },
        )
        self._features.write(record.slide_id, header, {"features": features, "coords": coords})
        job.features = None
        self._stored_patches += len(job.new_rows)
        return None

    @staticmethod
    def _require_sound(job: _Job, damaged_patches: int) -> None:
        """Also records a large slide's hash. Features stored without it would be checked less closely."""
        if job.error:
            raise job.error
        slide, total = job.tiled.slide, len(job.coords)
        content_hash = job.hashing.result() if job.hashing else slide.record.content_hash
        require_stamp(slide.path, job.stamp)
        slide.update(replace(slide.record, content_hash=content_hash))
        # One bad tile touches up to four patches, which on a small slide is no small share.
        if damaged_patches == total or damaged_patches > max(4, MAX_DAMAGED_SHARE * total):
            raise SlideError(
                f"{slide.path} is damaged: {damaged_patches:,} of its {total:,} patches cannot be decoded. "
                "Copy it again."
            )

    def _describe_rate(self, pipeline: Pipeline[_Tag], patch_count: int) -> str:
        elapsed_s, engine = time.perf_counter() - pipeline.started_s, self._engines[0]
        model, decoding = pipeline.busy_share, self._decoding_s / self._hardware.threads / elapsed_s
        busier = "the model" if model > decoding else "decoding"
        limit = "the disk" if model + decoding < _BUSY else busier
        return (
            f"{patch_count / elapsed_s:,.1f} patches a second on {len(self._engines)} × {engine.device.type} "
            f"({engine.setting}). The limit was {limit}: the model was busy {model:.0%} of the time, "
            f"and decoding took {decoding:.0%} of {self._hardware.threads} cores."
        )
