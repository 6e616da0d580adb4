"""The viewer's list: every slide of a workspace with its prediction, errors first."""

from msgspec.structs import replace

from wsipipe.results import Score
from wsipipe.steps.inference.attribution import Attribution
from wsipipe.steps.inference.current import current_predictions
from wsipipe.steps.inference.model import Model
from wsipipe.steps.inference.patient_risks import patient_risks
from wsipipe.steps.inference.standings import Standings, held_out_scores
from wsipipe.views.verdict import BASES, Standing, score_details
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.models import ModelCard
from wsipipe.workspace.predictions import Prediction


class SlideList:
    """The one source of what the viewer says of a slide, in the list and above the open slide."""

    def __init__(self, model: Model | None, inventory: Inventory) -> None:
        self._model = model
        self._rows = {slide_id: Standing(slide_id) for slide_id in (*inventory.records, *inventory.imported_ids())}
        self._scores: dict[str, tuple[Score, str]] = {}
        # By slide id: the feature set of its stored prediction
        self.feature_sets: dict[str, str] = {}
        if model:
            attribution = Attribution(inventory.space, model.card)
            self._standings, self._risks = Standings(model.card), patient_risks(model.name, attribution, inventory)
            self._add_held_out(attribution.trained, inventory)
            self._add_stored(model, attribution, inventory)

    def _add_held_out(self, card: ModelCard, inventory: Inventory) -> None:
        """From training, for the slides whose features are still the ones that it saw."""
        scores = held_out_scores(card)
        for bag in inventory.unchanged_bags(card):
            for slide_id in bag.slide_ids if bag.name in scores else ():
                self._rows[slide_id] = self._standings.of(slide_id, scores[bag.name], bag)
                self._scores[slide_id] = scores[bag.name], BASES["held out"]

    def _add_stored(self, model: Model, attribution: Attribution, inventory: Inventory) -> None:
        """Those of `predict`, and else those of `heatmap`."""
        for prediction in current_predictions(model.name, attribution, inventory):
            self._add(model, prediction.slide_id, prediction)
            self.feature_sets[prediction.slide_id] = prediction.features

    def _add(self, model: Model, slide_id: str, prediction: Prediction) -> None:
        self._rows[slide_id] = self._standings.of(slide_id, prediction.score, prediction.labelled)
        self._scores[slide_id] = prediction.score, model.basis_text(prediction)

    def __contains__(self, slide_id: str) -> bool:
        return slide_id in self._rows

    def __getitem__(self, slide_id: str) -> Standing:
        return self._rows[slide_id]

    @property
    def rows(self) -> list[Standing]:
        """The largest errors come first, then the least sure, and slides without a prediction last."""
        return sorted(self._rows.values(), key=lambda row: row.urgency)

    def complete(self, slide_id: str, prediction: Prediction) -> None:
        """Take what the list lacks from a score that was made just now."""
        assert self._model
        if slide_id not in self._scores:
            self._add(self._model, slide_id, prediction)
            return
        score, basis = self._scores[slide_id]  # training does not measure novelty
        self._scores[slide_id] = replace(score, novelty=prediction.score.novelty), basis
        self._rows[slide_id] = self._rows[slide_id]._replace(unlike_training=prediction.score.is_unlike_training)

    def details(self, slide_id: str) -> list[str]:
        """The probabilities, the threshold, and who scored the slide."""
        if self._model is None or slide_id not in self._scores:
            return []
        score, basis = self._scores[slide_id]
        return [*score_details(self._model.target, score, self._risks.get(slide_id)), basis]
