"""Reads one table that has an embedding for each slide: a sheet, a DataFrame or NumPy's .npz."""

import re
import zipfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wsipipe.cohort.cells import is_missing, read_numbers
from wsipipe.cohort.sheets import Sheet, read_sheet
from wsipipe.errors import WsipipeError
from wsipipe.names import slide_id_in_cell
from wsipipe.results import natural_order
from wsipipe.user_files import SheetSource

MAX_TABLE_MB = 512
_NUMBERED = re.compile(r"(\D*)\d+")


class EmbeddingTable(NamedTuple):
    """An embedding [width] for each slide id, and the names of the columns that are no part of it."""

    embeddings: dict[str, np.ndarray]
    other_columns: list[str]


def read_embeddings(source: SheetSource) -> EmbeddingTable:
    """A blank cell becomes NaN, so that it costs only its slide."""
    is_npz = isinstance(source, Path) and source.suffix.lower() == ".npz"
    ids, values, other_columns = _from_npz(Path(str(source))) if is_npz else _from_sheet(source)
    slide_ids = [slide_id_in_cell(cell) for cell in ids]
    for slide_id, count in Counter(slide_ids).items():
        if not slide_id or slide_id.startswith("."):
            raise WsipipeError(
                f"{source} has a row whose id is {slide_id!r}. Delete it, or give it an id that starts with no dot."
            )
        if count > 1:
            raise WsipipeError(f"{source} has {count} rows for {slide_id}. Keep one row for each slide.")
    return EmbeddingTable(dict(zip(slide_ids, values, strict=True)), other_columns)


def _from_npz(path: Path) -> tuple[list[str], np.ndarray, list[str]]:
    try:
        with np.load(path) as file:
            arrays = dict(file)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise WsipipeError(
            f"{path} is damaged, or holds objects that are unsafe to load. Save its ids as an array of str."
        ) from error
    tables = [name for name, array in arrays.items() if array.ndim == 2 and array.dtype.kind == "f"]
    lengths = [arrays[name].shape[:1] for name in tables]
    columns = [name for name, array in arrays.items() if array.shape in lengths and array.dtype.kind in "USiu"]
    named_as_ids = [name for name in columns if re.search(r"(?<![a-z])(ids?|slides?|names?)$", name.lower())]
    of_slides = [name for name in named_as_ids if "slide" in name.lower()]
    ids = of_slides or named_as_ids or [name for name in columns if arrays[name].dtype.kind in "US"]
    if len(tables) != 1 or len(ids) != 1:
        found = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
        raise WsipipeError(f"{path} holds {found}. It needs one array of [slides, features], and slide_id [slides].")
    return arrays[ids[0]].astype(str).tolist(), arrays[tables[0]], sorted(arrays.keys() - {*tables, *ids})


def _from_sheet(source: SheetSource) -> tuple[list[str], np.ndarray, list[str]]:
    """Only columns that are numbered alike are features, so that a label or an age beside them is never learnt from."""
    sheet = read_sheet(source, [], ids=(), max_mb=MAX_TABLE_MB)
    stems = [found[1] if (found := _NUMBERED.fullmatch(heading)) else None for heading in sheet.header]
    stem, width = max(Counter(one for one in stems if one is not None).items(), key=lambda one: one[1], default=("", 0))
    if width < 2:
        raise WsipipeError(f"{sheet.path} has no numbered columns of features. Name them f0, f1, f2 and so on.")
    # By their numbers, since another cohort's table may have been sorted as text, with f10 before f2.
    features = sorted(
        (at for at, own in enumerate(stems) if own == stem), key=lambda at: natural_order(sheet.header[at])
    )
    id_position = _id_position(sheet, [at for at, own in enumerate(stems) if own != stem])
    others = [name for at, name in enumerate(sheet.header) if name and at != id_position and stems[at] != stem]
    return ["".join(row[id_position : id_position + 1]) for row in sheet.rows], _numbers(sheet, features), others


def _id_position(sheet: Sheet, candidates: list[int]) -> int:
    """The column with a usual heading, or else the first one if it does more than count the rows."""
    for name in ("slide_id", "manifest_id", "sample_id", "case_id"):
        if (position := sheet.position(name)) is not None:
            return position
    counting = [[str(row) for row in range(start, start + len(sheet.rows))] for start in (0, 1)]
    for position in (at for at in (0, 1) if at in candidates):
        if sheet.header[position] or [row[position] for row in sheet.rows] not in counting:
            return position
    raise WsipipeError(f"{sheet.path} has no column of ids. Add one named slide_id.")


def _numbers(sheet: Sheet, positions: list[int]) -> np.ndarray:
    """[rows, positions]. Plain numbers are read in one call, and any others by the slower rules of a label sheet."""
    try:
        return np.array([[row[at] for at in positions] for row in sheet.rows], float)
    except (ValueError, IndexError):
        numbers = np.full((len(sheet.rows), len(positions)), np.nan)
    for column, name in enumerate(sheet.header[at] for at in positions):
        filled = [row for row, cell in enumerate(sheet.column(name)) if not is_missing(cell)]
        numbers[filled, column] = read_numbers(sheet, name, filled)
    return numbers
