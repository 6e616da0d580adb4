"""`wsipipe remove`: take slides, a feature set or a model out of a workspace."""

from collections.abc import Iterable

from wsipipe.errors import UsageError
from wsipipe.names import as_text
from wsipipe.settings import PathLike
from wsipipe.steps.context import open_workspace
from wsipipe.steps.removal.plan import Removal
from wsipipe.workspace.outcome import Outcome


def remove(
    *,
    slide: str | Iterable[str] = (),
    features: str | None = None,
    model: str | None = None,
    yes: bool = False,
    workspace: PathLike | None = None,
    config: PathLike | None = None,
) -> Outcome:
    """Delete slides' results, a feature set or a model. Without `yes`, only list them and what depends on them.

    The slides, sheets and other tools' files that a workspace was made from are never touched.
    """
    space, slide_ids = open_workspace(workspace, config)[0], [slide] if isinstance(slide, str) else list(slide)
    if not (slide_ids or features or model):
        raise UsageError("Say what to remove, with --slide, --features or --model.")
    removal = Removal(space)
    if model:
        removal.add_model(as_text(model))
    if features:
        removal.add_features(as_text(features))
    if slide_ids:
        removal.add_slides(map(as_text, slide_ids))
    removal.require_no_source()
    if yes:
        removal.carry_out()
    heading = f"Removed from {space.root}:" if yes else f"Nothing is removed yet. This would go from {space.root}:"
    return Outcome(space.root, [heading, *removal.lines, *removal.consequences], done=removal.slide_ids if yes else [])
