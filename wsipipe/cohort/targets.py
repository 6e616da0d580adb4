"""Reads the column to predict: classes, numbers or survival times."""

import re
import shlex
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from wsipipe.cohort.cells import (
    blank_cells,
    commonest_spellings,
    is_number,
    is_unknown,
    is_yes_or_no,
    read_events,
    read_numbers,
    text_key,
)
from wsipipe.cohort.sheets import Sheet
from wsipipe.diagnoses import positivity
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.results import CLASS_TASKS, Target, natural_order

MAX_CLASSES = 200
MAX_NUMERIC_CLASSES = 12

# Times that are blank this much more often on one side of the status are not missing by accident.
_MAX_GAP_IN_BLANK_SHARE = 0.2
_FEW_BLANK_TIMES = 2
_NAMES_CENSORING = re.compile(r"(?<!un)(?<!not.)censor|(?<![a-z])(cens|cnsr)(?![a-z])|^(is.?)?(alive|living)$", re.I)
_NAMES_EVENT = re.compile(r"^(is.?|has.?|os.?)?(event|dead|death|died|deceased)$", re.I)


def target_columns(target: Target) -> list[str]:
    """The columns that a sheet must have. For survival: the time columns, and last the status."""
    status = [name for name in (target.event, target.censored) if name]
    if target.task == "survival" and len(status) != 1:
        raise UsageError("Survival needs --time and one of --event (1 = it happened) or --censored (1 = it did not).")
    if target.task != "survival" and status:
        raise UsageError("--event and --censored are for survival. Name the time column with --time.")
    if target.task != "classification" and target.positive:
        raise UsageError(f"--positive names one of two classes, and does not go with {target.task}. Leave it out.")
    return [*(target.column.split("|") if status else [target.column]), *status]


def require_status_as_named(sheet: Sheet, target: Target) -> None:
    """Refuse 0 and 1 under a heading that says the opposite of its flag, since they would turn the study around."""
    flags = ("--event", "--censored") if target.event else ("--censored", "--event")
    name, contradicting = (target.event, _NAMES_CENSORING) if target.event else (target.censored, _NAMES_EVENT)
    if name and contradicting.search(name) and any(map(is_yes_or_no, set(sheet.column(name)))):
        meaning = "was censored" if target.event else "had the event"
        raise UsageError(
            f"{sheet.path}: by its name, 1 in {name} means that a patient {meaning}, and {flags[0]} reads it the other "
            f"way. Give {flags[1]} {shlex.quote(name)}; or, if {flags[0]} is right, rename the column."
        )


def _time_cells(sheet: Sheet, target: Target) -> list[tuple[str, bool]]:
    """For each row, the first of the time columns that is filled in, and whether none is."""
    names = target_columns(target)[:-1]
    blanks = zip(*(map(is_unknown, sheet.column(name)) for name in names), strict=True)
    return [(names[0], True) if all(blank) else (names[blank.index(False)], False) for blank in blanks]


def blank_rows(sheet: Sheet, target: Target, rows_of_slides: Iterable[Sequence[int]]) -> list[bool]:
    """Whether each row lacks some part of the target."""
    if target.task in CLASS_TASKS:
        return blank_cells(sheet.column(target.column), target.classes)
    if target.task == "regression":
        return list(map(is_unknown, sheet.column(target.column)))
    no_time = [is_blank for _, is_blank in _time_cells(sheet, target)]
    no_status = list(map(is_unknown, sheet.column(target_columns(target)[-1])))
    with_status = ([row for row in rows if not no_status[row]] for rows in rows_of_slides)
    _require_times(sheet, target, sorted({min(rows, key=no_time.__getitem__) for rows in with_status if rows}), no_time)
    return [time or status for time, status in zip(no_time, no_status, strict=True)]


