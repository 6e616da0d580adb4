"""One page of many slides' predictions. It holds its own pictures and names no path, so it can be sent on."""

from collections.abc import Sequence
from typing import NamedTuple

from wsipipe.results import Target, counted
from wsipipe.views.exhibits.digits import rough
from wsipipe.views.pages import render
from wsipipe.views.summary import task_title
from wsipipe.views.thumbnails import embedded
from wsipipe.views.verdict import SYNTHETIC_WARNING, Standing

MOST_PICTURED = 120  # which keeps the page small enough for an email


class BestPatch(NamedTuple):
    """`corner_px` is x and y at level 0."""

    evidence: float
    corner_px: list[int]
    jpeg: bytes


class Glimpse(NamedTuple):
    """A slide beside its evidence for `preview_of`, and its best patches by what they speak for."""

    preview_jpeg: bytes
    preview_of: str
    patches: dict[str, list[BestPatch]]


class IndexEntry(NamedTuple):
    """A slide of the index."""

    standing: Standing
    details: list[str]
    glimpse: Glimpse | None


def index_page(model_name: str, target: Target, entries: Sequence[IndexEntry], *, is_synthetic: bool) -> str:
    """In the order given."""
    return render(
        "heatmap_index.html",
        model=model_name,
        task=task_title(target),
        has_classes=bool(target.classes),
        entries=entries,
        labelled=sum(bool(entry.standing.label) for entry in entries),
        wrong=sum(entry.standing.wrong for entry in entries),
        warning=SYNTHETIC_WARNING * is_synthetic,
        counted=counted,
        embedded=embedded,
        rough=rough,
    )
