"""Recognises one scan under several ids."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from wsipipe.workspace.records import SlideRecord


def same_content(records: Iterable[SlideRecord]) -> list[str]:
    """Describe each slide that is present under several ids."""
    opened = [record for record in records if record.facts]
    ids = defaultdict(list)
    for slide_id, identity in identities(opened).items():
        ids[identity].append(slide_id)
    return [" = ".join(names) for names in ids.values() if len(names) > 1]


def identities(records: Sequence[SlideRecord]) -> dict[str, str]:
    """What each scan is known by: its fingerprint, unless a scan that looks different has the same one."""
    looks: dict[str, set[str | None]] = defaultdict(set)
    for record in records:
        looks[record.fingerprint] |= {record.overview_hash} - {None}
    return {
        record.slide_id: record.fingerprint + (record.overview_hash or "") * (len(looks[record.fingerprint]) > 1)
        for record in records
    }