def _require_times(sheet: Sheet, target: Target, rows: list[int], no_time: list[bool]) -> None:
    """Leaving out only the living, or only the dead, would bias every figure."""
    events = read_events(sheet, target_columns(target)[-1], rows, marks_censoring=bool(target.censored))
    sides = [[row for row, event in zip(rows, events, strict=True) if event == side] for side in (False, True)]
    blank = [[row for row in side if no_time[row]] for side in sides]
    shares = [len(blank[side]) / max(1, len(sides[side])) for side in (0, 1)]
    worse = int(shares[1] > shares[0])
    is_lopsided = shares[worse] - shares[1 - worse] > _MAX_GAP_IN_BLANK_SHARE
    if is_lopsided and (len(blank[worse]) > _FEW_BLANK_TIMES or shares[worse] == 1):
        raise sheet.error(
            blank[worse][0],
            f"{target.column} is blank for {len(blank[worse])} of the {len(sides[worse])} "
            f"{'with' if worse else 'without'} an event, and leaving them out would bias the result. Give everyone a "
            "time, or name two columns, as in --time 'days_to_death|days_to_last_follow_up'.",
        )


def read_target(sheet: Sheet, target: Target, rows: Sequence[int]) -> tuple[Target, list[tuple[float, bool]]]:
    """The target with its classes filled in, and each row's value and event."""
    if target.task in CLASS_TASKS:
        column = sheet.column(target.column)
        target = replace(target, classes=target.classes or _find_classes(sheet, target, [column[row] for row in rows]))
        index = {text_key(name): at for at, name in enumerate(target.classes)}
        for row in rows:
            if text_key(column[row]) not in index:
                raise sheet.error(
                    row,
                    f"{column[row]!r} is not one of the model's classes ({', '.join(target.classes)}). "
                    "Use one of those, or leave the label blank.",
                )
        return target, [(index[text_key(column[row])], False) for row in rows]
    if target.task == "regression":
        return target, [(value, False) for value in read_numbers(sheet, target.column, rows)]
    *time_columns, status_column = target_columns(target)
    cells, times = _time_cells(sheet, target), dict[int, float]()
    for name in time_columns:
        own = [row for row in rows if cells[row][0] == name]
        times |= dict(zip(own, read_numbers(sheet, name, own), strict=True))
    for row, time in times.items():
        if time < 0:
            raise sheet.error(row, f"{cells[row][0]} is {time:g}. A time cannot be negative: correct or clear it.")
    events = read_events(sheet, status_column, rows, marks_censoring=bool(target.censored))
    return target, [(times[row], event) for row, event in zip(rows, events, strict=True)]


def in_usual_order(classes: Iterable[str]) -> list[str]:
    """Unordered classes as they are listed without --positive. Of two, the one that sounds positive is second."""
    ordered = sorted(classes, key=lambda name: natural_order(text_key(name)))
    return sorted(ordered, key=lambda name: positivity(text_key(name))) if len(ordered) == 2 else ordered


def _find_classes(sheet: Sheet, target: Target, labels: list[str]) -> tuple[str, ...]:
    names = commonest_spellings(labels)
    where = f"{sheet.path}: {target.column}"
    if sum(map(is_number, names)) > MAX_NUMERIC_CLASSES:
        raise WsipipeError(f"{where} holds {len(names)} different numbers. To predict a number, add --task regression.")
    if len(names) > MAX_CLASSES:
        raise WsipipeError(f"{where} has {len(names)} classes, and the limit is {MAX_CLASSES}. Check --target.")
    keys = in_usual_order(names)
    if target.task == "ordinal":
        if not all(map(is_number, keys)):
            raise UsageError(
                f"{where} has the classes {', '.join(names[key] for key in keys)}. "
                "List them from lowest to highest with --order A,B,C."
            )
        return tuple(sorted(keys, key=lambda key: float(key.replace(",", "."))))
    if target.positive is not None and len(keys) > 1:
        if len(keys) != 2 or text_key(target.positive) not in names:
            raise UsageError(
                f"{where} has the classes {', '.join(names[key] for key in keys)}. "
                f"--positive {target.positive} must name one of exactly two."
            )
        keys.sort(key=text_key(target.positive).__eq__)
    return tuple(names[key] for key in keys)
