"""Joins a label sheet and the known slides into a cohort."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from wsipipe.cohort.cells import is_missing, text_key
from wsipipe.cohort.groups import link
from wsipipe.cohort.ids import id_key, is_tcga_normal, tcga_patient, tcga_site
from wsipipe.cohort.matching import NO_SLIDE, match_rows, names_its_sample, patient_in_cell, patient_rows
from wsipipe.cohort.patient_checks import check_patients_across_sites
from wsipipe.cohort.sheets import Sheet, read_sheet
from wsipipe.cohort.targets import blank_rows, read_target, target_columns
from wsipipe.errors import WsipipeError
from wsipipe.names import name_as_text, slide_id_in_cell
from wsipipe.results import Cohort, Exclusion, LabelledBag, Target, counted
from wsipipe.user_files import SheetSource

BLANK_LABEL = "blank label"
NO_FEATURES = "labelled slide without features"
TRAINED_ON = "the model was trained on this slide or patient"
NORMAL_SAMPLE = "normal tissue by its TCGA barcode, which only a row of its own can label"
_ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d\d", re.IGNORECASE)


class Patient(NamedTuple):
    """Whose slide it is, as a sheet says."""

    case_id: str
    site: str | None


def read_label_sheet(source: SheetSource, target: Target, headings: Mapping[str, str] | None = None) -> Sheet:
    """The table that has ids and the target's columns."""
    return read_sheet(source, target_columns(target), headings=headings)


def load_cohort(
    sheet: Sheet | Path,
    target: Target,
    fingerprints: Mapping[str, str],
    without_features: Mapping[str, str] | None = None,
    *,
    pool_patients: bool = False,
    trained_on: Collection[str] = (),
    cores: Mapping[str, int] | None = None,
) -> Cohort:
    """Label the slides in `fingerprints` (id -> content). `without_features` gives a reason for each other known id.

    To evaluate a model, pass its own `Cohort.target`, which fixes the classes, and the slides of its patients as
    `trained_on`. The cohort has no bags if the model was trained on them all. `cores` numbers the slides that are
    separate parts of one scan, as those of a tissue microarray are.
    """
    without_features = {name: why for name, why in (without_features or {}).items() if name not in fingerprints}
    sheet = sheet if isinstance(sheet, Sheet) else read_label_sheet(sheet, target)
    path = sheet.path
    rows_by_slide, exclusions = match_rows(sheet, {*fingerprints, *without_features})
    cases = _cases_of_rows(sheet, rows_by_slide)
    blank = blank_rows(sheet, target, rows_by_slide.values())
    labelled: dict[str, list[int]] = {}
    for slide_id, rows in rows_by_slide.items():
        if all(blank[row] for row in rows):
            exclusions.append(Exclusion(slide_id, BLANK_LABEL, f"row {sheet.row_numbers[rows[0]]}"))
        elif is_tcga_normal(slide_id) and not names_its_sample(sheet, slide_id, rows):
            exclusions.append(Exclusion(slide_id, NORMAL_SAMPLE))
        elif slide_id in without_features:
            exclusions.append(Exclusion(slide_id, NO_FEATURES, without_features[slide_id]))
        else:
            labelled[slide_id] = [row for row in rows if not blank[row]]
    if not labelled:
        raise _nothing_left(sheet, exclusions)

    target, bags = _slide_bags(sheet, target, labelled, fingerprints, cases)
    contents = _contents(bags, cores or {})
    notes = [*_notes(sheet, bags, contents, cores or {}), *check_patients_across_sites(sheet, bags)]
    groups = link([_identities(bag, contents[bag.name]) for bag in bags])
    bags = [replace(bag, group=group) for bag, group in zip(bags, groups, strict=True)]
    seen = {bag.group for bag in bags if bag.name in trained_on}
    exclusions += [Exclusion(bag.name, TRAINED_ON) for bag in bags if bag.group in seen]
    bags = [bag for bag in bags if bag.group not in seen]
    pooled = _pool(path, bags) if pool_patients else bags
    used = {row for rows in labelled.values() for row in rows}
    return Cohort(
        sheet=name_as_text(path.name),
        target=target,
        bags=tuple(pooled),
        exclusions=tuple(exclusions),
        notes=tuple(notes),
        pooled=pool_patients,
        spare_rows=_spare_rows(sheet, cases, used, {bag.case_id for bag in bags}),
        headings=dict(sheet.headings),
    )


