"""Judges stored heatmaps against annotations. The tables cover every such slide, whichever call or shard drew it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from wsipipe.errors import SlideError, WsipipeError
from wsipipe.names import as_system
from wsipipe.recipes import digest
from wsipipe.settings import HeatmapSettings
from wsipipe.slides.fingerprint import whole_hash
from wsipipe.steps.annotation_files import AnnotationFolder
from wsipipe.steps.inference.current import current_heatmaps
from wsipipe.steps.inference.detections import detect, write_froc
from wsipipe.steps.inference.ground_truth import Outlines, TumourClasses, tumour_classes
from wsipipe.steps.inference.judged_maps import Arrays, drawn_maps, has_kept_maps, judged_maps, read_stored
from wsipipe.steps.inference.localisation import localisation_aucs, write_localisation
from wsipipe.steps.inference.placement import place_again
from wsipipe.steps.inference.scoring import Scoring
from wsipipe.workspace.arrays import read_arrays
from wsipipe.workspace.batch import for_each_slide, in_shard
from wsipipe.workspace.files import remove
from wsipipe.workspace.freshness import KnownSlide
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.predictions import HeatmapHeader, read_drawn
from wsipipe.workspace.records import VARIANT_SUFFIX, path_hints, read_record, without_id_suffix
from wsipipe.workspace.result_folder import ResultFolder


@dataclass(frozen=True)
class _Entry:
    """A heatmap with its annotations, which are None if their folder has gone."""

    header: HeatmapHeader
    outlines: Outlines | None

    @property
    def slide_id(self) -> str:
        return self.header.prediction.slide_id

    @property
    def name(self) -> str:
        return without_id_suffix(self.slide_id)

    @property
    def scan(self) -> str:
        """The same for a cohort slide and for that slide with other regions, of which only one may count."""
        return self.slide_id.removesuffix(VARIANT_SUFFIX)


class _Result(NamedTuple):
    """A slide's figures, with its detections if it counts in the FROC curve."""

    header: HeatmapHeader
    detections: np.ndarray | None


