"""The covariates of slides that are to be scored, spelt as the model knows them."""

import math
from collections.abc import Mapping, Sequence

from wsipipe.cohort.cells import is_unknown, text_key
from wsipipe.cohort.sheets import Sheet
from wsipipe.cohort.variables import read_values, rows_of_bags
from wsipipe.errors import WsipipeError
from wsipipe.results import Value
from wsipipe.workspace.models import ModelCard
from wsipipe.workspace.outcome import Outcome, some_of


class KnownCovariates:
    """A model's covariates, with every category that any of its folds saw."""

    def __init__(self, card: ModelCard) -> None:
        self._codings = {of_folds[0].name: of_folds for of_folds in zip(*card.codings, strict=True)}
        self._categories = {
            name: {text_key(category): category for coding in of_folds for category in coding.categories}
            for name, of_folds in self._codings.items()
        }
        self.names = list(self._codings)

    def as_trained(self, given: Mapping[str, object]) -> dict[str, Value]:
        """One slide's values. None and NaN are blanks, but a covariate that is not there at all is an error."""
        if missing := [name for name in self.names if name not in given]:
            raise WsipipeError(
                f"The model needs the covariate {', '.join(missing)}. Give it, or None if it is unknown."
            )
        return {name: self._value(name, given[name]) for name in self.names}

    def _value(self, name: str, given: object) -> Value:
        text, categories = "" if given is None else str(given).strip(), self._categories[name]
        if text and text_key(text) in categories:
            return categories[text_key(text)]
        if is_unknown(text):
            return None
        if categories:
            return text
        try:
            number = float(text.removesuffix("%"))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise WsipipeError(f"The covariate {name} is {text!r}, and the model needs a number. Correct it.")
        return number

    def _is_unknown(self, name: str, value: Value) -> bool:
        return isinstance(value, str) and text_key(value) not in self._categories[name]

    def read(self, sheet: Sheet, bags: Mapping[str, Sequence[str]]) -> dict[str, dict[str, Value]]:
        """For each bag of slide ids that has a row. A column that is unlike training's throughout is an error."""
        rows_by_bag = {bag: rows for bag, rows in rows_of_bags(sheet, bags).items() if rows}
        columns = {name: read_values(sheet, name, rows_by_bag, self._categories[name].values()) for name in self.names}
        for name, by_slide in columns.items():
            given = [value for value in by_slide.values() if value is not None]
            if given and all(self._is_unknown(name, value) for value in given):
                raise WsipipeError(
                    f"{sheet.path}: {name} holds {some_of(sorted(set(map(str, given))))}, and the model knows only "
                    f"{some_of(list(self._categories[name].values()))}. Use those, or leave the cells blank."
                )
            if given and all(self._codings[name][0].is_far(value) for value in given):
                coding = self._codings[name][0]
                raise WsipipeError(
                    f"{sheet.path}: {name} holds values such as {given[0]}, and in training it had a mean of "
                    f"{coding.mean:.3g} and an SD of {coding.sd:.2g}. Give it in the same unit, or leave it blank."
                )
        return {
            slide_id: self.as_trained({name: by_slide[slide_id] for name, by_slide in columns.items()})
            for slide_id in rows_by_bag
        }

    def name_doubts(self, by_slide: Mapping[str, Mapping[str, Value]], outcome: Outcome) -> None:
        """Say which values were filled in, and which look wrong."""
        for name, of_folds in self._codings.items():
            values = {slide_id: row[name] for slide_id, row in by_slide.items()}
            blank = (slide_id for slide_id, value in values.items() if value is None)
            outcome.name_all(f"{name} is blank, so it was filled from the training patients", blank)
            unknown = (f"{slide_id} ({value})" for slide_id, value in values.items() if self._is_unknown(name, value))
            outcome.name_all(f"{name} is of a category that training never saw, so it was taken for a blank", unknown)
            far = (f"{slide_id} ({value})" for slide_id, value in values.items() if of_folds[0].is_far(value))
            outcome.name_all(f"{name} is far from the training patients'; check its unit", far)
