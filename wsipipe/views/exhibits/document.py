"""A page of sections, each with text, figures and tables. It works offline, prints whole, and fits a phone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wsipipe.results import Estimate
from wsipipe.views.exhibits.canvas import Figure
from wsipipe.views.exhibits.digits import estimate_texts
from wsipipe.views.exhibits.table import Table
from wsipipe.views.pages import render


class Headline(NamedTuple):
    """A figure in large type."""

    title: str
    text: str
    remarks: Sequence[str] = ()

    @classmethod
    def of(cls, title: str, estimate: Estimate, *remarks: str) -> "Headline":
        """With its interval as the first remark."""
        value, interval = estimate_texts(estimate)
        text = "undefined" if estimate.value is None else value
        return cls(title, text, [f"95% interval {interval}", *remarks] if interval else remarks)


@dataclass(frozen=True)
class Section:
    """Its parts are shown in the order of these fields. A table without rows is left out."""

    title: str
    warnings: Sequence[str] = ()
    paragraphs: Sequence[str] = ()
    headlines: Sequence[Headline] = ()
    figures: Sequence[Figure] = ()
    tables: Sequence[Table] = ()


@dataclass(frozen=True)
class Document:
    """`figure_folder` and `table_folder` are where their files lie, from the page: empty, or ending in a slash."""

    title: str
    subtitle: str
    sections: Sequence[Section]
    figure_folder: str = ""
    table_folder: str = ""

    def html(self) -> str:
        """The page holds all that it shows."""
        return render("document.html", document=self)

    def exhibit_files(self) -> dict[str, bytes]:
        """Each figure as SVG and PDF, and each table as CSV, by path from the page."""
        files: dict[str, bytes] = {}
        for section in self.sections:
            for figure in section.figures:
                files |= {self.figure_folder + name: content for name, content in figure.files().items()}
            for table in (table for table in section.tables if table.rows):
                files |= {self.table_folder + name: content for name, content in table.files().items()}
        return files
