"""The one answer to "who scores this slide", for `predict`, `heatmap` and the viewer."""

from collections import defaultdict
from typing import NamedTuple

from wsipipe.cohort.kinship import Kin, Kinship
from wsipipe.results import LabelledBag, Value
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.models import ModelCard, exported_key, read_all_cards
from wsipipe.workspace.patients import Patients
from wsipipe.workspace.predictions import Basis, Prediction


class Scorers(NamedTuple):
    """The folds that score a slide, why those, and the training bags of its patient."""

    folds: list[int]  # indices into the plan's folds
    basis: Basis
    kin: Kin


def _source_of(space: Workspace, export: ModelCard) -> ModelCard | None:
    return next((card for card in read_all_cards(space).values() if exported_key(card.key) == export.key), None)


class Attribution:
    """Keeps every slide from the folds that learnt from its patient, wherever another fold can score it."""

    def __init__(self, space: Workspace, card: ModelCard) -> None:
        self.card, self.patients = card, Patients(space)
        # The card that lists the training slides: for an export, that of its source if this workspace has it
        self.trained = (card.exported and _source_of(space, card)) or card
        self._kinship = Kinship(self.trained.cohort)
        self._holding_out: dict[int, set[int]] = defaultdict(set)
        for index, fold in enumerate(self.trained.plan.folds):
            for bag in fold.test:
                self._holding_out[self.trained.cohort.bags[bag].group].add(index)

    def label(self, name: str, fingerprint: str, earlier: Prediction | None) -> LabelledBag | None:
        """The label that this model was last given for this very scan, or else the one that it was trained with."""
        last_given = earlier.labelled if earlier and earlier.model_key == self.card.key else None
        if last_given and fingerprint in last_given.fingerprints:
            return last_given
        return self._kinship.own_bag(name, fingerprint)

    def covariates(self, name: str, fingerprint: str, earlier: Prediction | None) -> dict[str, Value] | None:
        """As `label`."""
        if earlier and earlier.covariates and (earlier.model_key, earlier.fingerprint) == (self.card.key, fingerprint):
            return earlier.covariates
        bag, columns = self._kinship.own_bag(name, fingerprint), self.trained.cohort.covariates
        return {column: values[bag.name] for column, values in columns.items()} if bag and columns else None

    def case_id(self, name: str, fingerprint: str, labelled: LabelledBag | None) -> str | None:
        """The scan's patient, as any sheet given in this workspace has said."""
        by_label = labelled.case_id if labelled and not labelled.case_is_assumed else None
        return self.patients.of_scan(name, fingerprint) or by_label

    def is_own_scan(self, name: str, fingerprint: str) -> bool:
        """Whether this very scan is in the training cohort."""
        return self._kinship.own_bag(name, fingerprint) is not None

    def scorers(self, name: str, fingerprint: str, labelled: LabelledBag | None) -> Scorers:
        """The folds that held the slide's patient out, or all folds for a new patient."""
        case_id = self.case_id(name, fingerprint, labelled)
        kin = self._kinship.kin(name, fingerprint, case_id, self.patients.of_namesakes(name))
        every_fold = list(range(len(self.card.plan.folds)))
        if not kin.bags:
            return Scorers(every_fold, "unknown" if self.trained.exported else "new", kin)
        # A scan and its case_id can point to different patients, and the folds must have seen neither.
        holding_out = [self._holding_out[bag.group] for bag in kin.bags]
        if folds := set.intersection(*holding_out):
            return Scorers(sorted(folds), "held out", kin)
        return Scorers(sorted(holding_out[0]) or every_fold, "trained on", kin)
