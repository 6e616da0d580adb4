"""The marks that the viewer takes, shows and exports."""

from datetime import UTC, datetime
from typing import Annotated, Any

from msgspec import Meta, Struct

from wsipipe.steps.inference.model import Model
from wsipipe.views.tables import csv_text
from wsipipe.views.verdict import Standing
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.marks import LONGEST_NOTE, Mark, MarkId, Marks, Opinion

_COLUMNS = ("slide_id", "mark", "note", "label", "prediction", "model", "of_present_model", "time")


class Draft(Struct, frozen=True):
    """What a page sends. Sending it again changes nothing. `replaces` are the marks that it is an edit of."""

    id: MarkId
    slide_id: str
    opinion: Opinion
    note: Annotated[str, Meta(max_length=LONGEST_NOTE)]
    replaces: list[MarkId]


class Review:
    """All marks are shown, whichever model they were made for."""

    def __init__(self, space: Workspace, model: Model | None) -> None:
        self._marks = Marks(space)
        self._name, self._key = (model.name, model.card.key) if model else ("", "")

    def save(self, draft: Draft, standing: Standing) -> None:
        """With what the viewer says of the slide."""
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        said = (self._name, self._key, standing.prediction, standing.label)
        self._marks.save(Mark(draft.id, draft.slide_id, draft.opinion, draft.note, now, *said), draft.replaces)

    def listed(self) -> list[dict[str, Any]]:
        """For the page. One that `isOwn` was made under this model's name, and may be edited."""
        return [
            {
                "id": mark.id,
                "slide": mark.slide_id,
                "opinion": mark.opinion,
                "note": mark.note,
                "isOwn": mark.model in (self._name, ""),
                "context": self._context(mark),
            }
            for mark in self._marks.read()
        ]

    def _context(self, mark: Mark) -> str:
        if mark.model_key == self._key:
            return ""
        model = f"an earlier {mark.model}" if mark.model == self._name else mark.model
        return f"marked when {model} said {mark.prediction or 'nothing'}" if model else "marked without a model"

    def sheet(self) -> bytes:
        """A CSV file, with the byte-order mark that tells a spreadsheet its encoding."""

        def cells(mark: Mark) -> tuple[str | int, ...]:
            said = mark.label, mark.prediction, mark.model, int(mark.model_key == self._key)
            return mark.slide_id, mark.opinion, mark.note, *said, mark.time

        marks = sorted(self._marks.read(), key=lambda mark: mark.slide_id)
        rows = [dict(zip(_COLUMNS, cells(mark), strict=True)) for mark in marks]
        return (csv_text(rows) if rows else ",".join(_COLUMNS) + "\n").encode("utf-8-sig")
