"""Gets slides ready for a model: their features under its recipe, their patient, and the folds that may score them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from wsipipe.cohort.ids import id_key, tcga_patient
from wsipipe.errors import WsipipeError
from wsipipe.recipes import AnyFeatureRecipe, FeatureRecipe, ImportedRecipe, differences, digest
from wsipipe.resources import cpu_allowance
from wsipipe.results import Bag
from wsipipe.settings import Config, ExtractSettings, ScoreSettings
from wsipipe.slides.discovery import FoundSlide
from wsipipe.stages.context import existing
from wsipipe.stages.extraction import Extractor
from wsipipe.stages.intake import Intake, KnownSlide
from wsipipe.stages.model import Model
from wsipipe.views.verdict import BASES, verdict
from wsipipe.workspace.bag_files import BagFiles
from wsipipe.workspace.batch import Outcome, in_shard
from wsipipe.workspace.features import FeatureFile, FeatureSet
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.predictions import Prediction

if TYPE_CHECKING:
    from wsipipe.stages.ensemble import Maps

_VERDICTS_SHOWN = 10


@dataclass
class Subject:
    """A slide to score."""

    # The id of its file. `slide_id` differs from it where the workspace has another slide of that id.
    name: str
    slide_id: str
    fingerprint: str
    slide: KnownSlide | None = None
    file: FeatureFile | None = None
    labelled: Bag | None = None
    # For a model that pools patients: every slide of this one's patient, itself included
    pool: list["Subject"] = field(default_factory=list, repr=False, compare=False)


class Scoring:
    def __init__(self, space: Workspace, model: Model, recipe: AnyFeatureRecipe | None = None) -> None:
        self.space, self.model = space, model
        self.features = FeatureSet(space, recipe or model.card.recipe.features)
        if changes := list(differences(model.card.recipe.features, self._comparable(self.features.recipe))):
            raise WsipipeError(
                f"The features in {self.features.folder} do not match the model {model.name}. They differ in "
                f"{'; '.join(changes)}. Use features made like the model's."
            )

    def _comparable(self, recipe: AnyFeatureRecipe) -> AnyFeatureRecipe:
        """Another tool's files can hold the same features. What either set does not state cannot be checked."""
        own = self.model.card.recipe.features
        if not (isinstance(own, ImportedRecipe) and isinstance(recipe, ImportedRecipe)):
            return recipe
        unstated = {
            name: getattr(own, name)
            for name in ("encoder", "patch")
            if not (getattr(own, name) and getattr(recipe, name))
        }
        return replace(recipe, tool=own.tool, **unstated)

    def stored(self, name: str, slide: KnownSlide | None = None) -> Subject:
        """A slide with the features that the workspace has for it now."""
        if slide and isinstance(self.features.recipe, FeatureRecipe):
            return Subject(
                name, slide.slide_id, slide.record.fingerprint, slide, self.features.file(slide.slide_id, slide.record)
            )
        file = self.features.file(name)
        return Subject(name, slide.slide_id if slide else name, file.header.fingerprint if file else "", slide, file)

    def take_in(self, found: Sequence[FoundSlide], settings: ScoreSettings, outcome: Outcome) -> list[Subject]:
        slides = Intake(self.space, settings).take_in(found, outcome)
        return [self.stored(name, slide) for name, slide in slides.items()]

    def patients_bag(self, subject: Subject) -> Bag | None:
        given = subject.labelled.case_id if subject.labelled and not subject.labelled.case_is_assumed else None
        return self.model.kinship.patients_bag(subject.name, subject.fingerprint, given)

    def gather(self, subjects: Sequence[Subject], labels: Mapping[str, Bag], shard: str | None) -> list[Subject]:
        """Attach labels, pool patients if the model does, and return the subjects of this shard."""
        pools: dict[object, list[Subject]] = defaultdict(list)
        for subject in subjects:
            own = self.model.kinship.own_bag(subject.name, subject.fingerprint)
            subject.labelled = labels.get(subject.name) or own
            if self.model.card.cohort.pooled:
                bag = self.patients_bag(subject) or subject.labelled
                patient = id_key(bag.case_id) if bag else tcga_patient(subject.name) or (subject.slide_id,)
                subject.pool = pools[patient]
                subject.pool.append(subject)
        for pool in pools.values():
            self._add_cohort_slides(pool)
        return in_shard(subjects, shard, lambda subject: subject.name)

    def _add_cohort_slides(self, pool: list[Subject]) -> None:
        if bag := self.patients_bag(pool[0]):
            present = {subject.fingerprint for subject in pool}
            others = (self.stored(slide_id) for slide_id in bag.slide_ids)
            pool += [other for other in others if other.fingerprint in set(bag.fingerprints) - present]
        pool.sort(key=lambda subject: subject.name)

    def extractor(self, recipe: FeatureRecipe, settings: ScoreSettings, config: Config) -> Extractor:
        given = settings.weights or (config.settings(ExtractSettings).weights if recipe.weights_file else None)
        weights, threads = existing(given, "--weights") if given else None, settings.threads or cpu_allowance()
        return Extractor(
            self.space, recipe, weights, settings.gpu, threads, required_digest=self.model.card.weights_digest
        )

    def with_features(
        self, subjects: Sequence[Subject], settings: ScoreSettings, config: Config, outcome: Outcome
    ) -> list[Subject]:
        """Extract what is missing, and return the subjects that then have features."""
        if isinstance(recipe := self.features.recipe, FeatureRecipe):
            needed = {member.slide_id: member for subject in subjects for member in subject.pool or [subject]}
            slides = [member.slide for member in needed.values() if member.slide]
            self.extractor(recipe, settings, config).extract(
                slides, Outcome(self.features.folder, failed=outcome.failed)
            )
            for slide in slides:
                needed[slide.slide_id].file = self.features.file(slide.slide_id, slide.record)
        for subject in subjects:
            if subject.file is None:
                outcome.failed.setdefault(
                    subject.slide_id,
                    f"{self.features.folder} has no features of {subject.name}, and {self.model.name} was trained on "
                    "imported ones. Make them with the same tool and settings, and run `wsipipe import`.",
                )
        return [subject for subject in subjects if subject.file]

    @staticmethod
    def files(subject: Subject) -> list[FeatureFile]:
        return [member.file for member in subject.pool or [subject] if member.file]

    def key(self, subject: Subject) -> str:
        files = [file.header.key for file in self.files(subject)]
        return digest(self.model.card.key, self.model.folds_for(self.patients_bag(subject)), files)

    def explain(self, subject: Subject, finer: FeatureFile | None = None) -> tuple[Prediction, "Maps"]:
        """The maps are of the slide's own patches, or of `finer` ones. The score never depends on `finer`."""
        from wsipipe.stages.ensemble import Maps

        files, (folds, basis) = self.files(subject), self.model.folds_for(self.patients_bag(subject))
        score, maps = self.model.explain(BagFiles([files]).read(0), folds)
        if finer:
            maps = self.model.explain(BagFiles([[finer]]).read(0), folds)[1]
        else:
            ends = np.cumsum([0, *(file.header.patch_count for file in files)])
            at = next(index for index, file in enumerate(files) if file is subject.file)
            maps = Maps(*(values[ends[at] : ends[at + 1]] for values in maps))
        path = subject.slide.record.paths[0] if subject.slide else ""
        return Prediction(
            self.key(subject), self.model.card.key, subject.slide_id, path, basis, score, subject.labelled
        ), maps


def describe_predictions(model: Model, predictions: Sequence[Prediction], where: str, outcome: Outcome) -> None:
    for one in predictions if len(predictions) <= _VERDICTS_SHOWN else ():
        answer = verdict(model.target, one.score.scores, one.score.class_shares)
        outcome.lines.append(f"{one.slide_id}: {answer}; {BASES[one.basis]}")
    outcome.lines.append(f"Slides: {outcome.tally()}. {where}")
    trained_on = (one.slide_id for one in predictions if one.basis == "trained on")
    outcome.name_all("The model trained on these slides or their patients, so their scores flatter it", trained_on)
    unlike = (one.slide_id for one in predictions if one.score.novelty > 1)
    outcome.name_all("Unlike the training set, so not to be trusted", unlike)
    if outcome.next_command and model.option:
        outcome.next_command += f" {model.option}"
