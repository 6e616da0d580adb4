"""Works out which slide a user means, where cohorts have slides of one id."""

import os
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from wsipipe.errors import WsipipeError
from wsipipe.names import as_system, slide_id_in_cell
from wsipipe.recipes import ImportedRecipe
from wsipipe.workspace.files import Stored
from wsipipe.workspace.headers import FeatureHeader
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.models import ModelCard, read_all_cards
from wsipipe.workspace.patients import Patients
from wsipipe.workspace.predictions import read_drawn, read_prediction, read_predictions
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

    def __init__(self, inventory: Inventory, patients: Patients) -> None:
        self._inventory, self._space, self._patients = inventory, inventory.space, patients
        self._cohorts = {
            name: recipe.cohort for name, recipe in inventory.recipes.items() if isinstance(recipe, ImportedRecipe)
        }
        # By feature set, and then by slide
        self.imported: dict[str, dict[str, FeatureHeader]] = {
            name: inventory.feature_set(name).imported_headers() for name in self._cohorts
        }

    @cached_property
    def cards(self) -> dict[Path, ModelCard]:
        """By folder, of the present models and the replaced ones."""
        return read_all_cards(self._space)

    @cached_property
    def _trained(self) -> dict[tuple[str, str], list[str]]:
        """By cohort and id: the fingerprints of the slides that models learnt from."""
        scans = defaultdict(list)
        for card in self.cards.values():
            cohort = getattr(card.recipe.features, "cohort", _MAIN_COHORT)
            for bag in card.cohort.bags:
                for slide_id, fingerprint in zip(bag.slide_ids, bag.fingerprints, strict=True):
                    scans[cohort, slide_id].append(fingerprint)
        return dict(scans)

    @cached_property
    def known_ids(self) -> set[str]:
        """Those of the slides that have a record or imported features."""
        return set(self._inventory.records).union(*self.imported.values())

    @cached_property
    def _suffixed(self) -> dict[str, list[str]]:
        """By the id of their files: the records that got a suffix because another slide had that id."""
        by_name = defaultdict(list)
        for slide_id, record in self._inventory.records.items():
            if record.name != slide_id and not slide_id.endswith(VARIANT_SUFFIX):
                by_name[record.name].append(slide_id)
        return dict(by_name)

    @cached_property
    def _ids_by_path(self) -> dict[str, list[str]]:
        """By the path of a slide, or of the file that features were imported from."""
        ids = defaultdict(list)
        for slide_id, record in self._inventory.records.items():
            for hint in () if slide_id.endswith(VARIANT_SUFFIX) else set(record.paths):
                ids[hint].append(slide_id)
        for set_name, headers in self.imported.items():
            for slide_id, header in headers.items():
                ids[str(header.made_with["source"])].append(id_in_set(slide_id, set_name))
        return dict(ids)

    @cached_property
    def _sets_with_main_ids(self) -> set[str]:
        """The imported sets that have an id which the main cohort has too."""
        return {
            set_name
            for set_name, headers in self.imported.items()
            if any(_MAIN_COHORT in self._cohorts_with(name) for name in headers)
        }

    def owns(self, slide: MeantSlide, slide_id: str, set_name: str) -> bool:
        """Whether a result with this id, which was made from this feature set, is the slide's."""
        if set_name in self._cohorts:
            return set_name in slide.sets and without_id_suffix(slide_id) == slide.name
        return slide_id in slide.ids

    def find(self, given: str) -> MeantSlide:
        """`given` is an id as the tables show it, or the path of a slide or of its imported features."""
        if given in self.known_ids:
            slide_id = given
        else:
            slide_id = self._id_at(given) if os.path.dirname(given) else slide_id_in_cell(given)  # noqa: PTH120
        record = self._inventory.records.get(slide_id)
        name = record.name if record else slide_id if slide_id in self.known_ids else without_id_suffix(slide_id)
        if set_name := next((one for one in self._cohorts if id_in_set(name, one) == slide_id), None):
            return self._in_cohort(name, self._cohorts[set_name], set_name)
        if slide_id == name:
            return self._in_cohort(name, self._cohort_of_plain_id(name))
        is_variant = slide_id.endswith(VARIANT_SUFFIX)  # its scan stays, as a slide of the cohort
        return MeantSlide(name, [slide_id], [], [record.fingerprint] if record and not is_variant else [], [name])

    def _id_at(self, given: str) -> str:
        """A path that no slide came from is an error, since its file's name may be the id of another slide."""
        absolute, relative = path_hints(self._space, Path(as_system(given)).expanduser())
        found = self._ids_by_path.get(relative) or self._ids_by_path.get(absolute, [])
        if len(found) > 1:
            raise WsipipeError(f"{given} holds {len(found):,} slides, such as {found[0]}. Name one by its id.")
        if not found:
            raise WsipipeError(
                f"No slide of {self._space.root} came from {given}, so nothing was removed. Check the path, or give an "
                "id from `wsipipe status --all`."
            )
        record = self._inventory.records.get(found[0])
        is_only_drawn_on = record and not (record.in_cohort or record.facts)
        return (is_only_drawn_on and self._scored_ids.get(absolute)) or found[0]

    @cached_property
    def _scored_ids(self) -> dict[str, str]:
        """By the path of a slide: the id of the imported features that were scored or drawn for it."""
        root = self._space.root
        drawn = (header.prediction for folder in root.glob("heatmaps/[!.]*/") for header in read_drawn(folder))
        predicted = (one for folder in root.glob("predictions/[!.]*/") for one in read_predictions(folder))
        imported = (one for one in (*drawn, *predicted) if one.features in self._cohorts)
        return {one.path: id_in_set(without_id_suffix(one.slide_id), one.features) for one in imported}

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
        if len(cohorts) == 1 and (self._is_predicted_as(name, sets) or self._sets_with_main_ids.isdisjoint(sets)):
            return cohorts.pop()
        choices = ", ".join(f"{id_in_set(name, set_name)} for that of {set_name}" for set_name in sets)
        raise WsipipeError(f"Cohorts of {self._space.root} have the same ids, so {name} is not clear. Give {choices}.")

    def _is_predicted_as(self, name: str, sets: list[str]) -> bool:
        stored = (read_prediction(folder, name) for folder in self._space.root.glob("predictions/[!.]*/"))
        return any(prediction and prediction.features in sets for prediction in stored)

    def _in_cohort(self, name: str, cohort: str, named_set: str | None = None) -> MeantSlide:
        """The cohort's slide of this id. `named_set` is a set that is known to hold it."""
        held = {set_name: headers[name].fingerprint for set_name, headers in self.imported.items() if name in headers}
        record = self._own_record(name)
        sets, has_record = self._holders(name, cohort, named_set, held)
        fingerprints = {held[set_name] for set_name in sets if set_name in held}
        if record and has_record:
            fingerprints.add(record.fingerprint)

        cohorts = {cohort, *(self._cohorts[set_name] for set_name in sets)}
        is_main = _MAIN_COHORT in cohorts and (has_record or not record)
        is_only_one = self._cohorts_with(name) <= cohorts - {_MAIN_COHORT}
        plain_ids = [name, name + VARIANT_SUFFIX] if is_main or is_only_one else []

        in_other_sets = [id_in_set(name, set_name) for set_name in held if set_name not in sets]
        in_other_records = [*self._suffixed.get(name, []), *([name] if record and not has_record else [])]
        return MeantSlide(
            name=name,
            ids=[*plain_ids, *(id_in_set(name, set_name) for set_name in sets)],
            sets=sets,
            fingerprints=sorted(fingerprints),
            namesakes=sorted(in_other_sets + in_other_records),
        )

    def _holders(self, name: str, cohort: str, named_set: str | None, held: dict[str, str]) -> tuple[list[str], bool]:
        """The sets that are about this slide, and whether the record of its id is. `held` has each set's fingerprint.

        A cohort's sets hold the same slides, unless sheets have given those of one id different patients. Another
        cohort's set holds the slide only if it has the very same features.
        """
        of_cohort = [set_name for set_name, its_cohort in self._cohorts.items() if its_cohort == cohort]
        record = self._own_record(name) if cohort == _MAIN_COHORT else None
        surest_first = [held.get(named_set or ""), record.fingerprint if record else None]
        surest_first += [*self._trained.get((cohort, name), []), *map(held.get, of_cohort)]
        patient = next(filter(None, (self._patients.of_scan(name, scan) for scan in surest_first if scan)), None)

        def is_of_patient(fingerprint: str | None) -> bool:
            return not fingerprint or self._patients.of_scan(name, fingerprint) in (None, patient)

        sets = [set_name for set_name in of_cohort if is_of_patient(held.get(set_name))]
        own_features = {held[set_name] for set_name in sets if set_name in held}
        copies = [set_name for set_name in held if set_name not in sets and held[set_name] in own_features]
        return sets + copies, bool(record and is_of_patient(record.fingerprint))
