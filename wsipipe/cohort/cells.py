"""Turns a sheet's text into missing values, numbers and yes-or-no answers."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from wsipipe.cohort.sheets import Sheet

# "None" and "unknown" are not here: both are real classes in pathology.
_MISSING = {"", "na", "n/a", "#n/a", "n.a.", "n.a", "nan", "nat", "null", "<na>", "-", "--", "---", "–", "—", "?", "."}
_MISSING |= {"#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!"}
# As GDC, TCGA, cBioPortal, CPTAC and SEER write them, with or without brackets
_MISSING_WORDS = re.compile(
    r"\[?(data )?not (available|applicable|evaluated|reported|performed|assessed|done|tested|allowed to collect)\]?"
    r"|\[(unknown|discrepancy|completed|pending|redacted)\]|missing|no data|blank\(s\)|unknown/not reported"
)
_PLUS, _GRADED_PLUS = re.compile(r"\++|\(\++\)|\+ve|\+/-|±"), re.compile(r"[1-3]\+")
_ANSWERS = {"1": True, "true": True, "yes": True, "y": True, "0": False, "false": False, "no": False, "n": False}
_STATUS_WORDS = dict.fromkeys(("dead", "deceased", "recurred/progressed", "recurred", "progressed"), True)
_STATUS_WORDS |= dict.fromkeys(("alive", "living", "diseasefree", "censored"), False)
_CODED_STATUS = re.compile(r"([01]):\D")  # cBioPortal's, such as 1:DECEASED and 0:DiseaseFree
_NUMBER = r"[+-]?(([1-9]\d{{0,2}}({group}\d{{3}})+|\d+)({point}\d*)?|{point}\d+)([eE][+-]?\d+)?"
_WITH_POINT = re.compile(_NUMBER.format(group="[,' ]", point=r"\."))
_WITH_COMMA = re.compile(_NUMBER.format(group="[.' ]", point=","))


def is_missing(cell: str) -> bool:
    """Whether a cell is blank, or holds one of the marks that people and exports write for a blank."""
    return cell.casefold() in _MISSING or bool(_MISSING_WORDS.fullmatch(cell.casefold().replace("_", " ")))


def is_unknown(cell: str) -> bool:
    """As `is_missing`, for all but classes, among which "unknown" may be one."""
    return is_missing(cell) or cell.casefold() == "unknown"


def blank_cells(
    column: Sequence[str], categories: Iterable[str] = (), is_blank: Callable[[str], bool] = is_missing
) -> list[bool]:
    """Whether each cell is blank. One of a model's `categories` never is, and a dash beside a plus means negative."""
    different = set(column)
    meaningful = {text_key(name) for name in categories if name}
    # Beside 1+ and 2+, a dash stands for negative unless 0 does.
    if any(map(_PLUS.fullmatch, different)) or (any(map(_GRADED_PLUS.fullmatch, different)) and "0" not in different):
        meaningful.add("-")
    blank = {cell for cell in different if is_blank(cell) and text_key(cell) not in meaningful}
    return [cell in blank for cell in column]


@lru_cache(maxsize=4096)  # a column has few different labels
def text_key(cell: str) -> str:
    """Equal for spellings of one value: Tumor and TUMOR, 1 and 1.0."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", _plain(cell).replace("–", "-").casefold().removesuffix("."))


def commonest_spellings(cells: Iterable[str]) -> dict[str, str]:
    """How to write each value, by its `text_key`. Of spellings that are as common, the lower-case one is taken."""
    spellings: dict[str, str] = {}
    for cell, _ in sorted(Counter(cells).items(), key=lambda item: (-item[1], item[0].swapcase())):
        spellings.setdefault(text_key(cell), text_key(cell) if is_number(cell) else " ".join(cell.split()))
    return spellings


def _plain(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).replace("−", "-").replace("\u2019", "'").split())


def is_number(cell: str) -> bool:
    """Whether a cell is a number, with either a decimal point or a decimal comma."""
    return bool(_WITH_POINT.fullmatch(cell) or _WITH_COMMA.fullmatch(cell))


def read_numbers(sheet: Sheet, name: str, rows: Sequence[int]) -> list[float]:
    """The column as a whole decides whether a comma marks decimals or thousands. Percentages lose their sign."""
    column = [_plain(cell) for cell in sheet.column(name)]
    if all(column[row].endswith("%") for row in rows):
        column = [cell.rstrip("% ") for cell in column]
    for row in rows:
        if not is_number(column[row]):
            raise sheet.error(
                row, f"{name} is {column[row]!r}, which is not a number. Write a plain number, or leave it blank."
            )
    needs_comma = next((row for row in rows if not _WITH_POINT.fullmatch(column[row])), None)
    needs_point = next((row for row in rows if not _WITH_COMMA.fullmatch(column[row])), None)
    if needs_comma is not None and needs_point is not None:
        raise sheet.error(
            needs_comma,
            f"{name} is {column[needs_comma]!r} here but {column[needs_point]!r} elsewhere. Use one decimal mark.",
        )
    if needs_comma is None and needs_point is None:
        for row in rows:
            if "," in column[row]:
                raise sheet.error(
                    row, f"in {name} {column[row]!r} the comma could mark decimals or thousands. Write it without one."
                )
    marks = str.maketrans("", "", ",' ") if needs_comma is None else str.maketrans(",", ".", ".' ")
    numbers = [float(column[row].translate(marks)) for row in rows]
    for row, number in zip(rows, numbers, strict=True):
        if not math.isfinite(number):
            raise sheet.error(row, f"{name} is {column[row]!r}, which is too large. Correct it.")
    return numbers


def is_yes_or_no(cell: str) -> bool:
    """Whether a cell is an answer such as 1 or "no", whose meaning depends on its column."""
    return text_key(cell) in _ANSWERS


def read_events(sheet: Sheet, name: str, rows: Sequence[int], *, marks_censoring: bool) -> list[bool]:
    """Whether each row's event was observed. Words such as "dead" mean the same in either kind of column."""
    meanings = {word: answer != marks_censoring for word, answer in _ANSWERS.items()} | _STATUS_WORDS
    column = sheet.column(name)
    meanings |= {text_key(cell): coded[1] == "1" for cell in set(column) if (coded := _CODED_STATUS.match(cell))}
    for row in rows:
        if text_key(column[row]) not in meanings:
            one = "censored" if marks_censoring else "the event happened"
            raise sheet.error(row, f"{name} is {column[row]!r}. Write 1 for '{one}' and 0 otherwise.")
    return [meanings[text_key(column[row])] for row in rows]
