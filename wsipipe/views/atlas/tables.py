"""An atlas as CSV files."""

from wsipipe.results import Target
from wsipipe.views.atlas.contents import Atlas, Patch, PatternFindings, SlideFindings
from wsipipe.views.tables import Row, csv_text


def _output_keys(target: Target) -> list[str]:
    return list(target.classes) or ["risk" if target.task == "survival" else target.column]


def patterns_csv(atlas: Atlas) -> str:
    """A row for each pattern."""

    def cells(pattern: PatternFindings) -> Row:
        evidence = dict(zip(_output_keys(atlas.target), pattern.evidence, strict=True))
        return {
            "share": pattern.share,
            **{f"evidence_{key}": estimate.value for key, estimate in evidence.items()},
            **{f"low_{key}": estimate.low for key, estimate in evidence.items()},
            **{f"high_{key}": estimate.high for key, estimate in evidence.items()},
            **{f"share_{group.key}": share for group, share in zip(atlas.groups, pattern.group_shares, strict=True)},
            "attention": pattern.attention_share if atlas.has_attention else None,
            "patches": pattern.patches,
            "patients": pattern.patients,
            "held_out_patients": pattern.held_out_patients,
            "flag": "; ".join(f"{kind} {flag.source}" for kind, flag in pattern.flags.items()),
        }

    return csv_text([{"pattern": number, **cells(pattern)} for number, pattern in enumerate(atlas.patterns)])


def patches_csv(atlas: Atlas) -> str:
    """A row for each patch that the page shows, or would show if it had the slides."""

    def row(patch: Patch, shown_as: str, of: str | int) -> Row:
        x, y = patch.corner_px or (None, None)
        place: Row = {"slide_id": patch.slide_id, "row": patch.row, "x": x, "y": y}
        return place | {"shown_as": shown_as, "of": of, "evidence": patch.evidence}

    keys = _output_keys(atlas.target)
    rows = [row(patch, "example", number) for number, patches in enumerate(atlas.examples) for patch in patches]
    for output, against, patches in atlas.extremes:
        rows += [row(patch, "against" if against else "for", keys[output]) for patch in patches]
    return csv_text(rows)


def slides_csv(atlas: Atlas) -> str:
    """A row for each slide, with its places in the maps and its share of each pattern."""

    def row(slide: SlideFindings) -> Row:
        standing, (attended_x, attended_y) = slide.standing, slide.by_attention or (None, None)
        return {
            "slide_id": standing.slide_id,
            "case_id": slide.case_id,
            "site": slide.site,
            "label": standing.label,
            "error": standing.error,
            "tissue_x": slide.by_tissue[0],
            "tissue_y": slide.by_tissue[1],
            "attended_x": attended_x,
            "attended_y": attended_y,
            **{f"pattern_{number}": share for number, share in enumerate(slide.shares)},
        }

    return csv_text(list(map(row, atlas.slides)))
