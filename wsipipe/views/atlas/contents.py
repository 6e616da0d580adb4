"""All that an atlas shows, as plain values. Shares run from 0 to 1."""

from dataclasses import dataclass
from typing import NamedTuple

from wsipipe.results import Estimate, Target
from wsipipe.views.verdict import Standing


class LabelGroup(NamedTuple):
    """A class, or a range of values or outcomes. `key` names its column in a table."""

    key: str
    title: str


class Flag(NamedTuple):
    """A site, scanner or slide that a pattern mostly comes from, with its shares of the pattern and of all tissue."""

    source: str
    share: float
    share_of_tissue: float


class PatternFindings(NamedTuple):
    """Attention and evidence are from held-out slides, and the rest from all."""

    share: float
    group_shares: list[float | None]
    attention_share: float
    evidence: list[Estimate]  # for each output
    patches: int
    patients: int
    held_out_patients: int
    flags: dict[str, Flag]  # by "slide", "site" or "scanner"


@dataclass
class Patch:
    """One row of a slide's features. Its place and picture are filled in as far as they can be."""

    slide_id: str
    row: int
    evidence: float | None
    corner_px: list[int] | None = None
    jpeg: bytes = b""


class Extremes(NamedTuple):
    """The patches that speak most for one output, or against it."""

    output: int
    against: bool
    patches: list[Patch]


class SlideFindings(NamedTuple):
    """A slide's x and y in the two maps, and the share of it that each pattern covers."""

    standing: Standing
    case_id: str
    site: str | None
    group: int | None
    by_tissue: list[float]
    by_attention: list[float] | None  # None unless it was held out
    shares: list[float]


class Atlas(NamedTuple):
    """A pattern's number is its place in `patterns` and `examples`."""

    model: str
    target: Target
    figure: str  # the model's held-out result, in words
    has_attention: bool
    has_covariates: bool
    is_synthetic: bool
    knows_scanners: bool
    groups: list[LabelGroup]
    patterns: list[PatternFindings]
    examples: list[list[Patch]]
    extremes: list[Extremes]
    slides: list[SlideFindings]
