"""An atlas as one page that works offline, and in a few lines of text."""

from functools import partial

from wsipipe.results import counted
from wsipipe.stats.patterns import LEAST_PATIENTS, ODDS_OF_A_FLAG
from wsipipe.views.atlas.contents import Atlas, PatternFindings
from wsipipe.views.atlas.slide_map import colourings, drawn_slides
from wsipipe.views.exhibits.digits import UNDEFINED, estimate_text, rough
from wsipipe.views.exhibits.palette import PATTERN_COLOURS
from wsipipe.views.pages import render
from wsipipe.views.summary import task_title
from wsipipe.views.thumbnails import embedded
from wsipipe.views.verdict import SYNTHETIC_WARNING, evidence_names

_PATTERNS_IN_SUMMARY = 3


def _percent(share: float | None) -> str:
    if share is None:
        return UNDEFINED
    return f"{share:.0%}" if share >= 0.1 or not share else f"{rough(100 * share)}%"


def _main_output(pattern: PatternFindings) -> int:
    """The positive class or the only output, and else the class that the pattern speaks for most."""
    values = [estimate.value or 0 for estimate in pattern.evidence]
    return len(values) - 1 if len(values) <= 2 else values.index(max(values))


def pattern_title(atlas: Atlas, pattern: PatternFindings) -> str:
    """Such as "0.42% of the tissue; evidence for tumor 4.1 (3.8 to 4.4); mostly from site A"."""
    output = _main_output(pattern)
    evidence = f"evidence for {evidence_names(atlas.target)[output]} {estimate_text(pattern.evidence[output])}"
    flags = [f"mostly from {kind} {flag.source}" for kind, flag in pattern.flags.items()]
    remarks = [evidence if pattern.held_out_patients else "in no held-out slide", *flags]
    return "; ".join([f"{_percent(pattern.share)} of the tissue", *remarks])


def summary_lines(atlas: Atlas) -> list[str]:
    """The strongest patterns, and those that may be artefacts."""
    lines = [f"{counted(len(atlas.patterns), 'pattern')}. The strongest:"]
    strongest = enumerate(atlas.patterns[:_PATTERNS_IN_SUMMARY])
    lines += [f"  {number}: {pattern_title(atlas, pattern)}" for number, pattern in strongest]
    if flagged := [str(number) for number, pattern in enumerate(atlas.patterns) if pattern.flags]:
        lines.append(f"Patterns that come mostly from one site, scanner or slide: {', '.join(flagged)}")
    return lines


def _bar_position(value: float, ends: tuple[float, float]) -> float:
    """In percent of a bar's width."""
    return round(100 * min(1, max(0, (value - ends[0]) / (ends[1] - ends[0]))), 1)


def atlas_page(atlas: Atlas, failures: int) -> str:
    """`failures` is the number of slides that are missing from it, or from its pictures."""
    values = [0, *(estimate.value or 0 for pattern in atlas.patterns for estimate in pattern.evidence)]
    margin = (max(values) - min(values)) / 10 or 1
    slides = drawn_slides(atlas)
    return render(
        "atlas.html",
        atlas=atlas,
        failures=failures,
        task=task_title(atlas.target),
        outputs=evidence_names(atlas.target),
        labels={slide.standing.slide_id: slide.standing.label for slide in atlas.slides},
        patients=len({slide.case_id for slide in atlas.slides}),
        held_out=sum(slide.by_attention is not None for slide in atlas.slides),
        has_pictures=any(patch.jpeg for patches in atlas.examples for patch in patches),
        has_sites=any(slide.site for slide in atlas.slides),
        dots=slides,
        colourings=colourings(atlas, slides),
        colours=PATTERN_COLOURS,
        synthetic_warning=SYNTHETIC_WARNING,
        least_patients=LEAST_PATIENTS,
        odds_of_a_flag=ODDS_OF_A_FLAG,
        at=partial(_bar_position, ends=(min(values) - margin, max(values) + margin)),
        main_output=_main_output,
        percent=_percent,
        counted=counted,
        embedded=embedded,
        estimate_text=estimate_text,
        rough=rough,
    )
