"""Reads a CSV, TSV or Excel sheet as people save it, or a DataFrame, into named columns of text."""

import csv
import hashlib
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from wsipipe.errors import WsipipeError
from wsipipe.recipes import digest
from wsipipe.user_files import FrameSheet, SheetSource, decode_text

MAX_FILE_MB = 64
MAX_ROWS = 200_000
MAX_ROWS_ABOVE_HEADER = 50

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_PADDING_ROWS = 2  # empty rows added to each table: only an unclosed quote can swallow them
_SEPARATORS = ",;\t|"
# In order of preference, as `_column_key` spells them. GDC's own `slide_id` and `case_id` hold UUIDs, and its
# "submitter ids" the barcodes.
_HEADINGS = {
    "slide_id": (
        *("slidesubmitterid", "slidessubmitterid"),
        *("slideid", "slide", "slidename", "filename", "file", "imageid", "image", "wsi"),
    ),
    "case_id": (
        *("casesubmitterid", "casessubmitterid", "bcrpatientbarcode"),
        *("caseid", "patientid", "patient", "case", "subjectid", "subject", "participantid", "pid"),
        *("patientidentifier", "submitterid"),
    ),
    "sample_id": ("samplesubmitterid", "samplessubmitterid", "sampleid", "sampleidentifier", "sample"),
    "site": ("site", "siteid", "center", "centre", "hospital", "institution"),
    "fold": ("fold", "foldid", "cvfold", "kfold", "testfold"),
    # Of a manifest, where a file's name is its path and not its id
    "manifest_id": ("slideid", "id", "slide", "slidename", "imageid", "name"),
    "path": ("path", "slidepath", "filepath", "wsipath", "imagepath", "file", "filename", "wsi", "image", "location"),
    "regions": ("regions", "region", "regionfile", "regionsfile", "regionpath", "roi", "roifile", "roipath"),
}
_FLAGS = {"slide_id": "--slide-column", "case_id": "--case-column", "site": "--site-column"}
_GDC_COLUMN = re.compile(r"(cases|demographic|diagnoses|treatments|follow_ups|exposures|project|samples|slides)\.")
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff\x00\x1a]")
# The apostrophe that keeps a spreadsheet from running text, as wsipipe's own tables have it
_FORMULA_GUARD = re.compile(r"(^|[;\t\r\n])'(?=[\s\"]*[=+@-])")


@dataclass(frozen=True)
class Sheet:
    """A table of cleaned text. Columns are found under any of their usual headings."""

    path: Path
    header: list[str]
    rows: list[list[str]]
    row_numbers: list[int]  # as a spreadsheet shows them
    encoding: str = "utf-8"
    # The user's own headings, by the usual ones that they stand for
    headings: Mapping[str, str] = field(default_factory=dict)

    # A few digits that change with its content
    digest: str = ""

    def position(self, name: str) -> int | None:
        """Which column this is, so that two names for one column can be told."""
        return next(iter(_positions(self.header, name, self.headings)), None)

    def has(self, name: str) -> bool:
        """Whether there is such a column."""
        return self.position(name) is not None

    def column(self, name: str) -> list[str]:
        """The cells under a heading; all blank when there is no such heading."""
        positions = _positions(self.header, name, self.headings)
        columns = [[row[at] if at < len(row) else "" for row in self.rows] for at in positions]
        if any(column != columns[0] for column in columns[1:]):
            raise WsipipeError(f"{self.path}: {len(columns)} different columns are named {name!r}. Keep one.")
        return columns[0] if columns else [""] * len(self.rows)

    def is_about_sites(self, name: str) -> bool:
        """Whether this is the column of hospitals, or has one of its usual headings."""
        return self.position(name) == self.position("site") or is_site_heading(name)

    def only(self, *names: str) -> "Sheet":
        """The same rows, with just those of these columns that it has."""
        present = list(filter(self.has, names))
        rows = list(map(list, zip(*map(self.column, present), strict=True)))
        return replace(self, header=present, rows=rows, headings={})

    def error(self, index: int, message: str) -> WsipipeError:
        """An error that names the file and the spreadsheet's number of `rows[index]`."""
        return WsipipeError(f"{self.path}, row {self.row_numbers[index]}: {message}")


class _Wanted(NamedTuple):
    columns: Sequence[str]
    ids: Sequence[str]
    headings: Mapping[str, str]
    likely_headings: Mapping[str, str]
    remedy: str

    def headings_in(self, row: list[str]) -> dict[str, str]:
        likely = {name: own for name, own in self.likely_headings.items() if _positions(row, name, {name: own})}
        return likely | dict(self.headings)

    def is_in(self, row: list[str], name: str) -> bool:
        return bool(_positions(row, name, self.headings_in(row)))

    def is_header(self, row: list[str]) -> bool:
        has_ids = any(self.is_in(row, name) for name in self.ids) if self.ids else sum(map(bool, row)) > 1
        return has_ids and all(self.is_in(row, name) for name in self.columns)


