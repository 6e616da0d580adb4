"""The kinds of figure: curves, points, Kaplan-Meier curves and forest plots."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from wsipipe.results import AtRisk, Curve, Estimate
from wsipipe.views.exhibits.canvas import (
    GREY,
    LINE_IN,
    Canvas,
    Figure,
    house_style,
    legend_height_in,
    line_style,
    shortened,
)
from wsipipe.views.exhibits.digits import estimate_text
from wsipipe.views.exhibits.palette import COLOURS

_AXES_IN = (3.3, 2.7)
_MOST_BANDS = 4
_MOST_CURVES = 40
_MOST_FOREST_ROWS = 40
_LETTER_IN = 0.075
_UNIT_RANGE = (-0.02, 1.02)


class Labels(NamedTuple):
    """A figure's file name, its title and caption on the page, and its axes' labels."""

    name: str
    title: str
    x: str
    y: str = ""
    caption: str = ""


def _cut_short(caption: str, shown: int, total: int) -> str:
    return f"{caption} Only the first {shown} of {total} are drawn." if total > shown else caption


def curves_figure(
    labels: Labels,
    curves: Sequence[Curve],
    *,
    kind: Literal["lines", "points", "epochs"] = "lines",
    unit_axes: str = "",
    diagonal: bool = False,
    colour_order: Sequence[str] = (),
) -> Figure:
    """Curves with one name share a colour. The axes named in `unit_axes` ("x", "y") run from 0 to 1.

    Figures with the same `colour_order` give a name the same colour.
    """
    caption, curves = _cut_short(labels.caption, _MOST_CURVES, len(curves)), curves[:_MOST_CURVES]
    names = list(dict.fromkeys(curve.name for curve in curves))
    order = list(dict.fromkeys([*colour_order, *names]))
    with house_style():
        canvas = Canvas(_AXES_IN, below_in=legend_height_in(names))
        axes, has_bands = canvas.axes, len(curves) <= _MOST_BANDS
        drawn = {curve.name: _draw(axes, curve, order.index(curve.name), kind, has_bands) for curve in curves}
        axes.set(xlabel=shortened(labels.x), ylabel=labels.y, **{f"{axis}lim": _UNIT_RANGE for axis in unit_axes})
        if diagonal:
            ends = min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1])
            axes.plot(ends, ends, "--", color=GREY, linewidth=0.8, zorder=1)
            axes.set(xlim=ends, ylim=ends)
        canvas.add_legend(drawn)
        return canvas.finish(labels.name, labels.title, caption)


def _draw(axes: Axes, curve: Curve, index: int, kind: str, has_band: bool) -> Artist:
    style = line_style(index)
    if kind == "points":
        if curve.low:
            axes.vlines(curve.x, curve.low, curve.high, color=style["color"], alpha=0.4)
        return axes.plot(curve.x, curve.y, "o", color=style["color"], ms=4, alpha=0.8 if curve.low else 0.4, mew=0)[0]
    if kind == "epochs":
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        return axes.plot(curve.x, curve.y, **style, linewidth=1, alpha=0.7, marker=".", markersize=3)[0]
    if has_band and curve.low:
        axes.fill_between(curve.x, curve.low, curve.high, color=style["color"], alpha=0.15, lw=0)
    return axes.plot(curve.x, curve.y, **style)[0]


def kaplan_meier_figure(labels: Labels, curves: Sequence[Curve], at_risk: AtRisk | None, remark: str = "") -> Figure:
    """With the numbers at risk under the axis. Without them, `curves` are several models' pairs of risk groups."""
    names, table_in = [curve.name for curve in curves], LINE_IN * (len(at_risk.counts) + 1.3) if at_risk else 0
    with house_style():
        canvas = Canvas(_AXES_IN, left_in=1.0, right_in=0.25, below_in=legend_height_in(names) + table_in)
        axes, drawn = canvas.axes, dict[str, Artist]()
        models = list(dict.fromkeys(name.rpartition(", ")[0] for name in names))
        for index, curve in enumerate(curves):
            model, _, group = curve.name.rpartition(", ")
            style = line_style(index if at_risk else models.index(model) % len(COLOURS))
            if at_risk:
                axes.fill_between(curve.x, curve.low, curve.high, color=style["color"], alpha=0.15, lw=0, step="post")
                heights = np.take(curve.y, np.searchsorted(curve.x, np.multiply(curve.marks, 1 + 1e-4), "right") - 1)
                axes.plot(curve.marks, heights, "|", color=style["color"], markersize=4, markeredgewidth=0.6)
            elif group.startswith("high"):
                style["linestyle"] = "--"
            drawn[curve.name] = axes.plot(curve.x, curve.y, **style, drawstyle="steps-post")[0]
        axes.set(xlabel=shortened(labels.x), ylabel=labels.y, ylim=_UNIT_RANGE)
        axes.text(0.98, 0.98, remark, transform=axes.transAxes, ha="right", va="top", fontsize=8)
        if at_risk:
            _write_numbers_at_risk(axes, at_risk)
        canvas.add_legend(drawn)
        return canvas.finish(labels.name, labels.title, labels.caption)


