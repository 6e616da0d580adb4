"""Recognises the slides of a training cohort's patients, so that no fold scores a patient that it learnt from."""

from wsipipe.cohort.ids import id_key, patients_in_name, tcga_patient
from wsipipe.results import Bag, Cohort


class Kinship:
    def __init__(self, cohort: Cohort) -> None:
        self._spare_rows = cohort.spare_rows
        self._by_slide: dict[tuple[str, str], Bag] = {}
        self._by_content: dict[str, Bag] = {}
        self._by_patient: dict[str, Bag] = {}
        for bag in cohort.bags:
            patients = [*map(tcga_patient, bag.slide_ids), None if bag.case_is_assumed else bag.case_id]
            self._by_patient.update({id_key(patient): bag for patient in patients if patient})
            self._by_content.update(dict.fromkeys(bag.fingerprints, bag))
            self._by_slide.update(dict.fromkeys(zip(bag.slide_ids, bag.fingerprints, strict=True), bag))
        self._slide_ids = {slide_id for slide_id, _ in self._by_slide}

    def own_bag(self, slide_id: str, fingerprint: str) -> Bag | None:
        """The bag that holds this very scan. A shared id alone proves nothing."""
        return self._by_slide.get((slide_id, fingerprint)) or self._by_content.get(fingerprint)

    def patients_bag(self, slide_id: str, fingerprint: str, case_id: str | None = None) -> Bag | None:
        """A bag of the same patient, known by the scan, a barcode, `case_id`, or else the training sheet."""
        patients = [case_id, tcga_patient(slide_id)]
        if not case_id and slide_id not in self._slide_ids:
            if self._spare_rows is None:
                patients += patients_in_name(slide_id, self._by_patient)
            else:
                patients.append(self._spare_rows.get(id_key(slide_id)))
        bags = (self._by_patient.get(id_key(patient)) for patient in patients if patient)
        return self.own_bag(slide_id, fingerprint) or next(filter(None, bags), None)
