"""Reads the column to predict: classes, numbers or survival times."""

import re
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from wsipipe.cohort.cells import is_number, read_events, read_numbers, text_key
from wsipipe.cohort.sheets import Sheet
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.results import Target

MAX_CLASSES = 200
MAX_NUMERIC_CLASSES = 12

_NEGATIVE = re.compile(
    r"(normal|benign|healthy|control|negative|neg|no|none|not|false|absent|wt|wild|wildtype|low|mss|n|-)\b|non|.*-$"
)
_POSITIVE = re.compile(r"(tumou?r|cancer|malignant|positive|pos|yes|true|present|mut\w*|high|msi\w*)\b|.*\+$")


def target_columns(target: Target) -> list[str]:
    status = [name for name in (target.event, target.censored) if name]
    if target.task == "survival" and len(status) != 1:
        raise UsageError("Survival needs --time and one of --event (1 = it happened) or --censored (1 = it did not).")
    if target.task != "survival" and status:
        raise UsageError("--event and --censored are for survival. Name the time column with --time.")
    if target.task != "classification" and target.positive:
        raise UsageError(f"--positive names a class, and {target.task} has none. Leave it out.")
    return [target.column, *status]


def read_target(sheet: Sheet, target: Target, rows: Sequence[int]) -> tuple[Target, list[tuple[float, bool]]]:
    """The target with its classes filled in, and each row's value and event."""
    if target.task == "classification":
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
    values = read_numbers(sheet, target.column, rows)
    if target.task == "regression":
        return target, [(value, False) for value in values]
    for row, time in zip(rows, values, strict=True):
        if time < 0:
            raise sheet.error(row, f"{target.column} is {time:g}. A time cannot be negative: correct or clear it.")
    events = read_events(sheet, target_columns(target)[1], rows, marks_censoring=bool(target.censored))
    return target, list(zip(values, events, strict=True))


def _find_classes(sheet: Sheet, target: Target, labels: list[str]) -> tuple[str, ...]:
    names: dict[str, str] = {}
    for label, _ in sorted(Counter(labels).items(), key=lambda item: (-item[1], item[0].swapcase())):
        names.setdefault(text_key(label), text_key(label) if is_number(label) else " ".join(label.split()))
    where = f"{sheet.path}: {target.column}"
    if sum(map(is_number, names)) > MAX_NUMERIC_CLASSES:
        raise WsipipeError(f"{where} holds {len(names)} different numbers. To predict a number, add --task regression.")
    if len(names) > MAX_CLASSES:
        raise WsipipeError(f"{where} has {len(names)} classes, and the limit is {MAX_CLASSES}. Check --target.")
    keys = sorted(names, key=_natural_order)
    if len(keys) == 2:
        keys.sort(key=_positivity)
    if target.positive is not None:
        if len(keys) != 2 or text_key(target.positive) not in names:
            raise UsageError(
                f"{where} has the classes {', '.join(names[key] for key in keys)}. "
                f"--positive {target.positive} must name one of exactly two."
            )
        keys.sort(key=text_key(target.positive).__eq__)
    return tuple(names[key] for key in keys)


def _natural_order(key: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), key)


def _positivity(key: str) -> int:
    words = key.replace("_", " ")
    if _NEGATIVE.match(words) or re.search(r"\b(negative|neg|wt|low|free)$", words):
        return -1
    return 1 if _POSITIVE.match(words) else 0
