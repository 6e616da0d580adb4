"""Reads the columns that describe patients without labelling them: covariates and subgroups."""

import re
import statistics
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from wsipipe.cohort.cells import commonest_spellings, is_number, missing_cells, read_numbers, text_key
from wsipipe.cohort.matching import match_rows
from wsipipe.cohort.sheets import Sheet
from wsipipe.cohort.targets import MAX_NUMERIC_CLASSES, target_columns
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.results import Cohort, Value

MAX_CATEGORIES = 200
MAX_COLUMNS = 100
BLANK = "(blank)"
_FEW_STAGES = 16  # such as 1a and 3b
_STARTS_AS_NUMBER = re.compile(r"[<>≤≥=~\s]*[+-]?[.,]?\d")


def column_names(sheet: Sheet, given: Sequence[str], flag: str) -> list[str]:
    """The columns that a flag names, one by one or as "age,sex". A missing one is an error."""
    names = [part.strip() for name in given for part in ([name] if sheet.has(name) else name.split(","))]
    if missing := [name for name in names if not sheet.has(name)]:
        raise WsipipeError(
            f"{sheet.path}: {flag} needs the column {', '.join(map(repr, missing))}. "
            f"The columns are: {', '.join(filter(None, sheet.header))[:600]}."
        )
    if len(names) > MAX_COLUMNS:
        raise UsageError(f"{flag} names {len(names)} columns, and the limit is {MAX_COLUMNS}.")
    return list({sheet.position(name): name for name in reversed(names)}.values())[::-1]


def read_values(
    sheet: Sheet, name: str, rows_by_name: Mapping[str, Sequence[int]], as_numbers: bool | None = None
) -> dict[str, Value]:
    """The value of each slide or bag, from its rows. Without `as_numbers`, the cells decide whether they are."""
    cells = sheet.column(name)
    blank = [
        is_blank or cell.casefold() == "unknown"
        for cell, is_blank in zip(cells, missing_cells(cells, of_classes=True), strict=True)
    ]
    filled = sorted({row for rows in rows_by_name.values() for row in rows if not blank[row]})
    if as_numbers is None:
        as_numbers = sheet.position(name) != sheet.position("site") and _holds_numbers({cells[row] for row in filled})
    read = read_numbers(sheet, name, filled) if as_numbers else _one_spelling([cells[row] for row in filled])
    by_row: dict[int, Value] = dict(zip(filled, read, strict=True))
    values = {}
    for owner, rows in rows_by_name.items():
        first, *others = [row for row in rows if row in by_row] or [-1]
        for row in others:
            if by_row[row] != by_row[first]:
                raise sheet.error(
                    row,
                    f"{name} of {owner} is {cells[row]!r} here but {cells[first]!r} in row {sheet.row_numbers[first]}. "
                    "Make them agree.",
                )
        values[owner] = by_row.get(first)
    return values


def _holds_numbers(cells: Collection[str]) -> bool:
    """Ages with a "90+" among them are numbers with a mistake, and must not become seventy categories."""
    return all(map(is_number, cells)) or sum(bool(_STARTS_AS_NUMBER.match(cell)) for cell in cells) > _FEW_STAGES


def _one_spelling(cells: list[str]) -> list[str]:
    spellings = commonest_spellings(cells)
    return [spellings[text_key(cell)] for cell in cells]


def rows_of_bags(sheet: Sheet, cohort: Cohort) -> dict[str, list[int]]:
    """The sheet's rows about each bag."""
    rows_by_slide, _ = match_rows(sheet, cohort.slide_ids)
    return {bag.name: [row for slide in bag.slide_ids for row in rows_by_slide.get(slide, [])] for bag in cohort.bags}


def with_covariates(cohort: Cohort, sheet: Sheet, given: Sequence[str]) -> Cohort:
    """The cohort with these columns as its covariates."""
    names = column_names(sheet, given, "--covariates")
    outcome = {sheet.position(name) for name in target_columns(cohort.target)}
    ids = {sheet.position(name) for name in ("slide_id", "case_id")}
    for name in names:
        if sheet.position(name) in outcome | ids:
            role = "is what the model predicts" if sheet.position(name) in outcome else "names the slides or patients"
            raise UsageError(f"--covariates {name}: that column {role}. Leave it out.")
    rows = rows_of_bags(sheet, cohort) if names else {}
    return replace(cohort, covariates={name: _usable_values(sheet, name, rows) for name in names})


def with_subgroups(cohort: Cohort, sheet: Sheet, given: Sequence[str]) -> Cohort:
    """The cohort with these columns as its subgroups. A measurement is split at its median."""
    names = column_names(sheet, given, "--subgroups")
    rows = rows_of_bags(sheet, cohort) if names else {}
    return replace(cohort, subgroups={name: _as_groups(_usable_values(sheet, name, rows)) for name in names})


def _usable_values(sheet: Sheet, name: str, rows: Mapping[str, Sequence[int]]) -> dict[str, Value]:
    values = read_values(sheet, name, rows)
    if all(value is None for value in values.values()):
        raise WsipipeError(f"{sheet.path}: {name} is blank for every labelled slide. Fill it in, or leave it out.")
    if (count := len({value for value in values.values() if isinstance(value, str)})) > MAX_CATEGORIES:
        raise WsipipeError(
            f"{sheet.path}: {name} has {count} categories, and the limit is {MAX_CATEGORIES}. Merge some."
        )
    return values


def _as_groups(values: Mapping[str, Value]) -> dict[str, str]:
    numbers = [value for value in values.values() if isinstance(value, float)]
    median = statistics.median_low(numbers) if len(set(numbers)) > MAX_NUMERIC_CLASSES else None

    def group(value: Value) -> str:
        if not isinstance(value, float):
            return value or BLANK
        return f"{value:g}" if median is None else f"{'above' if value > median else 'at most'} {median:g}"

    return {name: group(value) for name, value in values.items()}
