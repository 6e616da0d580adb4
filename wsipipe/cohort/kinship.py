"""Recognises the slides of a training cohort's patients, so that no fold scores a patient that it learnt from."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from wsipipe.cohort.ids import id_key, patients_in_name, tcga_patient
from wsipipe.results import Cohort, LabelledBag


class Kin(NamedTuple):
    """The training bags of a slide's patient. With `is_guess`, only the slide's name points to them."""

    bags: list[LabelledBag]
    is_guess: bool = False


class Kinship:
    """A training cohort's bags, indexed by scan, slide id and patient."""

    def __init__(self, cohort: Cohort) -> None:
        self._spare_rows = cohort.spare_rows
        self._by_slide: dict[tuple[str, str], LabelledBag] = {}
        # By scan, and then by group. The cores of a tissue microarray are several groups on one scan.
        self._by_content: dict[str, dict[int, LabelledBag]] = defaultdict(dict)
        self._by_patient: dict[str, LabelledBag] = {}
        for bag in cohort.bags:
            patients = [*map(tcga_patient, bag.slide_ids), None if bag.case_is_assumed else bag.case_id]
            self._by_patient.update({id_key(patient): bag for patient in patients if patient})
            for fingerprint in bag.fingerprints:
                self._by_content[fingerprint][bag.group] = bag
            self._by_slide.update(dict.fromkeys(zip(bag.slide_ids, bag.fingerprints, strict=True), bag))
        self._by_slide_id = {id_key(slide_id): bag for (slide_id, _), bag in self._by_slide.items()}
        self._by_any_id = self._by_patient | self._by_slide_id

    def own_bag(self, slide_id: str, fingerprint: str) -> LabelledBag | None:
        """The bag that holds this very scan."""
        on_scan = self._on_scan(fingerprint)
        return self._by_slide.get((slide_id, fingerprint)) or (on_scan[0] if len(on_scan) == 1 else None)

    def _on_scan(self, fingerprint: str) -> list[LabelledBag]:
        return list(self._by_content.get(fingerprint, {}).values())

    def kin(self, slide_id: str, fingerprint: str, case_id: str | None, earlier_cases: Sequence[str] = ()) -> Kin:
        """No bags means a new patient. `earlier_cases` are those of other scans that have gone by this id.

        A wrong guess costs little, since the fold that held out another patient has not seen this one either.
        A slide that is wrongly called new is scored by folds that learnt from it.
        """
        own, namesake = self.own_bag(slide_id, fingerprint), self._by_slide_id.get(id_key(slide_id))
        patients = [case_id, tcga_patient(slide_id), tcga_patient(case_id or "")]
        if not (case_id or namesake or own):
            patients += self._patients_by_training_sheet(slide_id)
        if known := ([own] if own else []) + self._bags_of(patients):
            return Kin(known)
        if not case_id and (cores := self._on_scan(fingerprint)):
            return Kin(cores)
        if case_id:  # it clears a namesake only if that one's patient is known to be another
            return Kin([namesake], is_guess=True) if namesake and namesake.case_is_assumed else Kin([])
        # Exports and rescans get names such as s1_rescan, and a patient's next slide one such as p1-b.
        by_name = [self._by_any_id[key] for key in reversed(patients_in_name(slide_id, self._by_any_id))]
        guesses = [namesake] if namesake else self._bags_of(earlier_cases) or by_name
        return Kin(guesses[:1], is_guess=bool(guesses))

    def _patients_by_training_sheet(self, slide_id: str) -> Sequence[str | None]:
        if self._spare_rows is None:
            return patients_in_name(slide_id, self._by_patient)
        return [self._spare_rows.get(id_key(slide_id))]

    def _bags_of(self, patients: Iterable[str | None]) -> list[LabelledBag]:
        return [bag for patient in patients if patient and (bag := self._by_patient.get(id_key(patient)))]
