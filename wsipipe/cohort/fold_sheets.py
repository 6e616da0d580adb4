"""Reads folds that were made elsewhere: a sheet of folds or sides, a model's splits.csv, or a folder of CLAM's."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from wsipipe.cohort.cells import is_missing
from wsipipe.cohort.ids import SlideFinder, id_key
from wsipipe.cohort.matching import id_column, match_rows
from wsipipe.cohort.sheets import Sheet, read_sheet
from wsipipe.errors import WsipipeError
from wsipipe.results import Cohort
from wsipipe.user_files import SheetSource

MAX_FOLDS = 100
SIDES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FOLD_NUMBER = re.compile(r"(?:fold|split)?[\s_-]*(\d{1,6})(?:[.,]0+)?", re.IGNORECASE)
_FOLD_HEADING = re.compile(r"(?:fold|split)[\s_-]*(\d{1,6})", re.IGNORECASE)
_CLAM_FILE = re.compile(r"splits_(\d{1,6})\.csv", re.IGNORECASE)


class Position(NamedTuple):
    """A fold's numbers, as the user wrote them."""

    repeat: int
    fold: int


class GivenFolds(NamedTuple):
    """For each fold, the side of each slide that it uses. `source` names where they came from."""

    source: str
    sides: dict[Position, dict[str, str]]


class _Entry(NamedTuple):
    row: int
    position: Position
    side: str


def read_folds(source: SheetSource, cohort: Cohort) -> GivenFolds:
    """The folds of --splits, for the cohort's slides."""
    if isinstance(source, Path) and source.is_dir():
        return _from_clam(source, cohort)
    return folds_in_sheet(read_sheet(source, []), cohort)


def _number(sheet: Sheet, row: int, column: str, cell: str) -> int:
    if found := _FOLD_NUMBER.fullmatch(cell):
        return int(found[1])
    raise sheet.error(
        row, f"{column} is {cell!r}. Write a whole number from 0, or leave it blank to leave the row out."
    )


def _side(sheet: Sheet, row: int, column: str, cell: str) -> str:
    if side := SIDES.get(cell.casefold()):
        return side
    raise sheet.error(row, f"{column} is {cell!r}. Write train, val or test, or leave it blank to leave the row out.")


def _entries(sheet: Sheet, used_rows: set[int]) -> Iterator[_Entry]:
    """What each row says. Without sides, a row is tested in its fold, and trained on in the others."""
    repeats = [_number(sheet, row, "repeat", cell or "0") for row, cell in enumerate(sheet.column("repeat"))]
    by_heading = {heading: int(found[1]) for heading in sheet.header if (found := _FOLD_HEADING.fullmatch(heading))}
    if not (by_heading or sheet.has("fold") or sheet.has("split")):
        raise WsipipeError(f"{sheet.path} has no column named fold, split or fold_0. Add one.")
    for heading, fold in by_heading.items():
        for row, cell in enumerate(sheet.column(heading)):
            if not is_missing(cell):
                yield _Entry(row, Position(repeats[row], fold), _side(sheet, row, heading, cell))
    if by_heading:
        return
    folds = [
        None if is_missing(cell) else _number(sheet, row, "fold", cell) for row, cell in enumerate(sheet.column("fold"))
    ]
    if sheet.has("split"):
        yield from _entries_with_sides(sheet, repeats, folds)
        return
    numbers = sorted({fold for row, fold in enumerate(folds) if fold is not None and row in used_rows})
    _require_few(str(sheet.path), len(numbers))
    for row, own in enumerate(folds):
        for fold in numbers if own is not None else ():
            yield _Entry(row, Position(repeats[row], fold), "test" if fold == own else "train")


def _entries_with_sides(sheet: Sheet, repeats: list[int], folds: list[int | None]) -> Iterator[_Entry]:
    cells = enumerate(sheet.column("split"))
    sides = {row: _side(sheet, row, "split", cell) for row, cell in cells if not is_missing(cell)}
    numbers, ids = {folds[row] for row in sides}, sheet.column(id_column(sheet))
    if len(numbers - {None}) > 1 and (None in numbers or len({ids[row] for row in sides}) == len(sides)):
        raise WsipipeError(
            f"{sheet.path} has a fold and a split column, but no row for each slide in each fold. Remove one of them."
        )
    only = max(filter(None, numbers), default=0)  # a model's own table of one split numbers only its test rows
    for row, side in sides.items():
        yield _Entry(row, Position(repeats[row], (only if folds[row] is None else folds[row]) or 0), side)


def _require_few(source: str, count: int) -> None:
    if count > MAX_FOLDS:
        raise WsipipeError(f"{source} has {count:,} folds, and the limit is {MAX_FOLDS}. Check its fold column.")


def _slides_by_patient(cohort: Cohort) -> dict[str, list[str]]:
    slides: dict[str, list[str]] = defaultdict(list)
    for bag in cohort.bags:
        slides[id_key(bag.case_id)] += bag.slide_ids
    return slides


def _slides_by_row(sheet: Sheet, cohort: Cohort) -> dict[int, set[str]]:
    slides: dict[int, set[str]] = defaultdict(set)
    if not sheet.has("slide_id"):
        of_patient = _slides_by_patient(cohort)
        slides |= {row: set(of_patient.get(id_key(cell), ())) for row, cell in enumerate(sheet.column("case_id"))}
    unmatched = set(cohort.slide_ids).difference(*slides.values())
    for slide_id, rows in match_rows(sheet, unmatched)[0].items():
        for row in rows:
            slides[row].add(slide_id)
    return slides


def _place(sides: dict[str, str], slide_id: str, side: str, fold: int, sheet: Sheet, row: int) -> None:
    if (earlier := sides.setdefault(slide_id, side)) != side:
        raise sheet.error(row, f"{slide_id} is in both {earlier} and {side} of fold {fold}. Put it on one side.")


def folds_in_sheet(sheet: Sheet, cohort: Cohort) -> GivenFolds:
    """Of a sheet with a `fold` column, a `split` column, both, or a column of sides for each fold."""
    sides: dict[Position, dict[str, str]] = defaultdict(dict)
    slides = _slides_by_row(sheet, cohort)
    for row, position, side in _entries(sheet, {row for row, named in slides.items() if named}):
        for slide_id in slides[row]:
            _place(sides[position], slide_id, side, position.fold, sheet, row)
    _require_few(str(sheet.path), len({position.fold for position in sides}))
    return GivenFolds(str(sheet.path), dict(sides))


def _from_clam(folder: Path, cohort: Cohort) -> GivenFolds:
    """Each file has a column of ids for each side. Survival studies list patients there."""
    files = {int(found[1]): path for path in folder.iterdir() if (found := _CLAM_FILE.fullmatch(path.name))}
    if not files:
        raise WsipipeError(f"{folder} holds no splits_<k>.csv. Give the folder that CLAM wrote, or a sheet.")
    _require_few(str(folder), len(files))
    finder, of_patient, sides = SlideFinder(cohort.slide_ids), _slides_by_patient(cohort), {}
    for fold, path in files.items():
        sheet, of_fold = read_sheet(path, [], ids=["train"]), dict[str, str]()
        for side in ("train", "val", "test"):
            for row, cell in enumerate(sheet.column(side)):
                for slide_id in [named] if (named := finder.find(cell)) else of_patient.get(id_key(cell), ()):
                    _place(of_fold, slide_id, side, fold, sheet, row)
        sides[Position(0, fold)] = of_fold
    return GivenFolds(str(folder), sides)
