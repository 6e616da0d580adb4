"""What a command has to say at its end."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_NAMED_AT_MOST = 10


@dataclass(repr=False)
class Outcome:
    """What a command made, at `path`. `done` and `reused` hold slide ids, and `failed` maps an id to the reason."""

    path: Path
    lines: list[str] = field(default_factory=list)
    done: list[str] = field(default_factory=list)
    reused: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    next_command: str | None = None

    def __repr__(self) -> str:
        failures = some_of([f"{slide_id} ({reason})" for slide_id, reason in sorted(self.failed.items())])
        summary = "\n".join(self.lines) or f"Slides: {self.tally()}. {self.path}"
        return f"{summary}\nFailed: {failures}" if failures else summary

    def count(self, slide_id: str, *, reused: bool) -> None:
        """Note a slide whose result is there."""
        (self.reused if reused else self.done).append(slide_id)

    def tally(self) -> str:
        """Such as "3 done, 40 already up to date, 1 failed"."""
        counts = ((self.done, "done"), (self.reused, "already up to date"), (self.failed, "failed"))
        return ", ".join(f"{len(slides):,} {word}" for slides, word in counts if slides) or "nothing to do"

    def name_all(self, heading: str, names: Iterable[str]) -> None:
        """Add a line that counts and lists the names, if there are any."""
        if listed := list(names):
            self.lines.append(f"{heading} ({len(listed):,}): {some_of(listed)}")


def some_of(names: Sequence[str]) -> str:
    """The first ten names, and how many more there are."""
    more = len(names) - _NAMED_AT_MOST
    return ", ".join(names[:_NAMED_AT_MOST]) + (f" and {more:,} more" if more > 0 else "")