def _write_numbers_at_risk(axes: Axes, at_risk: AtRisk) -> None:
    def height(line: int) -> float:
        return -(0.65 + LINE_IN * line) / _AXES_IN[1]

    axes.set_xticks(at_risk.times)
    axes.text(-0.28, height(0), "Number at risk", transform=axes.transAxes, weight="bold", fontsize=8)
    for index, (name, counts) in enumerate(at_risk.counts.items()):
        axes.text(-0.28, height(index + 1), name, transform=axes.transAxes, color=COLOURS[index], fontsize=8)
        for time, count in zip(at_risk.times, counts, strict=True):
            axes.text(
                time, height(index + 1), str(count), transform=axes.get_xaxis_transform(), ha="center", fontsize=8
            )


def forest_figure(
    labels: Labels, estimates: Mapping[str, Estimate], reference: float | None, *, is_ratio: bool = False
) -> Figure:
    """A line for each estimate and its interval, beside a dashed one at `reference`."""
    caption = _cut_short(labels.caption, _MOST_FOREST_ROWS, len(estimates))
    shown = list(estimates.items())[:_MOST_FOREST_ROWS]
    names, texts = [shortened(name) for name, _ in shown], [estimate_text(estimate) for _, estimate in shown]
    left_in, right_in = (0.25 + _LETTER_IN * max(map(len, column)) for column in (names, texts))
    with house_style():
        canvas = Canvas((3, 0.26 * len(shown) + 0.1), left_in=left_in, right_in=right_in)
        axes = canvas.axes
        for row, ((_, estimate), text) in enumerate(zip(shown, texts, strict=True)):
            if estimate.low is not None and estimate.high is not None:
                axes.plot([estimate.low, estimate.high], [row, row], color=COLOURS[0])
            if estimate.value is not None:
                axes.plot(estimate.value, row, "s", color=COLOURS[0], markersize=5)
            axes.text(1.03, row, text, transform=axes.get_yaxis_transform(), va="center")
        if reference is not None:
            axes.axvline(reference, linestyle="--", color=GREY, linewidth=0.8)
        if is_ratio:
            _use_ratio_axis(axes)
        axes.set(xlabel=labels.x, ylim=(len(shown) - 0.4, -0.6))
        axes.set_yticks(range(len(shown)), names)
        axes.tick_params(left=False)
        return canvas.finish(labels.name, labels.title, caption)


def _use_ratio_axis(axes: Axes) -> None:
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(
        LogLocator(subs=(1, 1.5, 2, 3, 5, 7) if high / low < 5 else (1, 2, 5) if high / low < 200 else (1,))
    )
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
