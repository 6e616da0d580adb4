"""Works out which slide a user means, where cohorts have slides of one id."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from wsipipe.errors import WsipipeError
from wsipipe.names import as_system, slide_id_in_cell
from wsipipe.recipes import ImportedRecipe
from wsipipe.workspace.files import Stored, read_json
from wsipipe.workspace.headers import FeatureHeader
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.models import CARD_FILE, ModelCard
from wsipipe.workspace.patients import Patients
from wsipipe.workspace.predictions import read_prediction
from wsipipe.workspace.records import VARIANT_SUFFIX, SlideRecord, id_in_set, path_hints, without_id_suffix

# Of tiled slides, and of features that were imported without --name
_MAIN_COHORT = ""


class MeantSlide(Stored, frozen=True):
    """One slide, by all that the workspace may know it as."""

    # The id of its file
    name: str
    # The ids of its records and its results
    ids: list[str]
    # The imported feature sets in which `name` is this slide
    sets: list[str]
    fingerprints: list[str]
    # The ids that remove the other slides of this name
    namesakes: list[str]


class SlideIndex:
    """The workspace's slides, by their records, their imported features and the models that learnt from them."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory, self._space, self._patients = inventory, inventory.space, Patients(inventory.space)
        self._cohorts = {
            name: recipe.cohort for name, recipe in inventory.recipes.items() if isinstance(recipe, ImportedRecipe)
        }
        # By feature set, and then by slide
        self.imported: dict[str, dict[str, FeatureHeader]] = {
            name: {one: file.header for one, file in inventory.feature_set(name).imported(verify=False).items() if file}
            for name in self._cohorts
        }

    @cached_property
    def cards(self) -> dict[Path, ModelCard]:
        """By folder, of the present models and the replaced ones."""
        folders = [*map(self._space.model_folder, self._space.models()), *self._space.replaced_models()]
        return {folder: card for folder in folders if (card := read_json(folder / CARD_FILE, ModelCard))}

    @cached_property
    def _trained(self) -> set[tuple[str, str]]:
        """The cohort and id of each slide that a model learnt from."""
        return {
            (getattr(card.recipe.features, "cohort", _MAIN_COHORT), slide_id)
            for card in self.cards.values()
            for slide_id in card.cohort.slide_ids
        }

    @property
    def known_ids(self) -> set[str]:
        """Those of the slides that have a record or imported features."""
        return set(self._inventory.records).union(*self.imported.values())

    def owns(self, slide: MeantSlide, slide_id: str, set_name: str) -> bool:
        """Whether a result with this id, which was made from this feature set, is the slide's."""
        if set_name in self._cohorts:
            return set_name in slide.sets and without_id_suffix(slide_id) == slide.name
        return slide_id in slide.ids

    def find(self, given: str) -> MeantSlide:
        """`given` is an id as the tables show it, or the path of a slide or of its imported features."""
        slide_id = given if given in self.known_ids else self._id_at(given) or slide_id_in_cell(given)
        name = slide_id if slide_id in self.known_ids - self._outside_ids else without_id_suffix(slide_id)
        if set_name := next((one for one in self._cohorts if id_in_set(name, one) == slide_id), None):
            return self._in_cohort(name, self._cohorts[set_name], set_name)
        if slide_id != name:
            record = self._inventory.records.get(slide_id)
            is_variant = slide_id.endswith(VARIANT_SUFFIX)  # its scan stays, as a slide of the cohort
            return MeantSlide(name, [slide_id], [], [record.fingerprint] if record and not is_variant else [], [name])
        return self._in_cohort(name, self._cohort_of_plain_id(name))

    @property
    def _outside_ids(self) -> set[str]:
        return {slide_id for slide_id, record in self._inventory.records.items() if not record.in_cohort}

    def _id_at(self, given: str) -> str | None:
        """The id of the slide whose file, or whose features' source, is at this path."""
        if not os.path.dirname(given):  # noqa: PTH120 - Path would drop the dot of ./a.svs
            return None
        absolute, relative = path_hints(self._space, Path(as_system(given)).expanduser())
        records = [one for one in self._inventory.records.values() if {absolute, relative} & set(one.paths)]
        found = [one.slide_id for one in records if not one.slide_id.endswith(VARIANT_SUFFIX)] or [
            id_in_set(slide_id, set_name)
            for set_name, headers in self.imported.items()
            for slide_id, header in headers.items()
            if header.made_with["source"] == absolute
        ]
        if len(found) > 1:
            raise WsipipeError(f"{given} holds {len(found):,} slides, such as {found[0]}. Name one by its id.")
        if not found and (others := self._in_cohort(slide_id_in_cell(given), _MAIN_COHORT).namesakes):
            raise WsipipeError(
                f"No slide of {self._space.root} came from {given}, and several have its id. Name one of: "
                f"{', '.join([slide_id_in_cell(given), *others])}."
            )
        return next(iter(found), None)

    def _own_record(self, name: str) -> SlideRecord | None:
        """None also for a record that is only there to draw imported features on."""
        record = self._inventory.records.get(name)
        return record if record and (record.in_cohort or record.facts) else None

    def _cohorts_with(self, name: str) -> set[str]:
        cohorts = {self._cohorts[set_name] for set_name, headers in self.imported.items() if name in headers}
        cohorts |= {one for one in (_MAIN_COHORT, *self._cohorts.values()) if (one, name) in self._trained}
        return cohorts | ({_MAIN_COHORT} if self._own_record(name) else set())

    def _cohort_of_plain_id(self, name: str) -> str:
        """A plain id means the main cohort's slide. It must not come to mean a namesake once that one has gone."""
        cohorts = self._cohorts_with(name)
        if not cohorts or _MAIN_COHORT in cohorts:
            return _MAIN_COHORT
        sets = [set_name for set_name, cohort in self._cohorts.items() if cohort in cohorts]
        if len(cohorts) == 1 and (self._is_predicted_as(name, sets) or not self._shares_ids_with_main(sets)):
            return cohorts.pop()
        choices = ", ".join(f"{id_in_set(name, set_name)} for that of {set_name}" for set_name in sets)
        raise WsipipeError(f"Cohorts of {self._space.root} have the same ids, so {name} is not clear. Give {choices}.")

    def _is_predicted_as(self, name: str, sets: list[str]) -> bool:
        stored = (read_prediction(folder, name) for folder in self._space.root.glob("predictions/[!.]*/"))
        return any(prediction and prediction.features in sets for prediction in stored)

    def _shares_ids_with_main(self, sets: list[str]) -> bool:
        return any(_MAIN_COHORT in self._cohorts_with(name) for set_name in sets for name in self.imported[set_name])

    def _in_cohort(self, name: str, cohort: str, named_set: str | None = None) -> MeantSlide:
        """A cohort's sets hold the same slides, unless sheets have given those of one id different patients."""
        held = {set_name: headers[name].fingerprint for set_name, headers in self.imported.items() if name in headers}
        own_sets = [set_name for set_name, its_cohort in self._cohorts.items() if its_cohort == cohort]
        record = self._own_record(name) if cohort == _MAIN_COHORT else None
        scans = [
            held.get(named_set or ""),
            record.fingerprint if record else None,
            *self._trained_scans(name, own_sets),
        ]
        patient = self._patient(name, [*scans, *map(held.get, own_sets)])

        def is_own(fingerprint: str | None) -> bool:
            return self._patient(name, [fingerprint]) in (None, patient)

        sets = [set_name for set_name in own_sets if is_own(held.get(set_name))]
        record = record if record and is_own(record.fingerprint) else None
        fingerprints = {*filter(None, map(held.get, sets)), *([record.fingerprint] if record else [])}
        sets += [set_name for set_name in held.keys() - sets if held[set_name] in fingerprints]
        others = [id_in_set(name, set_name) for set_name in held if set_name not in sets]
        others += [one for one in self._outside_ids - {name, name + VARIANT_SUFFIX} if without_id_suffix(one) == name]

        cohorts = {cohort, *map(self._cohorts.__getitem__, sets)}
        is_main = _MAIN_COHORT in cohorts and (record or not self._own_record(name))
        has_plain_id = is_main or self._cohorts_with(name) <= cohorts - {_MAIN_COHORT}
        ids = [name, name + VARIANT_SUFFIX] if has_plain_id else []
        others += [] if has_plain_id or not self._own_record(name) else [name]
        ids += [id_in_set(name, set_name) for set_name in sets]
        return MeantSlide(name, ids, sets, sorted(fingerprints), sorted(others))

    def _trained_scans(self, name: str, sets: list[str]) -> list[str]:
        cards = (card for card in self.cards.values() if card.recipe.features.name in sets)
        bags = (bag for card in cards for bag in card.cohort.bags if name in bag.slide_ids)
        return [bag.fingerprints[bag.slide_ids.index(name)] for bag in bags]

    def _patient(self, name: str, fingerprints: Iterable[str | None]) -> str | None:
        """The patient of the first of these scans that has one."""
        return next(filter(None, (self._patients.of_scan(name, scan) for scan in fingerprints if scan)), None)
