"""Writes result tables as CSV text that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

from wsipipe.results import Bag, Cohort, HeldOut, Plan, Target, decide

Cell = str | float | None

_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+@-])")  # some locales start a new cell at a semicolon or tab
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


def csv_text(rows: Sequence[Mapping[str, Cell]]) -> str:
    """The columns are the rows' keys, in order of first use."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_spell, columns))
    writer.writerows([_spell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def _spell(cell: Cell) -> str:
    if cell is None:
        return ""
    if isinstance(cell, str):
        return cell if _NEGATIVE_NUMBER.fullmatch(cell) else _FORMULA.sub(r"\1'", cell)
    return f"{cell:.10g}"


def label_cells(target: Target, bag: Bag | None) -> dict[str, Cell]:
    if target.task == "survival":
        return {"time": bag.value, "event": int(bag.event)} if bag else {"time": None, "event": None}
    return {"label": None if bag is None else target.classes[int(bag.value)] if target.classes else bag.value}


def prediction_cells(target: Target, scores: Sequence[float], class_shares: Sequence[float] = ()) -> dict[str, Cell]:
    """`prediction` and `p_<class>` from one bag's probabilities; or `prediction`; or `risk`."""
    if target.task != "classification":
        return {"risk" if target.task == "survival" else "prediction": scores[0]}
    return {
        "prediction": target.classes[int(decide(scores, class_shares))],
        **{f"p_{name}": score for name, score in zip(target.classes, scores, strict=True)},
    }


def predictions_csv(cohort: Cohort, held_out: Sequence[HeldOut]) -> str:
    """One row for each slide and repeat. Pooled slides each carry their patient's prediction."""
    bags = {bag.name: bag for bag in cohort.bags}
    repeated = any(part.repeat for part in held_out)
    rows = [
        row | label_cells(cohort.target, bags[name]) | prediction_cells(cohort.target, scores, part.class_shares)
        for part in held_out
        for name, scores in zip(part.bag_names, part.scores, strict=True)
        for row in _slide_rows(bags[name], part.repeat if repeated else None, part.fold)
    ]
    return csv_text(sorted(rows, key=lambda row: (row.get("repeat"), row["slide_id"])))


def splits_csv(cohort: Cohort, plan: Plan) -> str:
    """One row for each slide and repeat: the fold that tests it, and its part in every fold."""
    repeated = any(fold.repeat for fold in plan.folds)
    tested_in = {(fold.repeat, index): fold.fold for fold in plan.folds for index in fold.test}
    sides: dict[tuple[int, int], dict[str, Cell]] = {}
    for fold in plan.folds:
        for side, indices in {"train": fold.train, "val": fold.val, "test": fold.test}.items():
            for index in indices:
                column = "split" if plan.grouped_by == "split" else f"fold_{fold.fold}"
                sides.setdefault((fold.repeat, index), {})[column] = side
    return csv_text(
        [
            row | {"site": cohort.bags[index].site} | cells
            for (repeat, index), cells in sorted(sides.items())
            for row in _slide_rows(cohort.bags[index], repeat if repeated else None, tested_in.get((repeat, index)))
        ]
    )


def exclusions_csv(cohort: Cohort) -> str:
    rows = [{"id": left.name, "reason": left.reason, "detail": left.detail} for left in cohort.exclusions]
    return csv_text(rows) if rows else "id,reason,detail\n"


def _slide_rows(bag: Bag, repeat: int | None, fold: int | None) -> list[dict[str, Cell]]:
    position: dict[str, Cell] = {"fold": fold} if repeat is None else {"repeat": repeat, "fold": fold}
    return [{"slide_id": slide_id, "case_id": bag.case_id, **position} for slide_id in bag.slide_ids]
