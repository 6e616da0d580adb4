"""Reads the columns that describe patients without labelling them: covariates and subgroups."""

import re
import statistics
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from wsipipe.cohort.cells import blank_cells, commonest_spellings, is_number, is_unknown, read_numbers, text_key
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
_BOUND = re.compile(r"[<>≤≥~]")
_FEW_CODES = 5  # such as the stages 0 to 4
# A float holds 15 digits, so longer codes that differ could be taken for one number.
_LONG_CODE = re.compile(r"\d{16,}")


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
    sheet: Sheet, name: str, rows_by_name: Mapping[str, Sequence[int]], categories: Collection[str] | None = None
) -> dict[str, Value]:
    """The value of each slide or bag, from its rows.

    `categories` are those that a model was trained with, and empty for a number. Without them, the cells decide.
    """
    cells = sheet.column(name)
    blank = blank_cells(cells, categories or (), is_unknown)
    filled = sorted({row for rows in rows_by_name.values() for row in rows if not blank[row]})
    if categories is None:
        as_numbers = not sheet.is_about_sites(name) and _holds_numbers({cells[row] for row in filled})
    else:
        as_numbers = not categories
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
    """Whether these different cells are measurements. A stray "<5" or "90+" must not turn them into categories."""
    if any(map(_LONG_CODE.fullmatch, cells)):
        return False
    others = [cell for cell in cells if not is_number(cell.rstrip("% "))]
    number_count = len(cells) - len(others)
    # Single digits with a bound, as in 0, 1, 2 and >2, are the classes of a count.
    has_bounds = all(map(_BOUND.match, others)) and any(len(cell) > 1 for cell in set(cells).difference(others))
    if number_count > len(others) and (number_count > _FEW_CODES or has_bounds):
        return True
    return not others or sum(bool(_STARTS_AS_NUMBER.match(cell)) for cell in cells) > _FEW_STAGES


def _one_spelling(cells: list[str]) -> list[str]:
    spellings = commonest_spellings(cells)
    return [spellings[text_key(cell)] for cell in cells]


def rows_of_bags(sheet: Sheet, bags: Mapping[str, Sequence[str]]) -> dict[str, list[int]]:
    """The sheet's rows about each bag, given the ids of its slides."""
    rows_by_slide, _ = match_rows(sheet, {slide_id for slide_ids in bags.values() for slide_id in slide_ids})
    return {
        name: [row for slide in slide_ids for row in rows_by_slide.get(slide, [])] for name, slide_ids in bags.items()
    }


def with_covariates(cohort: Cohort, sheet: Sheet, given: Sequence[str]) -> Cohort:
    """The cohort with these columns as its covariates."""
    names = column_names(sheet, given, "--covariates")
    outcome = {sheet.position(name) for name in target_columns(cohort.target)}
    ids = {sheet.position(name) for name in ("slide_id", "case_id")}
    for name in names:
        if sheet.position(name) in outcome | ids:
            role = "is what the model predicts" if sheet.position(name) in outcome else "names the slides or patients"
            raise UsageError(f"--covariates {name}: that column {role}. Leave it out.")
    rows = rows_of_bags(sheet, {bag.name: bag.slide_ids for bag in cohort.bags}) if names else {}
    return replace(cohort, covariates={name: _usable_values(sheet, name, rows) for name in names})


def with_subgroups(cohort: Cohort, sheet: Sheet, given: Sequence[str]) -> Cohort:
    """The cohort with these columns as its subgroups. A measurement is split at its median."""
    names = column_names(sheet, given, "--subgroups")
    rows = rows_of_bags(sheet, {bag.name: bag.slide_ids for bag in cohort.bags}) if names else {}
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
        return f"{value:.15g}" if median is None else f"{'above' if value > median else 'at most'} {median:.15g}"

    return {name: group(value) for name, value in values.items()}
