"""Result tables: as rows, and as CSV text that is safe to open in a spreadsheet."""

import csv
import io
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from wsipipe.results import Cohort, Exclusion, HeldOut, LabelledBag, Plan, Target, decide, risk_group

Cell = str | float | None
Row = dict[str, Cell]

_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+@-])")  # some locales start a new cell at a semicolon or tab
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


def csv_text(rows: Sequence[Mapping[str, Cell]]) -> str:
    """The columns are the rows' keys, in order of first use."""
    columns = column_names(rows)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(spell, columns))
    writer.writerows([spell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def column_names(rows: Sequence[Mapping[str, object]]) -> list[str]:
    """The rows' keys, in order of first use."""
    return list(dict.fromkeys(name for row in rows for name in row))


def spell(cell: Cell) -> str:
    """A cell as a file holds it: numbers to ten digits, and an apostrophe before text that a spreadsheet would run."""
    if cell is None:
        return ""
    if isinstance(cell, str):
        return cell if _NEGATIVE_NUMBER.fullmatch(cell) else _FORMULA.sub(r"\1'", cell)
    return f"{cell:.10g}"


def label_cells(target: Target, bag: LabelledBag | None) -> Row:
    """`label`, or `time` and `event`. They are blank without a bag."""
    if target.task == "survival":
        return {"time": bag.value, "event": int(bag.event)} if bag else {"time": None, "event": None}
    if bag is None:
        return {"label": None}
    return {"label": target.classes[int(bag.value)] if target.classes else bag.value}


def prediction_cells(target: Target, scores: Sequence[float], class_shares: Sequence[float] = ()) -> Row:
    """`prediction` and `p_<class>` from one bag's probabilities; or `prediction`; or `risk`."""
    cells = _score_cells(target, scores)
    if target.classes:
        return {"prediction": target.classes[int(decide(scores, class_shares, target.task))], **cells}
    return cells


def _score_cells(target: Target, scores: Sequence[float], prefix: str = "") -> Row:
    names = [f"p_{name}" for name in target.classes] or ["risk" if target.task == "survival" else "prediction"]
    return {prefix + name: score for name, score in zip(names, scores, strict=True)}


def arm_cells(target: Target, scores_by_arm: Mapping[str, Sequence[float]]) -> Row:
    """The scores from the slide and from the covariates alone, such as `slide_risk` and `covariates_risk`."""
    by_arm = (_score_cells(target, scores, f"{arm}_") for arm, scores in scores_by_arm.items())
    return {name: cell for cells in by_arm for name, cell in cells.items()}


def held_out_rows(
    cohort: Cohort, held_out: Sequence[HeldOut], alone: Mapping[str, Sequence[HeldOut]] | None = None
) -> list[Row]:
    """One row for each slide and repeat. Pooled slides each carry their patient's prediction."""
    bags, target = {bag.name: bag for bag in cohort.bags}, cohort.target
    repeated = any(part.repeat for part in held_out)
    rows = []
    for index, part in enumerate(held_out):
        risks = defaultdict(list)
        for name, scores in zip(part.bag_names, part.scores, strict=True):
            risks[bags[name].case_id].append(scores[0])
        for at, (name, scores) in enumerate(zip(part.bag_names, part.scores, strict=True)):
            cells = label_cells(target, bags[name]) | prediction_cells(target, scores, part.class_shares)
            if target.task == "survival":
                cells["risk_group"] = risk_group(statistics.fmean(risks[bags[name].case_id]), part.risk_cutoff)
            cells |= arm_cells(target, {arm: parts[index].scores[at] for arm, parts in (alone or {}).items()})
            rows += [row | cells for row in _slide_rows(bags[name], part.repeat if repeated else None, part.fold)]
    return sorted(rows, key=lambda row: (row.get("repeat"), row["slide_id"]))


def split_rows(cohort: Cohort, plan: Plan) -> list[Row]:
    """One row for each slide and repeat: the first fold that tests it, and its part in every fold."""
    repeated = any(fold.repeat for fold in plan.folds)
    tested_in = {(fold.repeat, index): fold.fold for fold in reversed(plan.folds) for index in fold.test}
    sides: dict[tuple[int, int], Row] = {}
    for fold in plan.folds:
        for side, indices in {"train": fold.train, "val": fold.val, "test": fold.test}.items():
            for index in indices:
                column = "split" if plan.grouped_by == "split" else f"fold_{fold.fold}"
                sides.setdefault((fold.repeat, index), {})[column] = side
    rows = []
    for (repeat, index), cells in sorted(sides.items()):
        bag, fold_number = cohort.bags[index], tested_in.get((repeat, index))
        rows += [
            row | {"site": bag.site} | cells for row in _slide_rows(bag, repeat if repeated else None, fold_number)
        ]
    return rows


def exclusions_csv(cohort: Cohort) -> str:
    """One row for each slide or row of the sheet that was left out."""
    return csv_text(exclusion_rows(cohort.exclusions)) if cohort.exclusions else "id,reason,detail\n"


def exclusion_rows(exclusions: Iterable[Exclusion]) -> list[dict[str, str]]:
    """In the order given."""
    return [{"id": left.name, "reason": left.reason, "detail": left.detail} for left in exclusions]


def _slide_rows(bag: LabelledBag, repeat: int | None, fold: int | None) -> list[Row]:
    position: Row = {"fold": fold} if repeat is None else {"repeat": repeat, "fold": fold}
    return [{"slide_id": slide_id, "case_id": bag.case_id, **position} for slide_id in bag.slide_ids]
