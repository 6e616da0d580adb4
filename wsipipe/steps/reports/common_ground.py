"""Brings several models' held-out predictions onto the bags that all of them tested, with one label each."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from wsipipe.cohort.cells import text_key
from wsipipe.cohort.groups import link
from wsipipe.errors import WsipipeError
from wsipipe.results import Cohort, HeldOut, LabelledBag, Target, counted
from wsipipe.workspace.models import ModelCard
from wsipipe.workspace.outcome import some_of


class CommonGround(NamedTuple):
    """One cohort, each model's predictions for it by name, and what was left out on the way."""

    cohort: Cohort
    held_out: dict[str, list[HeldOut]]
    notes: list[str]


class _Side(NamedTuple):
    bags: dict[str, LabelledBag]
    held_out: list[HeldOut]


def common_ground(cards: Mapping[str, ModelCard]) -> CommonGround:
    """Slides are matched by id. For survival, or if any model pools slides, all are compared by patient."""
    first = next(iter(cards.values())).cohort
    by_patient = first.target.task == "survival" or any(card.cohort.pooled for card in cards.values())
    sides = {name: _in_terms_of(first.target, name, card) for name, card in cards.items()}
    if by_patient:
        sides = {name: _by_patient(side) for name, side in sides.items()}
    unit = "patient" if by_patient else "slide"
    tested = {name: {bag for part in side.held_out for bag in part.bag_names} for name, side in sides.items()}
    shared = sorted(set.intersection(*tested.values()))
    if not shared:
        raise WsipipeError(f"{' and '.join(cards)} tested no {unit} in common. Compare models of one cohort.")
    notes = [
        f"{name} also tested {counted(len(own) - len(shared), unit)} that not all models did. They are left out."
        for name, own in tested.items()
        if len(own) > len(shared)
    ]
    disputed = {
        bag for bag in shared if len({(side.bags[bag].value, side.bags[bag].event) for side in sides.values()}) > 1
    }
    columns = dict.fromkeys(card.cohort.target.column for card in cards.values())
    if disputed and (len(columns) > 1 or len(disputed) > len(shared) / 4):
        raise WsipipeError(
            f"The models predict different things ({', '.join(columns)}): their labels differ for "
            f"{counted(len(disputed), unit)}, such as {min(disputed)}. Compare models of one target."
        )
    if disputed:
        notes.append(f"Left out, as the models were given different labels for them: {some_of(sorted(disputed))}.")
    kept = [bag for bag in shared if bag not in disputed]
    groups = link([[(name, side.bags[bag].group) for name, side in sides.items()] for bag in kept])
    own_bags = next(iter(sides.values())).bags
    bags = tuple(replace(own_bags[bag], group=group) for bag, group in zip(kept, groups, strict=True))
    held_out = {name: _only(side.held_out, set(kept)) for name, side in sides.items()}
    return CommonGround(Cohort(first.sheet, first.target, bags, pooled=by_patient), held_out, notes)


def _in_terms_of(target: Target, name: str, card: ModelCard) -> _Side:
    """With the classes in the order of `target`."""
    own = card.cohort.target
    keys, wanted = ([text_key(name) for name in one.classes] for one in (own, target))
    if own.task != target.task or (keys != wanted if own.task == "ordinal" else set(keys) != set(wanted)):
        raise WsipipeError(
            f"{name} predicts {_described(own)}, and the first {_described(target)}. Compare models of one target."
        )
    if keys == wanted:
        return _Side({bag.name: bag for bag in card.cohort.bags}, card.held_out)
    order = [keys.index(key) for key in wanted]
    bags = {bag.name: replace(bag, value=float(order.index(int(bag.value)))) for bag in card.cohort.bags}
    held_out = [
        replace(
            part,
            scores=np.take(part.scores, order, 1).tolist(),
            class_shares=tuple(part.class_shares[at] for at in order),
        )
        for part in card.held_out
    ]
    return _Side(bags, held_out)


def _described(target: Target) -> str:
    return f"{target.column} ({', '.join((target.task, *target.classes))})"


def _by_patient(side: _Side) -> _Side:
    """A patient's score is the mean of their slides'. One whose slides differ in label is left out."""
    slides = defaultdict(list)
    for bag in side.bags.values():
        slides[bag.case_id].append(bag)
    bags = {
        case_id: replace(own[0], name=case_id, slide_ids=tuple(slide for bag in own for slide in bag.slide_ids))
        for case_id, own in slides.items()
        if len({(bag.value, bag.event) for bag in own}) == 1
    }
    held_out = []
    for part in side.held_out:
        scores = defaultdict(list)
        for name, own_scores in zip(part.bag_names, part.scores, strict=True):
            scores[side.bags[name].case_id].append(own_scores)
        held_out.append(
            replace(part, bag_names=list(scores), scores=[np.mean(own, 0).tolist() for own in scores.values()])
        )
    return _Side(bags, _only(held_out, set(bags)))


def _only(held_out: list[HeldOut], names: set[str]) -> list[HeldOut]:
    parts = []
    for part in held_out:
        if rows := [row for row, name in enumerate(part.bag_names) if name in names]:
            parts.append(
                replace(
                    part, bag_names=[part.bag_names[row] for row in rows], scores=[part.scores[row] for row in rows]
                )
            )
    return parts
