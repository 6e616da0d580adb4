"""What every figure shares: its style, its colours, its legend, and its files with editable text."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import matplotlib.figure
from markupsafe import Markup
from matplotlib import font_manager
from matplotlib.artist import Artist

from wsipipe.views.exhibits.palette import COLOURS

GREY = "#8a94a3"
LINE_IN = 0.19  # the height of a line of text, in inches
_DASHES = ("-", "--", ":", "-.")
_LONGEST_NAME = 52
_SHORT_NAME = 22
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "wsipipe",
    "pdf.fonttype": 42,
    "text.parse_math": False,  # a `$` in a name is text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceff3",
}


@dataclass(frozen=True)
class Figure:
    """A drawing with its legend, and the text that a page puts around it. `name` is its files'."""

    name: str
    title: str
    caption: str
    svg: bytes
    pdf: bytes
    is_wide: bool

    @property
    def inline(self) -> Markup:
        """For a page. matplotlib has escaped its text."""
        return Markup(self.svg[self.svg.index(b"<svg") :].decode())

    def files(self) -> dict[str, bytes]:
        """By file name."""
        return {f"{self.name}.svg": self.svg, f"{self.name}.pdf": self.pdf}


class Canvas:
    """One pair of axes, placed in inches, since measuring the text for an automatic layout would double the time."""

    def __init__(
        self, size_in: tuple[float, float], *, left_in: float = 0.65, right_in: float = 0.15, below_in: float = 0
    ) -> None:
        """`size_in` is that of the axes. `below_in` is room under their label."""
        (width, height), bottom = size_in, 0.5 + below_in
        self._size_in = left_in + width + right_in, bottom + height + 0.1
        self._figure = matplotlib.figure.Figure(figsize=self._size_in)
        across, up = self._size_in
        self.axes = self._figure.add_axes((left_in / across, bottom / up, width / across, height / up))

    def add_legend(self, entries: dict[str, Artist]) -> None:
        """At the foot, in the room that `legend_height_in` gives."""
        names, columns = list(map(shortened, entries)), _legend_columns(list(entries))
        self._figure.legend(
            list(entries.values()), names, loc="lower center", ncols=columns, frameon=False, labelspacing=0.4
        )

    def finish(self, name: str, title: str, caption: str) -> Figure:
        """Draw it, with no date in it, so that the same figures give the same files."""
        svg, pdf = io.BytesIO(), io.BytesIO()
        self._figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        self._figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        return Figure(name, title, caption, svg.getvalue(), pdf.getvalue(), is_wide=self._size_in[0] > 6)


@contextmanager
def house_style() -> Iterator[None]:
    """Without the user's own matplotlibrc. A script that no installed font has is still right in the SVG."""
    other_scripts = sorted({font.name for font in font_manager.fontManager.ttflist if "Sans CJK" in font.name})
    style: Any = matplotlib.rcParamsDefault | _STYLE | {"font.family": ["DejaVu Sans", *other_scripts, "sans-serif"]}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def line_style(index: int) -> dict[str, Any]:
    """A colour of its own for each of the first ten, and after them other dashes."""
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": _DASHES[index // len(COLOURS) % len(_DASHES)]}


def shortened(name: str) -> str:
    """On one line, and without its middle if it is long: the two ends of a name tell most."""
    name, half = " ".join(name.split()), _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def _legend_columns(names: Sequence[str]) -> int:
    return 2 if all(len(name) <= _SHORT_NAME for name in names) else 1


def legend_height_in(names: Sequence[str]) -> float:
    """The room that these names need."""
    return 0.12 + LINE_IN * -(-len(names) // _legend_columns(names))
