"""A table that is shown on a page with few digits, and saved as CSV with all of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from wsipipe.results import METRIC_TITLES, Estimate
from wsipipe.views.exhibits.digits import UNDEFINED, estimate_texts, p_value_text, rough
from wsipipe.views.tables import Row, column_names, csv_text

Entry = str | int | float | Estimate | None

_COLUMNS_ON_PAPER = 12
_LONGEST_WHOLE_WORD, _LETTERS_ON_PAPER = 14, 100
_P_VALUE_TITLES = {"p_value": "p", "p_holm": "p, corrected"}
_TITLES = METRIC_TITLES | _P_VALUE_TITLES | {"slide_id": "Slide", "case_id": "Patient", "risk_cutoff": "Risk cut-off"}


class ShownCell(NamedTuple):
    """`small` goes under or beside the text. `shade` runs from 0 to 1."""

    text: str
    small: str = ""
    is_number: bool = True
    shade: float = 0

    @property
    def has_long_word(self) -> bool:
        """Whether it may have to be broken within a word."""
        return any(len(word) > _LONGEST_WHOLE_WORD for word in self.text.split())


@dataclass(frozen=True)
class Table:
    """`name` is its file's. A column's key is its heading in the file, and `titles` may give another for the page."""

    name: str
    title: str
    rows: Sequence[Mapping[str, Entry]]
    note: str = ""
    titles: Mapping[str, str] = field(default_factory=dict)
    most_rows_shown: int = 1000
    # Whether counts are shaded by their share of their row
    is_shaded: bool = False
    # Whether numbers are ones to apply, such as thresholds, and not estimates
    is_exact: bool = False

    @property
    def plain_rows(self) -> list[Row]:
        """With `<column>_low` and `<column>_high` beside each estimate."""
        return [{name: cell for column in row.items() for name, cell in _plain_cells(*column)} for row in self.rows]

    def files(self) -> dict[str, bytes]:
        """By file name."""
        return {f"{self.name}.csv": csv_text(self.plain_rows).encode()}

    def panels(self) -> Iterator[list[list[ShownCell]]]:
        """The headings and rows, cut into panels that fit a sheet of paper. Each repeats the first column."""
        first, *others = column_names(self.rows)
        shown = self.rows[: self.most_rows_shown]
        totals = [sum(entry for entry in row.values() if isinstance(entry, int)) for row in shown]
        for start in range(0, len(others), _COLUMNS_ON_PAPER):
            columns = [first, *others[start : start + _COLUMNS_ON_PAPER]]
            body = [
                [self._shown(name, row.get(name, ""), total) for name in columns]
                for row, total in zip(shown, totals, strict=True)
            ]
            is_number = [any(cell.is_number for cell in column) for column in zip(*body, strict=True)]
            yield [
                [ShownCell(self._title(name), "", kind) for name, kind in zip(columns, is_number, strict=True)],
                *body,
            ]

    @staticmethod
    def is_crowded(panel: list[list[ShownCell]]) -> bool:
        """Whether it fits a sheet of paper only if its words may be broken."""

        def letters(cell: ShownCell) -> int:
            longest_word = max(map(len, cell.text.split()), default=0)
            return max(min(longest_word, _LONGEST_WHOLE_WORD), len(cell.small))

        margin = 1.5
        return sum(max(map(letters, column)) + margin for column in zip(*panel, strict=True)) > _LETTERS_ON_PAPER

    def _title(self, column: str) -> str:
        return self.titles.get(column, _TITLES.get(column, column.replace("_", " ").capitalize()))

    def _shown(self, column: str, entry: Entry, row_total: int) -> ShownCell:
        if isinstance(entry, str):
            return ShownCell(entry, is_number=False)
        if isinstance(entry, Estimate):
            return ShownCell(*estimate_texts(entry))
        if entry is None:
            return ShownCell(UNDEFINED)
        if column in _P_VALUE_TITLES:
            return ShownCell(p_value_text(entry))
        if not isinstance(entry, int):
            return ShownCell(f"{entry:.4g}" if self.is_exact else rough(entry))
        if self.is_shaded and row_total:
            return ShownCell(f"{entry:,}", f"{entry / row_total:.0%}", shade=entry / row_total)
        return ShownCell(f"{entry:,}")


def _plain_cells(column: str, entry: Entry) -> list[tuple[str, str | float | None]]:
    if isinstance(entry, Estimate):
        return [(column, entry.value), (f"{column}_low", entry.low), (f"{column}_high", entry.high)]
    return [(column, entry)]
