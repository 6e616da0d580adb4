"""Gets slides ready for a model: their features under its recipe, their patient, and the folds that may score them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from wsipipe.cohort.ids import id_key, tcga_patient
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.recipes import FeatureRecipe, digest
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
from wsipipe.workspace.files import read_json
from wsipipe.workspace.freshness import KnownSlide
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.predictions import Prediction, prediction_key, prediction_path
from wsipipe.workspace.records import read_record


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
        earlier = read_json(prediction_path(self._predictions, slide_id), Prediction)
        if self._is_taken_by_another_set(name, fingerprint, earlier):
            slide_id = f"{name}~{digest(self.features.folder.name)[:8]}"
            earlier = read_json(prediction_path(self._predictions, slide_id), Prediction)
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
        self, subjects: Sequence[Subject], labels: Mapping[str, LabelledBag] | None = None, shard: str | None = None
    ) -> list[Subject]:
        """Attach labels, pool patients if the model does, and return the subjects of this shard.

        Without `labels`, a slide keeps the label that `predict` was last given for it. So it is with covariates.
        """
        pools: dict[object, list[Subject]] = defaultdict(list)
        for subject in subjects:
            earlier = subject.earlier if labels is None else None
            given = labels.get(subject.name) if labels else None
            subject.labelled = given or self.attribution.label(subject.name, subject.fingerprint, earlier)
            known = self.attribution.covariates(subject.name, subject.fingerprint, subject.earlier)
            subject.covariates = subject.covariates or known
            if self.model.card.cohort.pooled:
                subject.pool = pools[self._patient(subject)]
                subject.pool.append(subject)
        for pool in pools.values():
            self._add_cohort_slides(pool)
        return in_shard(subjects, shard, lambda subject: subject.name)

    def _patients_bag(self, subject: Subject) -> LabelledBag | None:
        """A guess is enough to choose the folds, but not to pool one slide with another's."""
        kin = self.scorers(subject).kin
        is_cohort_slide = bool(subject.slide and subject.slide.record.in_cohort)
        return kin.bags[0] if kin.bags and (is_cohort_slide or not kin.is_guess) else None

    def _patient(self, subject: Subject) -> object:
        bag = self._patients_bag(subject)
        case_id = bag.case_id if bag else self.attribution.case_id(subject.name, subject.fingerprint, subject.labelled)
        return id_key(case_id) if case_id else tcga_patient(subject.name) or (subject.slide_id,)

    def _add_cohort_slides(self, pool: list[Subject]) -> None:
        if bag := self._patients_bag(pool[0]):
            present = {known for subject in pool for known in (subject.fingerprint, subject.slide_id)}
            for slide_id, fingerprint in zip(bag.slide_ids, bag.fingerprints, strict=True):
                if present & {slide_id, fingerprint}:
                    continue
                record = None if self.features.is_imported else read_record(self.space, slide_id)
                other = self.stored(slide_id, KnownSlide(self.space, record) if record else None)
                if other.fingerprint == fingerprint:
                    pool.append(other)
        pool.sort(key=lambda subject: subject.name)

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
        return (prediction.key, prediction.covariates) == (self.key(subject), subject.covariates)

    def predict(self, subject: Subject) -> Prediction:
        """Score the slide, or its patient's pooled slides, by the folds that may."""
        score = self.model.predict(BagFiles([subject.files]).read(0), self.scorers(subject).folds, subject.covariates)
        return self._prediction(subject, score)

    def explain(self, subject: Subject, finer: FeatureFile | None = None) -> tuple[Prediction, Maps]:
        """The maps are of the slide's own patches, or of `finer` ones. The score never depends on `finer`."""
        files, folds = subject.files, self.scorers(subject).folds
        if finer:
            return self.predict(subject), self.model.explain(BagFiles([[finer]]).read(0), folds)[1]
        score, maps = self.model.explain(BagFiles([files]).read(0), folds, subject.covariates)
        position = next(index for index, file in enumerate(files) if file is subject.file)
        start = sum(file.header.patch_count for file in files[:position])
        own_rows = slice(start, start + files[position].header.patch_count)
        return self._prediction(subject, score), Maps(maps.attention[own_rows], maps.evidence[own_rows])

    def _prediction(self, subject: Subject, score: Score) -> Prediction:
        return Prediction(
            key=self.key(subject),
            model_key=self.model.card.key,
            slide_id=subject.slide_id,
            path=subject.slide.record.paths[0] if subject.slide else "",
            basis=self.scorers(subject).basis,
            score=score,
            labelled=subject.labelled,
            features=self.features.folder.name,
            members=[one.name if self.features.is_imported else one.slide_id for one in subject.members],
            covariates=subject.covariates,
            fingerprint=subject.fingerprint if subject.covariates else "",
        )
