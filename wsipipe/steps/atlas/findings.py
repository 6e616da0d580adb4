"""From the slides' tallies to what an atlas says of each pattern and each slide."""

from collections.abc import Mapping, Sequence

import numpy as np

from wsipipe.results import LabelledBag, Target
from wsipipe.stats.patterns import main_source, mean_over_patches, plane_of, sum_by
from wsipipe.steps.atlas.tally import SlideTally
from wsipipe.steps.inference.standings import Standings, held_out_scores
from wsipipe.views.atlas.contents import Flag, LabelGroup, PatternFindings, SlideFindings
from wsipipe.views.verdict import Standing, label_text
from wsipipe.workspace.models import ModelCard


def strongest_first(tallies: Sequence[SlideTally]) -> np.ndarray:
    """The patterns that occur, by their evidence for the positive class, a higher value, or their own best class."""
    held_out = [(tally.counts, tally.response.evidence_sums) for tally in tallies if tally.response]
    counts, sums = (np.sum(values, 0) for values in zip(*held_out, strict=True))
    strongest_sums = sums[:, -1] if sums.shape[1] <= 2 else sums.max(1)
    strength = np.where(counts > 0, strongest_sums / counts.clip(1), -np.inf)
    order = np.argsort(-strength, stable=True)
    return order[np.sum([tally.counts for tally in tallies], 0)[order] > 0]


def label_groups(target: Target, bags: Sequence[LabelledBag]) -> tuple[list[LabelGroup], list[int | None]]:
    """The classes, or groups that stand for them, and each bag's. A bag that was censored early has none."""
    values = [bag.value for bag in bags]
    if target.classes:
        return [LabelGroup(name, name) for name in target.classes], list(map(int, values))
    if target.task == "regression":
        low, high = np.quantile(values, (1 / 3, 2 / 3), method="lower")
        titles = (f"up to {low:.3g}", f"{low:.3g} to {high:.3g}", f"above {high:.3g}")
        groups = list(map(LabelGroup, ("lowest_third", "middle_third", "highest_third"), titles))
        return groups, np.searchsorted((low, high), values).tolist()
    middle = np.median([bag.value for bag in bags if bag.event] or values)
    groups = [
        LabelGroup("no_early_event", f"no event by {middle:.3g}"),
        LabelGroup("early_event", f"event by {middle:.3g}"),
    ]
    return groups, [0 if bag.value > middle else 1 if bag.event else None for bag in bags]


def pattern_findings(
    tallies: Sequence[SlideTally],
    group_count: int,
    groups: Sequence[int | None],
    scanners: Mapping[str, tuple[str, str]],
) -> list[PatternFindings]:
    """`groups` has each slide's label group, and `scanners` its scanner, without and with its resolution."""
    counts = np.array([tally.counts for tally in tallies])
    by_group = dict(zip(*sum_by(groups, counts), strict=True))
    patient_counts = sum_by([tally.bag.group for tally in tallies], counts)[1]
    held_out = [(tally, tally.response) for tally in tallies if tally.response]
    patients = [tally.bag.group for tally, _ in held_out]
    held_out_counts = sum_by(patients, np.array([tally.counts for tally, _ in held_out]))[1]
    evidence_sums = sum_by(patients, np.array([response.evidence_sums for _, response in held_out]))[1]
    attention = np.mean([response.attention_shares for _, response in held_out], 0)
    flags = _flags(tallies, counts, scanners)
    return [
        PatternFindings(
            share=float(counts[:, pattern].sum() / counts.sum()),
            group_shares=[
                float(by_group[group][pattern] / by_group[group].sum()) if group in by_group else None
                for group in range(group_count)
            ],
            attention_share=float(attention[pattern]),
            evidence=[mean_over_patches(sums, held_out_counts[:, pattern]) for sums in evidence_sums[:, pattern].T],
            patches=int(counts[:, pattern].sum()),
            patients=int(np.count_nonzero(patient_counts[:, pattern])),
            held_out_patients=int(np.count_nonzero(held_out_counts[:, pattern])),
            flags=flags[pattern],
        )
        for pattern in range(counts.shape[1])
    ]


def _flags(
    tallies: Sequence[SlideTally], counts: np.ndarray, scanners: Mapping[str, tuple[str, str]]
) -> list[dict[str, Flag]]:
    """For each pattern, by the kind of source. A pattern of one slide says nothing about its site or scanner."""
    makes, modes = zip(*(scanners.get(tally.slide_id, (None, None)) for tally in tallies), strict=True)
    kinds: list[tuple[str, Sequence[str | None]]] = [
        ("slide", [tally.slide_id for tally in tallies]),
        ("site", [tally.bag.site for tally in tallies]),
        ("scanner", makes),
        ("scanner", modes),
    ]
    flags: list[dict[str, Flag]] = [{} for _ in range(counts.shape[1])]
    for kind, sources in kinds:
        names, by_source = sum_by(sources, counts)
        of_all = by_source.sum(1)
        for of_pattern, found in zip(by_source.T, flags, strict=True):
            source = main_source(of_pattern, of_all)
            if source is not None and names[source] and "slide" not in found:
                shares = of_pattern[source] / of_pattern.sum(), of_all[source] / of_all.sum()
                found.setdefault(kind, Flag(str(names[source]), *map(float, shares)))
    return flags


def slide_findings(card: ModelCard, tallies: Sequence[SlideTally], groups: Sequence[int | None]) -> list[SlideFindings]:
    """With each slide's place in two maps: by all its tissue and, if it was held out, by what the model attended to."""
    scores, standings, target = held_out_scores(card), Standings(card), card.cohort.target
    by_tissue = plane_of(np.array([tally.mean_place for tally in tallies])).tolist()
    attended = {tally.slide_id: tally.response.attended_place for tally in tallies if tally.response}
    by_attention = dict(zip(attended, plane_of(np.array(list(attended.values()))).tolist(), strict=True))

    def standing(tally: SlideTally) -> Standing:
        if score := scores.get(tally.bag.name):
            return standings.of(tally.slide_id, score, tally.bag)
        return Standing(tally.slide_id, label=label_text(target, tally.bag))

    return [
        SlideFindings(
            standing=standing(tally),
            case_id=tally.bag.case_id,
            site=tally.bag.site,
            group=group,
            by_tissue=place,
            by_attention=by_attention.get(tally.slide_id),
            shares=(tally.counts / tally.counts.sum()).tolist(),
        )
        for tally, group, place in zip(tallies, groups, by_tissue, strict=True)
    ]
