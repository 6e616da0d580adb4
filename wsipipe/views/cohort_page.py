"""The page that `tile` writes, for checking a cohort before any features are extracted."""

from collections import Counter
from typing import NamedTuple

from wsipipe.names import file_name, name_as_text
from wsipipe.views.pages import render

_PICTURED = 48
_BYTES_PER_VALUE = 2


class SlideRow(NamedTuple):
    """One slide under one tiling. `doubt` runs from 0 to 1."""

    slide_id: str
    # "tiled", "no tissue", "no patches", "failed" or "waiting"
    status: str
    remarks: str
    scanner: str
    mpp: float | None
    mpp_source: str
    tissue_mm2: float
    patch_count: int
    doubt: float

    @property
    def preview(self) -> str | None:
        """The name of its picture, beside the page."""
        return None if self.status in ("failed", "waiting") else name_as_text(file_name(self.slide_id, ".jpg"))


def feature_bytes(patch_count: int, width: int) -> int:
    """The disk space for these patches' features and coordinates."""
    return patch_count * (width * _BYTES_PER_VALUE + 16)


def render_cohort_page(title: str, rows: list[SlideRow], encoder_widths: dict[str, int]) -> str:
    """HTML, with the most doubtful masks first. `encoder_widths` are for estimates of disk space."""
    rows = sorted(rows, key=lambda row: (row.status == "tiled", -row.doubt, row.slide_id))
    patch_count = sum(row.patch_count for row in rows)
    scanners = Counter(f"{row.scanner}, {row.mpp:.2f} µm/px" for row in rows if row.mpp and row.scanner)
    return render(
        "cohort.html",
        title=title,
        rows=rows,
        pictured=[row for row in rows if row.preview][:_PICTURED],
        problems=[row for row in rows if row.status == "failed"],
        statuses=Counter(row.status for row in rows),
        scanners=scanners.most_common(),
        patch_count=patch_count,
        tissue_mm2=sum(row.tissue_mm2 for row in rows),
        disk_bytes={name: feature_bytes(patch_count, width) for name, width in encoder_widths.items()},
    )
