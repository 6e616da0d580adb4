"""The slides that an atlas covers: a model's cohort, as far as the workspace still has it."""

from typing import NamedTuple

from wsipipe.errors import WsipipeError
from wsipipe.results import LabelledBag
from wsipipe.steps.inference.attribution import Attribution
from wsipipe.steps.inference.model import Model
from wsipipe.workspace.features import FeatureFile
from wsipipe.workspace.freshness import KnownSlide, stamp_all
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.outcome import Outcome


class Member(NamedTuple):
    """A bag of the cohort, with the features of each of its slides."""

    bag: LabelledBag
    files: list[FeatureFile]
    # The folds that held its patient out. Without any, it has no evidence.
    folds: list[int]


def find_members(model: Model, inventory: Inventory, outcome: Outcome) -> list[Member]:
    """A slide whose features are not those that the model was trained on fails."""
    card, space = model.card, inventory.space
    attribution, set_name, members = Attribution(space, card), card.recipe.features.name, []
    for bag in inventory.unchanged_bags(card):
        features = inventory.feature_set(set_name)
        # Their checksums are verified as they are read.
        found = [features.file(slide_id, inventory.records.get(slide_id), verify=False) for slide_id in bag.slide_ids]
        if all(found):
            folds, basis, _ = attribution.scorers(bag.slide_ids[0], bag.fingerprints[0], bag)
            members.append(Member(bag, list(filter(None, found)), folds if basis == "held out" else []))
    if not any(member.folds for member in members):
        raise WsipipeError(
            f"{space.folder(card.recipe.features)} has none of the features that {model.name} was tested on, or they "
            "have changed. Give the --workspace that it was trained in, or repeat `wsipipe train`."
        )
    present = {slide_id for member in members for slide_id in member.bag.slide_ids}
    for slide_id in set(card.cohort.slide_ids) - present:
        outcome.failed[slide_id] = (
            f"Its features are gone, damaged or no longer those that {model.name} was trained on, so it is not in the "
            "atlas. Make them again, and repeat `wsipipe train`."
        )
    return members


def slides_at_hand(members: list[Member], inventory: Inventory) -> dict[str, KnownSlide]:
    """By id: those whose files are there, and whose patches have a place on them."""
    placed = [
        inventory.records[slide_id]
        for member in members
        for slide_id, file in zip(member.bag.slide_ids, member.files, strict=True)
        if slide_id in inventory.records and slide_id not in inventory.replaced and file.header.has_coordinates
    ]
    space = inventory.space
    found = zip(placed, stamp_all(placed, lambda record: record.locate(space)), strict=True)
    return {record.slide_id: KnownSlide(space, record, *located) for record, located in found if located}
