"""Gets slides ready for a model: their features under its recipe, their patient, and the folds that may score them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from wsipipe.cohort.ids import id_key, tcga_patient
from wsipipe.cohort.sheets import Sheet
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.recipes import FeatureRecipe
from wsipipe.resources import cpu_allowance
from wsipipe.results import LabelledBag, Maps, Score
from wsipipe.settings import Config, ExtractSettings, ScoreSettings
from wsipipe.steps.context import existing
from wsipipe.steps.features.extractor import Extractor
from wsipipe.steps.features.own_backbone import OwnBackbone, load_own
from wsipipe.steps.inference.attribution import Attribution, Scorers
from wsipipe.steps.inference.fitting_features import choose_features
from wsipipe.steps.inference.model import Model
from wsipipe.steps.inference.subject import Subject
from wsipipe.steps.intake import Intake
from wsipipe.workspace.bag_files import BagFiles
from wsipipe.workspace.batch import in_shard
from wsipipe.workspace.features import FeatureFile, FeatureSet
from wsipipe.workspace.freshness import KnownSlide
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.predictions import SCORING_VERSION, Prediction, prediction_key, read_prediction
from wsipipe.workspace.records import id_in_set, read_record


class Scoring:
    """One model with one feature set.

    The order of use is `take_in` or `stored`, then `gather`, `with_features` and `explain`.
    """

    def __init__(
        self,
        space: Workspace,
        model: Model,
        features: str | None = None,
        encoder: object = None,
        has_slides: bool = True,
    ) -> None:
        """`features` names a feature set other than the model's own, and `encoder` is a user's own module."""
        self.space, self.model = space, model
        recipe, own = choose_features(space, model.card, features, can_extract=has_slides), model.card.recipe.features
        self.features = FeatureSet(space, recipe)
        self._own_features = self.features if recipe == own else FeatureSet(space, own)
        self._own_backbone = None if encoder is None else self._checked(encoder)
        self.attribution = Attribution(space, model.card)
        self._predictions = space.predictions_folder(model.name)

    def _checked(self, encoder: object) -> OwnBackbone:
        recipe, model = self.features.recipe, self.model.name
        if not (isinstance(recipe, FeatureRecipe) and recipe.encoder.probe):
            raise UsageError(f"{model} was not trained on the features of a module of your own. Leave out encoder=.")
        if not (own := load_own(encoder, None)).made(recipe):
            raise WsipipeError(
                f"{model} was trained on the features of {recipe.encoder.name}, and the encoder that was given has "
                "other weights or preprocessing, or computes something else. Give the module as it was."
            )
        return own

    def inventory(self, just_checked: Collection[str] = ()) -> Inventory:
        """What the workspace holds now, without reading again the headers that were read for scoring."""
        return Inventory(self.space, just_checked, [self._own_features, self.features])

    def refuse_unusable(self, settings: ScoreSettings, names: Sequence[str]) -> None:
        """Imported features are fixed, so options that shape features can do nothing."""
        given = [f"--{name.replace('_', '-')}" for name in names if getattr(settings, name) is not None]
        if given and self.features.is_imported:
            raise UsageError(
                f"{given[0]} needs new features, and this model was trained on imported ones. Leave it out."
            )

    def stored(self, name: str, slide: KnownSlide | None = None) -> Subject:
        """A slide with the features that the workspace has for it now."""
        slide_id = slide.slide_id if slide else name
        if slide and not self.features.is_imported:
            file, fingerprint = self.features.file(slide_id, slide.record), slide.record.fingerprint
        else:
            file = self.features.file(name)
            fingerprint = file.header.fingerprint if file else ""
        earlier = read_prediction(self._predictions, slide_id)
        if self._is_taken_by_another_set(name, fingerprint, earlier):
            slide_id = id_in_set(name, self.features.folder.name)
            earlier = read_prediction(self._predictions, slide_id)
        return Subject(name, slide_id, fingerprint, slide, file, earlier)

    def _is_taken_by_another_set(self, name: str, fingerprint: str, earlier: Prediction | None) -> bool:
        if self.features.folder == self._own_features.folder:
            return False
        if namesake := self._own_features.file(name, verify=False):
            return namesake.header.fingerprint != fingerprint
        return bool(earlier and earlier.features not in ("", self.features.folder.name))

    def take_in(
        self, paths: Sequence[Path], shard: str | None, settings: ScoreSettings, outcome: Outcome
    ) -> list[Subject]:
        """Find and record the slides under `paths` that belong to `shard`."""
        intake = Intake(self.space, settings)
        found = intake.discover(paths, outcome)[0]
        slides = intake.take_in(in_shard(found, shard), outcome)
        intake.describe_options(found, outcome)
        return [self.stored(name, slide) for name, slide in slides.items()]

    def scorers(self, subject: Subject) -> Scorers:
        """The folds that may score this slide."""
        return self.attribution.scorers(subject.name, subject.fingerprint, subject.labelled)

    def gather(
        self,
        subjects: Sequence[Subject],
        labels: Mapping[str, LabelledBag] | None = None,
        shard: str | None = None,
        *,
        regroup: bool = False,
    ) -> list[Subject]:
        """Attach labels and covariates, pool patients if the model does, and return the subjects of this shard.

        Without `labels`, a slide keeps the label that `predict` was last given for it. Covariates are remembered in the
        same way. So is the pool that `predict` scored it in, which only `regroup` adds slides to.
        """
        pools: dict[object, list[Subject]] = defaultdict(list)
        for subject in subjects:
            self._recall(subject, labels)
            if self.model.card.cohort.pooled:
                kept = () if regroup else tuple(self._earlier_members(subject))
                # A later slide of a training patient must not change the scores of that patient's training slides.
                subject.pool = pools[self._patient(subject), self._is_training_slide(subject), kept]
                subject.pool.append(subject)
        for pool in pools.values():
            self._complete(pool)
        return in_shard(subjects, shard, lambda subject: subject.name)

    def _recall(self, subject: Subject, labels: Mapping[str, LabelledBag] | None = None) -> None:
        earlier = subject.earlier if labels is None else None
        given = labels.get(subject.name) if labels else None
        subject.labelled = given or self.attribution.label(subject.name, subject.fingerprint, earlier)
        subject.covariates = self.attribution.covariates(subject.name, subject.fingerprint, subject.earlier)

    def read_covariates(self, sheet: Sheet, subjects: Sequence[Subject]) -> None:
        """Give the sheet's covariates to the slides that it has rows for. A pool has one set, from all its rows."""
        bags = {subject.name: [member.name for member in subject.pool or [subject]] for subject in subjects}
        by_slide = self.model.covariates.read(sheet, bags)
        for subject in (subject for subject in subjects if subject.name in by_slide):
            for member in subject.pool or [subject]:
                member.covariates = by_slide[subject.name]

    def affected_by(self, subjects: Sequence[Subject]) -> list[Subject]:
        """The other slides of these subjects' pools, whose scores have changed with theirs."""
        named = {subject.slide_id for subject in subjects}
        others = {one.slide_id: one for subject in subjects for one in subject.members if one.pool is subject.pool}

        def has_changed(other: Subject) -> bool:
            if other.earlier:
                return not self.is_current(other.earlier, other)
            return other.covariates != self.attribution.covariates(other.name, other.fingerprint, None)

        return [other for slide_id, other in others.items() if slide_id not in named and has_changed(other)]

    def _earlier_members(self, subject: Subject) -> list[str]:
        earlier, source = subject.earlier, (self.model.card.key, self.features.folder.name)
        return earlier.members if earlier and (earlier.model_key, earlier.features) == source else []

    def _is_training_slide(self, subject: Subject) -> bool:
        bag = self._patients_bag(subject)
        return bool(bag and (subject.slide_id in bag.slide_ids or subject.fingerprint in bag.fingerprints))

    def _patients_bag(self, subject: Subject) -> LabelledBag | None:
        """A guess is enough to choose the folds, but not to pool one slide with another's."""
        kin = self.scorers(subject).kin
        is_cohort_slide = bool(subject.slide and subject.slide.record.in_cohort)
        return kin.bags[0] if kin.bags and (is_cohort_slide or not kin.is_guess) else None

    def _patient(self, subject: Subject) -> object:
        bag = self._patients_bag(subject)
        case_id = bag.case_id if bag else self.attribution.case_id(subject.name, subject.fingerprint, subject.labelled)
        return id_key(case_id) if case_id else tcga_patient(subject.name) or (subject.slide_id,)

    def _complete(self, pool: list[Subject]) -> None:
        """Add the patient's training slides, and the slides that `predict` pooled with these before."""
        first, bag = pool[0], self._patients_bag(pool[0])
        scans = dict(zip(bag.slide_ids, bag.fingerprints, strict=True)) if bag else {}
        earlier = [member for subject in pool for member in self._earlier_members(subject)]
        for member in dict.fromkeys((*scans, *earlier)):
            present = {known for one in pool for known in (one.fingerprint, self._member_id(one))}
            if present & {member, scans.get(member)}:
                continue
            record = None if self.features.is_imported else read_record(self.space, member)
            other = self.stored(record.name if record else member, KnownSlide(self.space, record) if record else None)
            self._recall(other)
            is_as_trained = other.fingerprint == scans.get(member, other.fingerprint)
            if is_as_trained and self._patient(other) == self._patient(first):
                pool.append(other)
                if self._is_training_slide(other) == self._is_training_slide(first):
                    other.pool = pool
        covariates = next((one.covariates for one in pool if one.covariates), None)
        names = {one.name for one in pool}
        for one in pool:
            one.covariates = covariates
            one.labelled = one.labelled and _only_of(one.labelled, names, one.fingerprint)
        pool.sort(key=lambda subject: subject.name)

    def _member_id(self, subject: Subject) -> str:
        """Its id in the feature set."""
        return subject.name if self.features.is_imported else subject.slide_id

    def extractor(self, recipe: FeatureRecipe, settings: ScoreSettings, config: Config) -> Extractor:
        """One that refuses weights other than those that the model was trained with."""
        needs_file = recipe.weights_file and not recipe.encoder.probe
        given = settings.weights or (config.settings(ExtractSettings).weights if needs_file else None)
        weights = existing(given, "--weights") if given else None
        threads = settings.threads or cpu_allowance()
        return Extractor(
            self.space,
            recipe,
            weights,
            settings.gpu,
            threads,
            required_digest=self.model.card.weights_digest,
            own=self._own_backbone,
        )

    def with_features(
        self, subjects: Sequence[Subject], settings: ScoreSettings, config: Config, outcome: Outcome
    ) -> list[Subject]:
        """Extract what is missing, and return the subjects that then have features."""
        if isinstance(recipe := self.features.recipe, FeatureRecipe):
            self._extract_missing(subjects, self.extractor(recipe, settings, config), bool(settings.weights), outcome)
        for subject in subjects:
            if subject.file is None:
                outcome.failed.setdefault(
                    subject.slide_id,
                    f"{self.features.folder} has no sound features of {subject.name}, and {self.model.name} was "
                    "trained on imported ones. Make them with the same tool and settings, and run `wsipipe import`.",
                )
        return [subject for subject in subjects if subject.file]

    def _extract_missing(
        self, subjects: Sequence[Subject], extractor: Extractor, weights_were_given: bool, outcome: Outcome
    ) -> None:
        needed = {member.slide_id: member for subject in subjects for member in subject.pool or [subject]}
        missing = [member.slide for member in needed.values() if member.slide and not member.file]
        extractor.require_same_weights({one.file.header.weights_digest for one in needed.values() if one.file})
        if missing:
            extractor.extract(missing, Outcome(self.features.folder, failed=outcome.failed))
        elif weights_were_given:
            extractor.require_fitting_weights()
        for slide in missing:
            needed[slide.slide_id].file = self.features.file(slide.slide_id, slide.record)

    def key(self, subject: Subject) -> str:
        """The key that a current prediction of this slide has."""
        folds, basis, _ = self.scorers(subject)
        return prediction_key(self.model.card.key, folds, basis, [file.header.key for file in subject.files])

    def is_current(self, prediction: Prediction, subject: Subject) -> bool:
        """Whether scoring the slide now would start from what `prediction` did."""
        has_same_inputs = (prediction.key, prediction.covariates) == (self.key(subject), subject.covariates)
        return has_same_inputs and not prediction.is_misscored

    def predict(self, subject: Subject) -> Prediction:
        """Score the slide, or its patient's pooled slides, by the folds that may."""
        score = self.model.ensemble.predict(self._bag(subject.files), self.scorers(subject).folds, subject.covariates)
        return self._prediction(subject, score)

    def explain(self, subject: Subject, finer: FeatureFile | None = None) -> tuple[Prediction, Maps]:
        """The maps are of the slide's own patches, or of `finer` ones. The score never depends on `finer`."""
        files, folds = subject.files, self.scorers(subject).folds
        if finer:
            return self.predict(subject), self.model.ensemble.explain(self._bag([finer]), folds, None)[1]
        score, maps = self.model.ensemble.explain(self._bag(files), folds, subject.covariates)
        position = next(index for index, file in enumerate(files) if file is subject.file)
        start = sum(file.header.patch_count for file in files[:position])
        own_rows = slice(start, start + files[position].header.patch_count)
        return self._prediction(subject, score), Maps(maps.attention[own_rows], maps.evidence[own_rows])

    def _bag(self, files: Sequence[FeatureFile]) -> np.ndarray:
        return self.model.as_bag(BagFiles([files]).read(0))

    def with_identity(self, prediction: Prediction, subject: Subject) -> Prediction:
        """The prediction with what is known now of whose slide it is. None of that changes its score."""
        case_id = self.attribution.case_id(subject.name, subject.fingerprint, subject.labelled)
        return replace(
            prediction,
            basis=self.scorers(subject).basis,
            labelled=subject.labelled,
            case_id=case_id or tcga_patient(subject.name),
        )

    def _prediction(self, subject: Subject, score: Score) -> Prediction:
        prediction = Prediction(
            key=self.key(subject),
            model_key=self.model.card.key,
            slide_id=subject.slide_id,
            path=subject.slide.record.paths[0] if subject.slide else "",
            basis=self.scorers(subject).basis,
            score=score,
            labelled=subject.labelled,
            features=self.features.folder.name,
            members=list(map(self._member_id, subject.members)),
            covariates=subject.covariates,
            fingerprint=subject.fingerprint if subject.covariates else "",
            scoring_version=SCORING_VERSION,
        )
        return self.with_identity(prediction, subject)


def _only_of(bag: LabelledBag, names: Collection[str], fingerprint: str) -> LabelledBag:
    """The bag with just those of its slides that are still there, so that a new score names no withdrawn slide."""
    kept = [at for at, name in enumerate(bag.slide_ids) if name in names or bag.fingerprints[at] == fingerprint]
    slide_ids, fingerprints = (tuple(values[at] for at in kept) for values in (bag.slide_ids, bag.fingerprints))
    return replace(bag, slide_ids=slide_ids, fingerprints=fingerprints)
