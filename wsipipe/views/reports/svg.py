"""Draws curves as inline SVG.

No user's text reaches matplotlib. Titles and legends are HTML, so the browser finds fonts for every script,
and a `$` in a name is never read as mathematics.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Literal

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from wsipipe.results import Curve

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c8c8c")
_MAX_BANDS = 4
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "wsipipe",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a94a3",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceff3",
}


@dataclass(frozen=True)
class Chart:
    """A drawing, with the text that the page puts around it."""

    title: str
    svg: Markup
    legend: dict[str, str]  # name -> colour
    caption: str


def draw(
    title: str,
    curves: Sequence[Curve],
    labels: tuple[str, str],
    caption: str = "",
    *,
    kind: Literal["lines", "steps", "points", "epochs"] = "lines",
    unit_axes: str = "",
    diagonal: bool = False,
    colour_order: Sequence[str] = (),
) -> Chart:
    """Curves with one name share a colour. The axes named in `unit_axes` ("x", "y") run from 0 to 1.

    Charts with the same `colour_order` give a name the same colour.
    """
    names = [curve.name for curve in curves]
    colours = dict(zip(dict.fromkeys([*colour_order, *names]), cycle(_COLOURS)))
    legend = {name: colours[name] for name in names}
    svg = io.StringIO()
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(4, 3.1))
        axes = figure.add_axes((0.16, 0.14, 0.81, 0.83), xlabel=labels[0], ylabel=labels[1])
        for curve in curves:
            colour = legend[curve.name]
            if kind == "points":
                axes.plot(curve.x, curve.y, "o", color=colour, markersize=4, alpha=0.8 if curve.low else 0.4, mew=0)
                if curve.low:
                    axes.vlines(curve.x, curve.low, curve.high, color=colour, alpha=0.4)
            elif kind == "epochs":
                axes.plot(curve.x, curve.y, color=colour, linewidth=1, alpha=0.7, marker=".", markersize=3)
                axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            else:
                step: Literal["post"] | None = "post" if kind == "steps" else None
                axes.plot(curve.x, curve.y, color=colour, drawstyle="steps-post" if step else "default")
                if len(curves) <= _MAX_BANDS:
                    axes.fill_between(curve.x, curve.low, curve.high, color=colour, alpha=0.15, lw=0, step=step)
        axes.set(**{f"{axis}lim": (-0.02, 1.02) for axis in unit_axes})
        if diagonal:
            ends = min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1])
            axes.plot(ends, ends, "--", color="#8a94a3", linewidth=0.8, zorder=1)
            axes.set(xlim=ends, ylim=ends)
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Chart(title, Markup(svg.getvalue()[svg.getvalue().index("<svg") :]), legend, caption)
