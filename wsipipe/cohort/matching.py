"""Pairs a sheet's rows with slides, and accounts for those left over on either side."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from wsipipe.cohort.ids import SlideFinder, id_key, patients_in_name, tcga_patient, tcga_sample_type
from wsipipe.cohort.sheets import Sheet
from wsipipe.results import Exclusion

NO_SLIDE = "row with no slide"
NO_ROW = "slide with no row"
PATIENT_ROW = "row for a patient, among rows for slides"


def match_rows(sheet: Sheet, slide_ids: Collection[str]) -> tuple[dict[str, list[int]], list[Exclusion]]:
    """The rows that speak of each slide, in order of slide id."""
    by_slide = sheet.has("slide_id")
    if sheet.has("case_id") and not by_slide:
        _refuse_slides_among_patients(sheet, slide_ids)
    rows_by_slide, hints = (_by_slide if by_slide else _by_patient)(sheet, slide_ids)
    used = {row for rows in rows_by_slide.values() for row in rows}
    of_patients = set(patient_rows(sheet, rows_by_slide).values())
    exclusions = [
        Exclusion(
            cell or "(blank id)",
            PATIENT_ROW if row in of_patients else NO_SLIDE,
            f"row {sheet.row_numbers[row]}{hints.get(row, '')}",
        )
        for row, cell in enumerate(sheet.column(id_column(sheet)))
        if row not in used
    ]
    exclusions += [Exclusion(slide_id, NO_ROW) for slide_id in sorted(slide_ids) if slide_id not in rows_by_slide]
    return dict(sorted(rows_by_slide.items())), exclusions


def id_column(sheet: Sheet) -> str:
    """The column by which the sheet's rows are matched to slides."""
    return next(filter(sheet.has, ("slide_id", "case_id")), "sample_id")


def names_its_sample(sheet: Sheet, slide_id: str, rows: Sequence[int]) -> bool:
    """Whether a TCGA slide's rows are about that slide or its type of sample, and not only about its patient."""
    columns = [sheet.position(name) for name in ("sample_id", "case_id")]
    cells = (cell for row in rows for at, cell in enumerate(sheet.rows[row]) if at in columns)
    return sheet.has("slide_id") or tcga_sample_type(slide_id) in map(tcga_sample_type, cells)


def patient_in_cell(cell: str) -> str:
    """CAMELYON17 names each patient by the archive of their slides."""
    return cell.removesuffix(".zip")


def patient_rows(sheet: Sheet, rows_by_slide: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """By slide: a row among the slides' rows that names no slide, but the patient whose id starts this one's."""
    if not sheet.has("slide_id") or sheet.has("case_id"):
        return {}
    used = {row for rows in rows_by_slide.values() for row in rows}
    cells = enumerate(sheet.column("slide_id"))
    spare = {id_key(patient_in_cell(cell)): row for row, cell in cells if cell and row not in used}
    return {slide_id: spare[keys[-1]] for slide_id in rows_by_slide if (keys := patients_in_name(slide_id, spare))}


def _refuse_slides_among_patients(sheet: Sheet, slide_ids: Collection[str]) -> None:
    """A slide that is named after its patient is fine, but a row for the slide beside one for its patient is not."""
    cells, heading = sheet.column("case_id"), sheet.header[sheet.position("case_id") or 0]
    as_slides = replace(sheet, header=["slide_id"], rows=[[cell] for cell in cells], headings={})
    rows_by_slide, _ = _by_slide(as_slides, slide_ids)
    for slide_id, row in patient_rows(as_slides, rows_by_slide).items():
        of_slide = rows_by_slide[slide_id][0]
        raise sheet.error(
            of_slide,
            f"the column {heading!r} mixes slides, such as {cells[of_slide]}, with patients, such as {cells[row]} "
            f"in row {sheet.row_numbers[row]}. To learn the slides' labels, add --slide-column {shlex.quote(heading)}. "
            "To learn the patients', delete the slides' rows and add --pool-patients.",
        )


def _by_slide(sheet: Sheet, slide_ids: Collection[str]) -> tuple[dict[str, list[int]], dict[int, str]]:
    finder = SlideFinder(slide_ids)
    rows_by_slide = defaultdict(list)
    hints = {}
    for row, cell in enumerate(sheet.column("slide_id")):
        if slide_id := finder.find(cell):
            rows_by_slide[slide_id].append(row)
        elif lookalike := finder.lookalike(cell):
            hints[row] = f"; did you mean {lookalike}?"
    return rows_by_slide, hints


def _by_patient(sheet: Sheet, slide_ids: Collection[str]) -> tuple[dict[str, list[int]], dict[int, str]]:
    samples = sheet.column("sample_id")
    cases = sheet.column("case_id") if sheet.has("case_id") else [tcga_patient(cell) or cell for cell in samples]
    rows_by_case = defaultdict(list)
    for row, case_id in enumerate(cases):
        rows_by_case[id_key(patient_in_cell(case_id))].append(row)
    rows_by_slide = {}
    for slide_id in slide_ids:
        matches = [rows_by_case[key] for key in patients_in_name(slide_id, rows_by_case)]
        if len(matches) > 1:
            raise sheet.error(
                matches[1][0],
                f"slide {slide_id} could belong to patient {cases[matches[0][0]]} or {cases[matches[1][0]]}. "
                "Add a slide_id column.",
            )
        if matches and (rows := _rows_of_sample(slide_id, matches[0], samples)):
            rows_by_slide[slide_id] = rows
    unmatched = SlideFinder([slide_id for slide_id in slide_ids if slide_id not in rows_by_slide])
    lookalikes = enumerate(map(unmatched.lookalike, cases))
    return rows_by_slide, {row: f"; did you mean {slide_id}?" for row, slide_id in lookalikes if slide_id}


def _rows_of_sample(slide_id: str, rows: list[int], samples: list[str]) -> list[int]:
    """cBioPortal and GDC have a row for each sample, such as a patient's primary tumour and its metastasis."""
    if exact := [row for row in rows if samples[row] and id_key(slide_id).startswith(id_key(samples[row]))]:
        return exact
    if (own_type := tcga_sample_type(slide_id)) is None:
        return rows
    # A diagnostic slide has the vial Z, whichever vial of its sample was sequenced.
    return [row for row in rows if tcga_sample_type(samples[row]) in (own_type, None)]
