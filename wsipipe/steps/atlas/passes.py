"""The two passes over a cohort's features: one to find the patterns, and one to give every patch its own."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import numpy as np
import torch

from wsipipe.errors import WsipipeError
from wsipipe.mil.config import resolve
from wsipipe.mil.memory import SAMPLE_PATCHES, working_bytes
from wsipipe.mil.patterns import Patterns, Sample, draw_rows
from wsipipe.progress import Progress
from wsipipe.resources import run_ahead
from wsipipe.results import Maps
from wsipipe.steps.atlas.members import Member
from wsipipe.steps.atlas.tally import SlideTally, tally_slide
from wsipipe.steps.inference.model import Model
from wsipipe.workspace.bag_files import BagFiles
from wsipipe.workspace.batch import failure_reason
from wsipipe.workspace.outcome import Outcome

MOST_SAMPLED_BAGS = 500


class Passes:
    """What the first pass reads and scores is kept for the second, as far as the memory budget allows."""

    def __init__(self, model: Model, members: Sequence[Member], budget_bytes: int, outcome: Outcome) -> None:
        self._model, self._members, self._outcome = model, members, outcome
        self._files = BagFiles([member.files for member in members])
        self._room_bytes = budget_bytes - working_bytes(self._files.sizes, self._files.width, resolve("abmil"))
        self._features: dict[int, np.ndarray] = {}
        self._maps: dict[int, Maps] = {}
        self._rng = np.random.default_rng(0)

    def _sampled_bags(self) -> list[int]:
        """Held-out ones first, and each class in turn, so that a rare class is not missed."""
        by_class = defaultdict(list)
        for index in self._rng.permutation(len(self._members)).tolist():
            by_class[self._members[index].bag.value if self._model.classes else 0].append(index)
        in_turn = [index for turn in zip_longest(*by_class.values()) for index in turn if index is not None]
        return sorted(sorted(in_turn, key=lambda index: not self._members[index].folds)[:MOST_SAMPLED_BAGS])

    def sample(self) -> Sample:
        """The first pass."""
        indices, parts = self._sampled_bags(), []
        # A bag that no fold held out gives only the uniform half.
        whole_parts = sum(1 if self._members[index].folds else 0.5 for index in indices)
        count, outputs = int(SAMPLE_PATCHES / whole_parts), len(self._model.classes) or 1
        for index, features, maps in self._scored("Sampling", indices):
            rows, is_uniform = draw_rows(len(features), count, maps, self._rng)
            evidence = maps.evidence[rows] if maps else np.full((len(rows), outputs), np.nan)
            parts.append((features[rows], is_uniform, evidence))
            if maps and self._takes_room(maps.attention.nbytes + maps.evidence.nbytes):
                self._maps[index] = maps
            if self._takes_room(features.nbytes):
                self._features[index] = features
        if all(np.isnan(evidence[0, 0]) for *_, evidence in parts):
            raise WsipipeError(f"No held-out slide could be read. {next(iter(self._outcome.failed.values()))}")
        return Sample(*map(np.concatenate, zip(*parts, strict=True)))

    def _takes_room(self, size_bytes: int) -> bool:
        fits = size_bytes <= self._room_bytes
        self._room_bytes -= size_bytes * fits
        return fits

    def tally(self, patterns: Patterns, keep: Callable[[bytes], object]) -> list[SlideTally]:
        """The second pass. `keep` gets each slide's patterns, a byte a patch, in the order of the tallies."""
        failed, tallies = self._outcome.failed, []
        sound = [index for index, member in enumerate(self._members) if member.bag.slide_ids[0] not in failed]
        count = int(patterns.of_cluster.max()) + 1
        for index, features, maps in self._scored("Finding patterns", sound):
            on_device = torch.from_numpy(features).to(patterns.mean.device)
            of_patch, places = (values.cpu().numpy() for values in patterns.assign(on_device))
            member, start = self._members[index], 0
            for slide_id, file in zip(member.bag.slide_ids, member.files, strict=True):
                rows = slice(start, start + file.header.patch_count)
                own_maps = maps and Maps(maps.attention[rows], maps.evidence[rows])
                tallies.append(tally_slide(slide_id, member.bag, file, of_patch[rows], count, places[rows], own_maps))
                keep(of_patch[rows].astype(np.uint8).tobytes())
                start = rows.stop
        return tallies

    def _read(self, index: int) -> np.ndarray:
        return self._features.pop(index) if index in self._features else self._files.read(index)

    def _scored(self, title: str, indices: Sequence[int]) -> Iterator[tuple[int, np.ndarray, Maps | None]]:
        """Each bag with its held-out maps, while the next is read. One that fails goes to the outcome."""
        progress = Progress(title, len(indices), "patients" if self._model.card.cohort.pooled else "slides")
        with ThreadPoolExecutor(1) as reader:
            for index, reading in run_ahead(((index, reader.submit(self._read, index)) for index in indices), 1):
                member = self._members[index]
                try:
                    features, maps = reading.result(), self._maps.pop(index, None)
                    if member.folds and maps is None:
                        maps = self._model.ensemble.maps(features, member.folds)
                except Exception as error:
                    self._outcome.failed |= dict.fromkeys(member.bag.slide_ids, failure_reason(member.bag.name, error))
                else:
                    yield index, features, maps
                progress.advance()