def is_site_heading(name: str) -> bool:
    """Whether a column of this name would usually hold hospitals."""
    return _column_key(name) in _HEADINGS["site"]


def read_sheet(
    source: SheetSource,
    columns: Sequence[str],
    ids: Sequence[str] = ("slide_id", "case_id", "sample_id"),
    headings: Mapping[str, str] | None = None,
    *,
    likely_headings: Mapping[str, str] | None = None,
    remedy: str = "name the right one with --target (for survival: --time)",
    max_mb: int | None = None,
) -> Sheet:
    """The table whose header has all of `columns` and at least one of `ids`, if any are named.

    `headings` are as a Sheet's, and `likely_headings` hold where the sheet has them. `remedy` is for a missing column.
    """
    wanted = _Wanted([*(headings or {}), *columns], ids, headings or {}, likely_headings or {}, remedy)
    if isinstance(source, FrameSheet):
        return _from_frame(source, wanted)
    path, content = source, _read_bytes(source, max_mb or MAX_FILE_MB)
    is_workbook = content.startswith(_WORKBOOK_SIGNATURES)
    try:
        tables, encoding = (_worksheets(content), "utf-8") if is_workbook else _text_tables(path, content)
        tops = [[_clean(row) for row in islice(table, MAX_ROWS_ABOVE_HEADER + 1)] for table in tables]
        found = [
            (top, table, at)
            for top, table in zip(tops, tables, strict=True)
            if (at := _header_index(top, wanted)) is not None
        ]
        if not found:
            raise _header_error(path, tops, wanted)
        if is_workbook and len(found) > 1:
            raise WsipipeError(f"{path}: {len(found)} worksheets have these columns. Keep one, or save it as CSV.")
        top, table, at = min(found, key=lambda one: one[2])
        body = [*top[at + 1 :], *map(_clean, islice(table, MAX_ROWS + _PADDING_ROWS + 1))]
        sheet, headings = _sheet(path, top[at], body, at + 2), wanted.headings_in(top[at])
        return replace(sheet, encoding=encoding, headings=headings, digest=hashlib.sha256(content).hexdigest()[:8])
    except CalamineError as error:
        raise WsipipeError(f"{path}: cannot open the workbook ({error}). Save it again as xlsx or CSV.") from error
    except csv.Error as error:
        raise WsipipeError(f"{path}: not a valid table ({error}). Look for a quote that is never closed.") from error


def _from_frame(source: FrameSheet, wanted: _Wanted) -> Sheet:
    """Its index is a column too. Rows are numbered from 0, as `iloc` counts them."""
    path, frame = Path(str(source)), source.frame
    header = _clean([*(name or "" for name in frame.index.names), *frame.columns])
    if _header_index([header], wanted) is None:
        raise _header_error(path, [[header]], wanted)
    cells = frame.reset_index(allow_duplicates=True).astype(object)
    rows = map(_clean, cells.where(cells.notna(), "").to_numpy().tolist())
    sheet = _sheet(path, header, [*rows, []], 0)
    return replace(sheet, headings=wanted.headings_in(header), digest=digest(header, sheet.rows)[:8])


