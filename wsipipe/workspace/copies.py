"""Recognises one scan under several ids, and the cores of a tissue microarray among those."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from wsipipe.cohort.groups import link
from wsipipe.workspace.arrays import read_arrays
from wsipipe.workspace.features import FeatureFile
from wsipipe.workspace.records import SlideRecord

# Neighbouring cores can both claim a few patches along their border.
_MOST_SHARED_BY_CORES = 0.1


def same_content(records: Iterable[SlideRecord]) -> list[str]:
    """Describe each slide that is present under several ids, with the same regions."""
    opened = [record for record in records if record.facts]
    scans, ids = identities(opened), defaultdict(list)
    for record in opened:
        ids[scans[record.slide_id], record.content_in_regions].append(record.slide_id)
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


def separate_cores(scans: Mapping[str, str], files: Mapping[str, FeatureFile]) -> dict[str, int]:
    """Number the slides that are parts of one scan. Those with many patches in common get the same number.

    `scans` has what each slide's scan is known by. A scan that has only one part, or only copies, is left out.
    """
    slides_of_scan = defaultdict(list)
    for slide_id, scan in scans.items():
        slides_of_scan[scan].append(slide_id)
    cores: dict[str, int] = {}
    for slide_ids in slides_of_scan.values():
        headers = [files[slide_id].header for slide_id in slide_ids]
        # Grids of different resolutions share no corner, though they show the same tissue.
        if len({header.key for header in headers}) > 1 and len({header.patch_size_level0 for header in headers}) == 1:
            numbers = link(_overlapping([files[slide_id] for slide_id in slide_ids]))
            cores |= dict(zip(slide_ids, numbers, strict=True)) if any(numbers) else {}
    return cores


def _overlapping(files: list[FeatureFile]) -> list[set[int]]:
    """For each file: the positions of those that hold many of its patches, which include its own."""
    corners = [list(map(tuple, read_arrays(file.path, "coords")["coords"].tolist())) for file in files]
    holders = defaultdict(list)
    for position, own in enumerate(corners):
        for corner in own:
            holders[corner].append(position)
    shared = [Counter(holder for corner in own for holder in holders[corner]) for own in corners]
    return [
        {holder for holder, count in counts.items() if count > _MOST_SHARED_BY_CORES * len(own)}
        for own, counts in zip(corners, shared, strict=True)
    ]