def read_patients(sheet: Sheet, slide_ids: Collection[str]) -> dict[str, Patient]:
    """The patient of each slide for which the sheet gives one, with a label or without."""
    rows_by_slide, _ = match_rows(sheet, slide_ids)
    cases, sites = _cases_of_rows(sheet, rows_by_slide), _one_spelling(sheet.column("site"))
    return {
        name: Patient(case, sites[row]) for name, rows in rows_by_slide.items() for row in rows if (case := cases[row])
    }


def _cases_of_rows(sheet: Sheet, rows_by_slide: dict[str, list[int]]) -> list[str | None]:
    cases, slides = sheet.column("case_id"), sheet.column("slide_id")
    for row, cell in enumerate(cases):
        if _ROUNDED_NUMBER.fullmatch(cell):
            raise sheet.error(
                row,
                f"case_id is {cell!r}, a long number that a spreadsheet or pandas has rounded, so that patients "
                "can no longer be told apart. Keep that column as text.",
            )
    for slide_id, of_patient in patient_rows(sheet, rows_by_slide).items():
        for row in rows_by_slide[slide_id]:
            cases[row] = patient_in_cell(slides[of_patient])
    return _one_spelling(cases)


def _spare_rows(sheet: Sheet, cases: list[str | None], used: set[int], in_cohort: set[str]) -> dict[str, str] | None:
    if not sheet.has("slide_id"):
        return None
    rows = enumerate(zip(sheet.column("slide_id"), cases, strict=True))
    return {
        id_key(slide_id_in_cell(cell)): case
        for row, (cell, case) in rows
        if case and case in in_cohort and row not in used
    }


def _nothing_left(sheet: Sheet, exclusions: list[Exclusion]) -> WsipipeError:
    example = {exclusion.reason: exclusion.name for exclusion in reversed(exclusions)}
    counts = Counter(exclusion.reason for exclusion in exclusions)
    found = "; ".join(f"{reason}: {count}, such as {example[reason]!r}" for reason, count in counts.items())
    why = next((exclusion.detail for exclusion in exclusions if exclusion.reason == NO_FEATURES), "")
    fixes = {BLANK_LABEL: "Fill in the labels, or check --target.", NO_FEATURES: f"That slide: {why}"}
    hint = next((left.detail for left in exclusions if left.reason == NO_SLIDE and "?" in left.detail), "")
    by_ids = f"{hint and f'See {hint} '}Use the slides' file names as ids" + (
        "." if sheet.has("slide_id") else ", and name that column with --slide-column."
    )
    fix = next((fixes[reason] for reason in fixes if reason in counts), by_ids)
    return WsipipeError(f"{sheet.path}: no slide has both a label and features ({found}). {fix}")


def _slide_bags(
    sheet: Sheet,
    target: Target,
    rows_by_slide: dict[str, list[int]],
    fingerprints: Mapping[str, str],
    cases: list[str | None],
) -> tuple[Target, list[LabelledBag]]:
    used = sorted({row for rows in rows_by_slide.values() for row in rows})
    target, outcomes = read_target(sheet, target, used)
    outcome_by_row = dict(zip(used, outcomes, strict=True))
    sites, splits = (_one_spelling(sheet.column(name)) for name in ("site", "split"))

    def bag_from(slide_id: str, row: int) -> LabelledBag:
        case_id = cases[row] or tcga_patient(slide_id)
        value, event = outcome_by_row[row]
        return LabelledBag(
            name=slide_id,
            slide_ids=(slide_id,),
            fingerprints=(fingerprints[slide_id],),
            case_id=case_id or slide_id,
            value=float(value),
            event=event,
            site=sites[row] or tcga_site(slide_id) or tcga_site(case_id or ""),
            split=splits[row],
            case_is_assumed=case_id is None,
        )

    bags = []
    for slide_id, (first, *others) in rows_by_slide.items():
        bags.append(bag_from(slide_id, first))
        for row in others:
            if bag_from(slide_id, row) != bags[-1]:
                raise sheet.error(
                    row,
                    f"{slide_id} is listed twice with different values: [{', '.join(sheet.rows[row])}] here and "
                    f"[{', '.join(sheet.rows[first])}] in row {sheet.row_numbers[first]}. Keep one.",
                )
    return target, bags


