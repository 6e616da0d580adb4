"""The slides, features and labels that are there now, and whether a stored model still speaks of them."""

from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from wsipipe.errors import WsipipeError
from wsipipe.names import as_system
from wsipipe.recipes import AnyFeatureRecipe, ImportedRecipe, same_weights
from wsipipe.results import LabelledBag
from wsipipe.slides.fingerprint import whole_hash
from wsipipe.workspace.features import FeatureSet, features_key
from wsipipe.workspace.freshness import replaced_slides
from wsipipe.workspace.headers import FeatureHeader
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.migrations import counted_prior_twice, has_flattered_threshold
from wsipipe.workspace.models import WITHDRAWAL_FILE, ModelCard
from wsipipe.workspace.records import SlideRecord, read_records


class Inventory:
    """The workspace's slides and features as they are now. Each is looked at once, and nothing is written."""

    def __init__(
        self, space: Workspace, just_checked: Collection[str] = (), open_sets: Iterable[FeatureSet] = ()
    ) -> None:
        self.space, self._just_checked = space, just_checked
        self._imported: dict[str, dict[str, FeatureHeader]] = {}
        self._sets = {features.folder.name: features for features in open_sets}

    @cached_property
    def records(self) -> dict[str, SlideRecord]:
        """By slide id."""
        return {record.slide_id: record for record in read_records(self.space)}

    @cached_property
    def replaced(self) -> set[str]:
        """The slides whose files have changed since any command last took them in."""
        return replaced_slides(
            self.space, [one for one in self.records.values() if one.slide_id not in self._just_checked]
        )

    @cached_property
    def recipes(self) -> dict[str, AnyFeatureRecipe]:
        """Of each feature set, by its folder's name."""
        return {name: file.recipe for name, file in self.space.feature_sets().items()}

    def feature_set(self, name: str) -> FeatureSet:
        """One that remembers the headers that have been read."""
        if name not in self._sets:
            self._sets[name] = FeatureSet(self.space, self.recipes[name])
        return self._sets[name]

    def imported_ids(self) -> list[str]:
        """The slides of every imported set, which need have no record."""
        sets = map(self.feature_set, self.recipes)
        return [name for features in sets if features.is_imported for name in features.imported(verify=False)]

    def features_of(self, set_name: str, slide_id: str) -> tuple[str, str]:
        """The key that the slide's features would have now, and its fingerprint. Both are empty if it is gone."""
        if set_name not in self.recipes:
            return "", ""
        features = self.feature_set(set_name)
        if not features.is_imported:
            record = None if slide_id in self.replaced else self.records.get(slide_id)
            return (record.key(features.folder), record.fingerprint) if record else ("", "")
        if set_name not in self._imported:
            self._imported[set_name] = features.imported_headers()
        header = self._imported[set_name].get(slide_id)
        return (header.key, header.fingerprint) if header else ("", "")

    def unchanged_bags(self, card: ModelCard) -> list[LabelledBag]:
        """The model's bags whose slides would have the features now that it was trained on."""
        set_name = card.recipe.features.name
        # Format 1 has no key for each slide, but one for all of them.
        all_are_unchanged = not card.feature_keys and self.has_training_data(card)

        def is_unchanged(slide_id: str) -> bool:
            key = self.features_of(set_name, slide_id)[0]
            return bool(key) and (all_are_unchanged or key == card.feature_keys.get(slide_id))

        return [bag for bag in card.cohort.bags if all(map(is_unchanged, bag.slide_ids))]

    def has_training_data(self, card: ModelCard) -> bool:
        """False once a training slide, its features or the encoder's weights have been replaced.

        A model that was copied in, or whose features were cleared away, has nothing here to disagree with.
        """
        set_name, slide_ids = card.recipe.features.name, card.cohort.slide_ids
        keys = [self.features_of(set_name, slide_id)[0] for slide_id in slide_ids]
        is_imported = isinstance(card.recipe.features, ImportedRecipe)
        in_cohort = (self.records[slide_id].in_cohort for slide_id in slide_ids if slide_id in self.records)
        if set_name not in self.recipes or not any(keys if is_imported else in_cohort):
            return True
        header = self.feature_set(set_name).results.header(slide_ids[0])
        has_same_weights = header is None or same_weights([card.weights_digest, header.weights_digest])
        return has_same_weights and features_key(keys) == card.features_key

    def why_out_of_date(self, folder: Path, card: ModelCard) -> str | None:
        """Why the figures of the model in `folder` should not be quoted, as a clause. None if they may be."""
        if (folder / WITHDRAWAL_FILE).exists():
            return "a slide that it learnt from has been removed"
        if not self.has_training_data(card):
            return "its slides or their features have changed since it was trained"
        if not self._has_training_labels(card):
            return f"the labels in {card.cohort.sheet} have changed since it was trained"
        if counted_prior_twice(card) or has_flattered_threshold(card):
            return "its training method has been corrected since; repeat its `wsipipe train`"
        return None

    def _has_training_labels(self, card: ModelCard) -> bool:
        """False once the sheet gives a training slide another label, patient or covariate."""
        sheet = self.space.root / as_system(card.sheet_path)
        if not (card.sheet_path and sheet.is_file()) or whole_hash(sheet) == card.sheet_hash:
            return True
        from wsipipe.cohort.labels import load_cohort, read_label_sheet  # the sheet readers are slow to import
        from wsipipe.cohort.variables import with_covariates

        cohort = card.cohort
        fingerprints = {
            name: known for bag in cohort.bags for name, known in zip(bag.slide_ids, bag.fingerprints, strict=True)
        }
        try:
            table = read_label_sheet(sheet, cohort.target, cohort.headings)
            now = load_cohort(table, cohort.target, fingerprints, pool_patients=cohort.pooled)
            now = with_covariates(now, table, list(cohort.covariates))
        except WsipipeError:
            return False
        # Groups also depend on which slides are cores of one scan, which the sheet does not say.
        bags_now, bags_then = ([replace(bag, group=0) for bag in one.bags] for one in (now, cohort))
        return (bags_now, now.covariates) == (bags_then, cohort.covariates)
