"""Makes an atlas, and stores it."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from wsipipe.mil.patterns import Patterns, find_patterns
from wsipipe.progress import Progress
from wsipipe.resources import cpu_allowance, memory_budget_bytes
from wsipipe.settings import ExplainSettings
from wsipipe.slides.fingerprint import whole_hash
from wsipipe.steps.atlas.findings import label_groups, pattern_findings, slide_findings, strongest_first
from wsipipe.steps.atlas.gallery import Gallery, find_scanners
from wsipipe.steps.atlas.members import Member
from wsipipe.steps.atlas.passes import Passes
from wsipipe.steps.atlas.tally import SlideTally
from wsipipe.steps.devices import find_devices, torch_threads
from wsipipe.steps.inference.model import Model
from wsipipe.views.atlas.contents import Atlas, Extremes
from wsipipe.views.atlas.page import atlas_page, pattern_title, summary_lines
from wsipipe.views.atlas.tables import patches_csv, patterns_csv, slides_csv
from wsipipe.views.summary import main_figure
from wsipipe.workspace import explanations
from wsipipe.workspace.arrays import read_arrays
from wsipipe.workspace.bag_files import useful_threads
from wsipipe.workspace.explanations import Explanation, SlidePatterns
from wsipipe.workspace.files import remove, write_bytes, write_json
from wsipipe.workspace.freshness import KnownSlide
from wsipipe.workspace.outcome import Outcome

_WITHOUT_ATTENTION = ("linear", "mean", "max")
_PATTERNS_IN_MEMORY_BYTES = 2**25


def write_explanation(
    model: Model,
    members: Sequence[Member],
    slides: Mapping[str, KnownSlide],
    key: str,
    settings: ExplainSettings,
    outcome: Outcome,
) -> Explanation:
    """To `outcome.path`. `slides` are those that can give pictures."""
    folder, failures_before = outcome.path, len(outcome.failed)
    folder.mkdir(parents=True, exist_ok=True)
    # Patterns get their numbers from their evidence, which is known only after the last slide.
    with tempfile.SpooledTemporaryFile(_PATTERNS_IN_MEMORY_BYTES, dir=str(folder)) as waiting:
        with torch_threads(settings.threads or useful_threads([member.files for member in members])):
            passes = Passes(model, members, memory_budget_bytes(settings.memory_gb), outcome)
            patterns = find_patterns(passes.sample(), find_devices(settings.gpu)[0])
            tallies = passes.tally(patterns, waiting.write)
        order = strongest_first(tallies)
        numbers = np.full(len(tallies[0].counts), -1, np.int16)
        numbers[order] = range(len(order))
        tallies = [tally.renumbered(order) for tally in tallies]
        patterns_hash = _write_patterns(folder, patterns, numbers, tallies)
        waiting.seek(0)
        of_slides = (numbers[np.frombuffer(waiting.read(one.file.header.patch_count), np.uint8)] for one in tallies)
        _write_slides(SlidePatterns(folder, patterns_hash), tallies, of_slides)

    atlas = _atlas(model, tallies, slides, settings.threads or cpu_allowance(), outcome)
    texts = {
        explanations.PATTERNS_TABLE: patterns_csv(atlas),
        explanations.PATCHES_TABLE: patches_csv(atlas),
        explanations.SLIDES_TABLE: slides_csv(atlas),
        explanations.PAGE_FILE: atlas_page(atlas, failures=len(outcome.failed)),
    }
    for name, text in texts.items():
        write_bytes(folder / name, text.encode())
    explanation = Explanation(
        key=key if len(outcome.failed) == failures_before else "",
        model_key=model.card.key,
        patterns_hash=patterns_hash,
        slide_ids=[tally.slide_id for tally in tallies],
        titles=[pattern_title(atlas, pattern) for pattern in atlas.patterns],
        lines=summary_lines(atlas),
    )
    write_json(folder / explanations.SUMMARY_FILE, explanation)
    return explanation


def _write_patterns(folder: Path, patterns: Patterns, numbers: np.ndarray, tallies: Sequence[SlideTally]) -> str:
    """Return the file's hash. A cluster that took no patch of the cohort takes none of another slide."""
    arrays = {name: values.cpu().numpy() for name, values in patterns._asdict().items()}
    arrays["counts"] = np.array([tally.counts for tally in tallies], np.int32)
    arrays["of_cluster"] = numbers[arrays["of_cluster"]]
    is_used = arrays["of_cluster"] >= 0
    arrays |= {name: arrays[name][is_used] for name in ("centres", "log_shares", "of_cluster")}
    contiguous = {name: np.ascontiguousarray(values) for name, values in arrays.items()}
    write_bytes(folder / explanations.PATTERNS_FILE, safetensors.numpy.save(contiguous))
    return whole_hash(folder / explanations.PATTERNS_FILE)


def _write_slides(stored: SlidePatterns, tallies: Sequence[SlideTally], patterns: Iterable[np.ndarray]) -> None:
    progress = Progress("Writing", len(tallies), "slides")
    for tally, of_patches in zip(tallies, patterns, strict=True):
        coordinates = read_arrays(tally.file.path, "coords", "coords_um", header=tally.file.header)
        stored.write(tally.slide_id, tally.file, {**coordinates, "pattern": of_patches})
        progress.advance()
    for stale in set(stored.folder.glob("*.h5")) - {stored.path(tally.slide_id) for tally in tallies}:
        remove(stale)


def _atlas(
    model: Model, tallies: Sequence[SlideTally], slides: Mapping[str, KnownSlide], threads: int, outcome: Outcome
) -> Atlas:
    card, target = model.card, model.target
    groups, group_of_slide = label_groups(target, [tally.bag for tally in tallies])
    scanners = find_scanners(slides.values(), threads, outcome)
    patterns = pattern_findings(tallies, len(groups), group_of_slide, scanners)
    gallery = Gallery(tallies, {slide_id: slides[slide_id] for slide_id in scanners})
    examples = [gallery.examples(pattern) for pattern in range(len(patterns))]
    # Of two classes, evidence for one is evidence against the other.
    outputs = range(len(target.classes)) if len(target.classes) > 2 else [len(target.classes) // 2]
    extremes = [
        Extremes(output, against, gallery.extremes(output, len(outputs), against=against))
        for output in outputs
        for against in (False, True)
    ]
    gallery.fill_in(threads, outcome)
    return Atlas(
        model=model.name,
        target=target,
        figure=main_figure(model.evaluation),
        has_attention=card.network not in _WITHOUT_ATTENTION,
        has_covariates=bool(card.recipe.covariates),
        is_synthetic=card.is_synthetic,
        knows_scanners=bool(scanners),
        groups=groups,
        patterns=patterns,
        examples=examples,
        extremes=extremes,
        slides=slide_findings(card, tallies, group_of_slide),
    )