def _one_spelling(cells: list[str]) -> list[str | None]:
    spellings = {text_key(cell): cell for cell in sorted(cells, reverse=True)}
    return [None if is_missing(cell) else spellings[text_key(cell)] for cell in cells]


def _contents(bags: list[LabelledBag], cores: Mapping[str, int]) -> dict[str, str]:
    """What each slide shows. Parts of one scan are told apart only if the sheet names the patients of them all."""
    in_doubt = {bag.fingerprints[0] for bag in bags if bag.case_is_assumed}
    return {
        bag.name: f"{scan}/{cores[bag.name]}" if bag.name in cores and scan not in in_doubt else scan
        for bag in bags
        for scan in bag.fingerprints
    }


def _identities(bag: LabelledBag, content: str) -> list[tuple[str, str]]:
    keys = [("content", content)] if content else []
    keys += [("patient", id_key(patient)) for patient in map(tcga_patient, bag.slide_ids) if patient]
    # A slide's id stands in for an unknown patient, and says nothing about a patient of that name.
    return keys if bag.case_is_assumed else [*keys, ("patient", id_key(bag.case_id))]


def _notes(sheet: Sheet, bags: list[LabelledBag], contents: Mapping[str, str], cores: Mapping[str, int]) -> list[str]:
    notes = []
    if not sheet.encoding.lower().startswith(("utf", "ascii")):
        notes.append(
            f"The sheet's encoding was guessed to be {sheet.encoding}. If a name looks wrong, save it as CSV UTF-8."
        )
    if unknown := sum(bag.case_is_assumed for bag in bags):
        cause = f"{counted(unknown, 'slide')} without a case_id" if sheet.has("case_id") else "no case_id column"
        notes.append(
            f"The sheet has {cause}, so each such slide counts as its own patient. "
            "If a patient has several slides, give their case_id, or the results will look better than they are."
        )
    copies = defaultdict(list)
    for bag in bags:
        copies[contents[bag.name]].append(bag)
    for same in (same for content, same in copies.items() if content and len(same) > 1):
        conflict = " with different labels" if len({(bag.value, bag.event) for bag in same}) > 1 else ""
        are_parts = len({cores.get(bag.name) for bag in same}) > 1
        tie = "parts of one scan, and not all have a case_id" if are_parts else f"copies of one slide{conflict}"
        names = " and ".join(bag.name for bag in same)
        notes.append(f"{names} are {tie}. They stay on the same side of every split.")
    return notes


def _pool(path: Path, bags: list[LabelledBag]) -> list[LabelledBag]:
    by_case = defaultdict(list)
    for bag in bags:
        by_case[bag.case_id].append(bag)
    pooled = []
    for case_id, slides in by_case.items():
        first = slides[0]
        for other in slides:
            if (other.value, other.event, other.split) != (first.value, first.event, first.split):
                raise WsipipeError(
                    f"{path}: slides {first.name} and {other.name} of patient {case_id} differ in "
                    f"{'label' if other.split == first.split else 'split'}, so they cannot be pooled. "
                    "Make them agree, or leave out --pool-patients."
                )
        slide_ids = tuple(slide.name for slide in slides)
        contents = tuple(slide.fingerprints[0] for slide in slides)
        pooled.append(replace(first, name=case_id, slide_ids=slide_ids, fingerprints=contents))
    return pooled
