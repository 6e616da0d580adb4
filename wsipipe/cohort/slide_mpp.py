"""Reads the sheet that gives single slides their resolution."""

from wsipipe.cohort.cells import is_missing, read_numbers
from wsipipe.cohort.sheets import Sheet, read_sheet
from wsipipe.names import slide_id_in_cell
from wsipipe.user_files import SheetSource


def read_slide_mpp(source: SheetSource) -> dict[str, float]:
    """Microns per pixel by slide id. A row with a blank value overrides nothing."""
    sheet = read_sheet(source, ["mpp"], ids=["slide_id"])
    return mpp_by_slide(sheet, [slide_id_in_cell(cell) for cell in sheet.column("slide_id")])


def mpp_by_slide(sheet: Sheet, slide_ids: list[str]) -> dict[str, float]:
    """The sheet's mpp column, given the id in each row."""
    rows = [row for row, cell in enumerate(sheet.column("mpp")) if not is_missing(cell)]
    mpps: dict[str, float] = {}
    for row, mpp in zip(rows, read_numbers(sheet, "mpp", rows), strict=True):
        if not slide_ids[row]:
            raise sheet.error(row, "slide_id is blank. Fill it in or delete the row.")
        if mpp <= 0:
            raise sheet.error(row, f"mpp is {mpp:g}. Give the microns per pixel, such as 0.25.")
        if (earlier := mpps.setdefault(slide_ids[row], mpp)) != mpp:
            raise sheet.error(row, f"{slide_ids[row]} has mpp {mpp:g} here and {earlier:g} above. Keep one row.")
    return mpps