def _read_bytes(path: Path, max_mb: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(max_mb * 2**20 + 1)
    except OSError as error:
        raise WsipipeError(f"{path}: cannot read the sheet ({error.strerror}). Check the path.") from error
    if len(content) > max_mb * 2**20:
        raise WsipipeError(f"{path}: larger than the limit of {max_mb} MB. Remove the columns that are not used.")
    return content


def _worksheets(content: bytes) -> list[Iterator[Sequence[object]]]:
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
    names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    worksheets = (workbook.get_sheet_by_name(name, load_merged_cells=True) for name in names)
    return [chain(_unmerged(worksheet), [()] * _PADDING_ROWS) for worksheet in worksheets]


def _unmerged(worksheet: CalamineSheet) -> Sequence[Sequence[object]]:
    """A cell merged downward, such as a patient beside their slides, holds for each of its rows."""
    rows = worksheet.to_python(skip_empty_area=False, nrows=MAX_ROWS_ABOVE_HEADER + MAX_ROWS + 2)
    for (top, left), (bottom, _) in worksheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _text_tables(path: Path, content: bytes) -> tuple[list[Iterator[Sequence[object]]], str]:
    """The text cut at each possible separator, of which the header decides, and its encoding."""
    try:
        text, encoding = decode_text(content)
    except UnicodeError as error:
        raise WsipipeError(f"{path}: neither text nor an Excel workbook. Save it as CSV UTF-8 or xlsx.") from error
    text += "\n" * _PADDING_ROWS
    tables = [
        csv.reader(io.StringIO(text, newline=None), delimiter=mark, skipinitialspace=True) for mark in _SEPARATORS
    ]
    return list(tables), encoding


def _as_written(number: float) -> str:
    """Excel and pandas store the id 7 as 7.0. One of over 15 digits has been rounded, which its form here shows."""
    if abs(number) >= 1e15:
        return f"{number:.15E}"
    return str(int(number) if number.is_integer() else number)


def _clean(row: Iterable[object]) -> list[str]:
    cells = (_as_written(cell) if isinstance(cell, float) else str(cell) for cell in row)
    visible = (unicodedata.normalize("NFC", _INVISIBLE.sub("", cell).replace("\xa0", " ")).strip() for cell in cells)
    return [_FORMULA_GUARD.sub(r"\1", cell) if "'" in cell else cell for cell in visible]


def _column_key(name: str) -> str:
    return re.sub(r"[\s_.#:*-]", "", name.casefold())


def _positions(header: list[str], name: str, headings: Mapping[str, str]) -> list[int]:
    keys = [_column_key(cell) for cell in header]
    if name in _HEADINGS and name not in headings:
        taken = set(map(_column_key, headings.values()))
        wanted = [key for key in _HEADINGS[name] if key not in taken]
    else:
        wanted = [_column_key(headings.get(name, name))]
        if wanted[0] not in keys:  # GDC puts a table's name first: demographic.vital_status
            keys = [_column_key(cell.partition(".")[2]) if _GDC_COLUMN.match(cell) else "" for cell in header]
    found = next((key for key in wanted if key and key in keys), None)
    return [at for at, key in enumerate(keys) if key == found]


def _is_comment(row: list[str]) -> bool:
    return bool(row) and row[0].startswith("#")


def _header_index(top: list[list[str]], wanted: _Wanted) -> int | None:
    """cBioPortal has display names in a comment above the header, so a comment is taken only if no other row fits."""
    numbers = sorted(range(len(top)), key=lambda at: _is_comment(top[at]))
    return next((at for at in numbers if wanted.is_header(top[at])), None)


def _header_error(path: Path, tops: list[list[list[str]]], wanted: _Wanted) -> WsipipeError:
    columns, ids, headings, _, remedy = wanted
    rows = [(at, row) for top in tops for at, row in enumerate(top, 1) if any(row)]
    id_column = ids[0].replace("manifest", "slide") if ids else "slide_id"
    needed = ", ".join(dict.fromkeys(headings.get(name, name) for name in (id_column, *columns)))
    if not rows:
        return WsipipeError(f"{path}: the sheet is empty. It needs the columns {needed}.")

    def likeness_to_header(numbered: tuple[int, list[str]]) -> tuple[bool, bool, int]:
        row = numbered[1]
        return any(wanted.is_in(row, name) for name in (*ids, *columns)), not _is_comment(row), sum(map(bool, row))

    at, row = max(rows, key=likeness_to_header)
    shown, is_label_sheet = ", ".join(filter(None, row))[:600], "case_id" in ids
    if not likeness_to_header((at, row))[0]:
        flags = ", or name its own with --slide-column and --target" if is_label_sheet else ""
        return WsipipeError(
            f"{path}: no header row was found. Row {at} reads: {shown}. "
            f"Add a first row that names the columns, including {needed}{flags}."
        )
    missing = next((name for name in columns if not wanted.is_in(row, name)), id_column)
    if is_label_sheet and missing in (id_column, *headings):
        remedy = f"name the right one with {_FLAGS[missing]}"
    return WsipipeError(
        f"{path}, row {at}: no column is named {headings.get(missing, missing)!r}. The columns are: {shown}. Rename one"
        + (f", or {remedy}." if is_label_sheet else ".")
    )


def _sheet(path: Path, header: list[str], body: list[list[str]], first_row_number: int) -> Sheet:
    if len(body) > MAX_ROWS + _PADDING_ROWS:
        raise WsipipeError(f"{path}: more than the limit of {MAX_ROWS:,} rows. Keep only the rows of this study.")
    if body and any(body[-1]):
        raise WsipipeError(f"{path}, row {first_row_number + len(body) - 1}: a quote is never closed. Remove it.")
    kept = [(number, row) for number, row in enumerate(body, first_row_number) if any(row) and row != header]
    if not kept:
        raise WsipipeError(f"{path}: there are no rows under the header. Add one row for each slide.")
    sheet = Sheet(path, header, [row for _, row in kept], [number for number, _ in kept])
    for index, row in enumerate(sheet.rows):
        if any(row[len(header) :]):
            raise sheet.error(
                index,
                f"{len(row)} cells under {len(header)} headings: {' | '.join(row)[:300]}. "
                "Name every column, and put quotes around a value that contains the separator.",
            )
    return sheet