class Judging:
    """A slide keeps its folder of annotations until it is drawn with another. Call `judge_drawn` first."""

    def __init__(
        self, scoring: Scoring, results: ResultFolder[HeatmapHeader], given: AnnotationFolder | None, threads: int
    ) -> None:
        self._scoring, self._results, self._threads = scoring, results, threads
        self._given = Outlines(given) if given else None
        self._given_hint = path_hints(scoring.space, given.path)[1] if given else ""
        self._folders: dict[str, Outlines | None] = {"": self._given, self._given_hint: self._given}
        self._drawn_otherwise: list[str] = []

    def judge_drawn(self, slide_ids: Sequence[str], settings: HeatmapSettings, outcome: Outcome) -> None:
        """Store the results of the slides that this call drew or found up to date."""
        earlier = {entry.scan: entry for entry in self._entries()}
        own = [
            _Entry(header, self._given or self._outlines_of(header))
            for header in filter(None, map(self._results.header, slide_ids))
            if self._given or header.is_judged
        ]
        # Figures of different patches do not compare, so only a call on all of a folder's slides changes the patches.
        is_whole = bool(self._given) and self._covers_all(own, earlier, settings.shard, outcome)
        twins = [earlier[one.scan] for one in own if earlier.get(one.scan, one).slide_id != one.slide_id]
        if is_whole:
            for twin in twins:
                self._withdraw(twin.header)
        else:
            taken = {twin.scan for twin in twins}
            self._drawn_otherwise = [one.slide_id for one in own if one.scan in taken or has_kept_maps(one.header)]
            own = [entry for entry in own if entry.scan not in taken]
        classes = self._classes(list((earlier | {entry.scan: entry for entry in own}).values()))

        def store(entry: _Entry) -> None:
            self._store(entry, classes, settings.overlap or 0, takes_drawn_maps=is_whole)

        list(for_each_slide("Judging", own, store, outcome, self._threads))
        for counted in outcome.done, outcome.reused:
            counted[:] = [slide_id for slide_id in counted if slide_id not in outcome.failed]

    def write_tables(self) -> list[str]:
        """Write the AUCs and the FROC curve, and return the summary.

        A slide that this call did not draw is judged again if its annotations have changed. That is not stored,
        since another shard may be writing its file.
        """
        entries, summary = self._entries(), Outcome(self._results.folder)
        classes = self._classes(entries)
        judged = for_each_slide("Gathering", entries, lambda one: self._result(one, classes), summary, self._threads)
        found = {entry.slide_id: result for entry, result in judged}
        headers = {slide_id: result.header for slide_id, result in found.items()}
        counts = {slide_id: one.lesion_count for slide_id, one in headers.items() if one.lesion_count is not None}
        detections = {slide_id: one.detections for slide_id, one in found.items() if one.detections is not None}
        summary.lines.append(write_froc(summary.path, counts, detections))
        aucs = {slide_id: header.localisation for slide_id, header in headers.items() if header.localisation}
        write_localisation(summary.path, aucs, summary)
        self._describe(headers, classes, summary)
        return summary.lines

    def _entries(self) -> list[_Entry]:
        drawn = current_heatmaps(self._results.folder, self._scoring.attribution, self._scoring.inventory())
        return [_Entry(header, self._outlines_of(header)) for header in drawn.values() if header.is_judged]

    def _covers_all(self, own: list[_Entry], earlier: dict[str, _Entry], shard: str | None, outcome: Outcome) -> bool:
        """Whether this call named every slide of its shard that shares a folder of annotations with one of its own."""
        named = {entry.scan for entry in own} | {slide_id.removesuffix(VARIANT_SUFFIX) for slide_id in outcome.failed}
        folders = {self._given, *(earlier[scan].outlines for scan in named & earlier.keys())}
        in_reach = in_shard(earlier.values(), shard, lambda entry: entry.name)
        return all(entry.scan in named for entry in in_reach if entry.outlines in folders)

    def _outlines_of(self, header: HeatmapHeader) -> Outlines | None:
        """The slide's own folder or, if that has gone, the one that was given."""
        if (hint := header.annotations) not in self._folders:
            self._folders[hint] = self._given
            with suppress(WsipipeError):
                path = os.path.abspath(self._scoring.space.root / as_system(hint))  # noqa: PTH100 - as it was stored
                self._folders[hint] = Outlines(AnnotationFolder(path, "--annotations"))
        return self._folders[hint]

    def _classes(self, entries: Sequence[_Entry]) -> TumourClasses:
        target = self._scoring.model.target

        def outlined_shares() -> list[float]:
            is_outlined: list[list[bool]] = [[] for _ in target.classes]
            for entry in entries:
                if labelled := entry.header.prediction.labelled:
                    has_tumour = entry.outlines.has_tumour(entry.name) if entry.outlines else entry.header.localisation
                    is_outlined[int(labelled.value)].append(bool(has_tumour))
            return [sum(slides) / max(1, len(slides)) for slides in is_outlined]

        return tumour_classes(target, outlined_shares)

    @staticmethod
    def _key(entry: _Entry, outlines: Outlines, classes: TumourClasses) -> str:
        path, header = outlines.files.file_of(entry.name), entry.header
        return digest(header.key, header.prediction.labelled, path and whole_hash(path), outlines.names_tumour, classes)

    def _judged(self, entry: _Entry, outlines: Outlines, classes: TumourClasses, arrays: Arrays) -> _Result:
        space, header, maps = self._scoring.space, entry.header, judged_maps(arrays)
        header = replace(header, judgement_key=self._key(entry, outlines, classes), localisation={}, lesion_count=None)
        if not (record := read_record(space, entry.slide_id) or read_record(space, entry.name)):
            raise SlideError(f"{space.root} has no record of {entry.name}. Draw the slide again.")
        placed = place_again(KnownSlide(space, record), maps["coords"], header.patch_size_level0 or 0)
        labelled, has_file = header.prediction.labelled, entry.name in outlines.files.by_slide
        tumour = outlines.tumour_of(entry.name, placed.slide, is_labelled_free=classes.is_labelled_free(labelled))
        if tumour.is_empty and not classes.may_be_free(labelled, has_file=has_file):
            return _Result(header, None)
        evidence = maps["evidence"][:, classes.columns].max(1)
        lesion_count, detections = detect(placed, evidence, tumour)
        scores = {"attention": maps["attention"], "evidence": evidence}
        aucs = {} if tumour.is_empty else localisation_aucs(placed, scores, tumour)
        return _Result(replace(header, localisation=aucs, lesion_count=lesion_count), detections)

    def _store(self, entry: _Entry, classes: TumourClasses, overlap: float, *, takes_drawn_maps: bool) -> None:
        if not (outlines := entry.outlines):
            return
        stored, hint = entry.header, self._given_hint or entry.header.annotations
        keeps_maps = has_kept_maps(stored) and not takes_drawn_maps
        is_current = (stored.judgement_key, stored.annotations) == (self._key(entry, outlines, classes), hint)
        if is_current and keeps_maps == has_kept_maps(stored):
            return
        arrays = read_stored(self._results, stored)
        arrays.pop("detections", None)
        arrays = arrays if keeps_maps else drawn_maps(arrays)
        header, detections = self._judged(entry, outlines, classes, arrays)
        header = replace(header, annotations=hint, judged_overlap=stored.judged_overlap if keeps_maps else overlap)
        if detections is not None:
            arrays["detections"] = detections
        self._results.write(entry.slide_id, header, arrays)

    def _withdraw(self, header: HeatmapHeader) -> None:
        slide_id = header.prediction.slide_id
        if self._results.is_intact(slide_id, header):
            unjudged = replace(header, annotations="", judgement_key="", localisation={}, lesion_count=None)
            self._results.write(slide_id, unjudged, drawn_maps(read_stored(self._results, header)))
        else:
            remove(self._results.path(slide_id))

    def _result(self, entry: _Entry, classes: TumourClasses) -> _Result:
        header, outlines = entry.header, entry.outlines
        if outlines and header.judgement_key != self._key(entry, outlines, classes):
            return self._judged(entry, outlines, classes, read_stored(self._results, header))
        if header.annotations and not header.judgement_key:
            raise SlideError("its maps have changed, and its annotations have gone. Give --annotations again.")
        stored = read_arrays(self._results.path(entry.slide_id), "detections", header=header)
        return _Result(header, stored.get("detections"))

    def _describe(self, headers: dict[str, HeatmapHeader], classes: TumourClasses, summary: Outcome) -> None:
        names = self._scoring.model.target.classes
        if names and any(header.judgement_key for header in headers.values()):
            summary.lines.append(f"Judged as evidence for tumour: {', '.join(names[one] for one in classes.tumour)}")
        ignored = self._given.ignored_classes() if self._given else []
        summary.name_all("Classes of outlines that were not taken for tumour; add that word to any that is", ignored)
        gone = (hint for hint, outlines in self._folders.items() if hint and outlines is None)
        summary.name_all("Folders of annotations that have gone, so that their figures are as last judged", gone)
        bare = {slide_id: header for slide_id, header in headers.items() if not header.localisation}
        free = [slide_id for slide_id, header in bare.items() if header.lesion_count is not None]
        summary.name_all("Without an outline of tumour, so free of tumour in the FROC curve", free)
        unknown = (slide_id for slide_id, header in bare.items() if header.lesion_count is None)
        summary.name_all("Without one but not known to be free of tumour, so left out of it", unknown)
        at_odds = (
            slide_id
            for slide_id, header in headers.items()
            if header.localisation and classes.is_labelled_free(header.prediction.labelled)
        )
        summary.name_all("Labelled as free of tumour, but counted with the tumour that is outlined on them", at_odds)
        summary.name_all("Left out of the figures", (f"{name} ({reason})" for name, reason in summary.failed.items()))
        judged = {header.prediction.slide_id for header in read_drawn(summary.path) if header.is_judged}
        outdated = sorted(judged - headers.keys() - summary.failed.keys())
        summary.name_all("Left out of the figures until drawn again, as their scores are out of date", outdated)
        summary.name_all(
            "Judged on their earlier patches, until all the slides are drawn alike with --annotations",
            self._drawn_otherwise,
        )
        if len({header.judged_overlap for header in headers.values() if header.annotations}) > 1:
            summary.lines.append("The figures mix maps of different --overlap. Draw all the slides with the same one.")
