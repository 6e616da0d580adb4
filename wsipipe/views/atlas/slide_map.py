"""The map of an atlas's slides: its dots, and the ways to colour them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wsipipe.views.atlas.contents import Atlas, SlideFindings
from wsipipe.views.exhibits.palette import COLOURS

MOST_DOTS = 5000
_UNKNOWN, _RIGHT, _FAIR, _WRONG = "#cfd4dc", "#56b4e9", "#e69f00", "#b2182b"


class Colouring(NamedTuple):
    """Each dot's entry in a legend, and the entries' colours."""

    entries: list[str]
    colours: dict[str, str]


def drawn_slides(atlas: Atlas) -> list[SlideFindings]:
    """All, or a random sample of very many. The worst errors come last, and so lie on top."""
    drawn = np.random.default_rng(0).permutation(len(atlas.slides))[:MOST_DOTS]
    return sorted((atlas.slides[index] for index in drawn), key=lambda slide: slide.standing.wrong)


def _colouring(entries: list[str], colours: dict[str, str]) -> Colouring:
    used = set(entries)
    legend = {entry: colour for entry, colour in colours.items() if entry in used}
    return Colouring(entries, legend | dict.fromkeys(sorted(used - colours.keys()), _UNKNOWN))


def _by_commonest(names: Sequence[str | None], order: Sequence[str], nameless: str, others: str) -> Colouring:
    commonest = {name for name, _ in Counter(filter(None, names)).most_common(len(COLOURS))}
    entries = [name if name in commonest else others if name else nameless for name in names]
    return _colouring(entries, dict(zip((name for name in order if name in commonest), COLOURS, strict=False)))


def _by_error(atlas: Atlas, slides: Sequence[SlideFindings]) -> Colouring:
    errors = [slide.standing.error for slide in slides]
    if atlas.target.classes:
        limits, colours = [0.0], {"right": _RIGHT, "wrong": _WRONG}
    else:
        limits = np.quantile([error for error in errors if error is not None] or [0], (0.5, 0.9)).tolist()
        colours = {"the smaller half of errors": _RIGHT, "larger": _FAIR, "the worst tenth": _WRONG}
    names = list(colours)
    return _colouring(
        ["not held out" if error is None else names[np.searchsorted(limits, error)] for error in errors], colours
    )


def colourings(atlas: Atlas, slides: Sequence[SlideFindings]) -> dict[str, Colouring]:
    """By "label", "site" and "error"."""
    titles = [group.title for group in atlas.groups]
    labels = [None if slide.group is None else titles[slide.group] for slide in slides]
    sites = [slide.site for slide in slides]
    return {
        "label": _by_commonest(labels, list(dict.fromkeys(titles)), "censored before then", "other classes"),
        "site": _by_commonest(sites, sorted(set(filter(None, sites))), "no site given", "smaller sites"),
        "error": _by_error(atlas, slides),
    }
