"""`wsipipe encoders`: what there is to choose from, and fetching weights for a node without a network."""

from collections.abc import Iterable

from wsipipe.encoders.catalog import ENCODERS, encoder_recipe
from wsipipe.settings import PathLike
from wsipipe.steps.context import open_workspace
from wsipipe.views.text_table import text_table
from wsipipe.workspace.outcome import Outcome


def list_encoders(
    *, fetch: Iterable[str] = (), workspace: PathLike | None = None, config: PathLike | None = None
) -> Outcome:
    """Describe the named encoders or, given names in `fetch`, download their weights to the Hugging Face cache."""
    outcome = Outcome(open_workspace(workspace, config)[0].root, next_command="wsipipe extract --encoder NAME")
    for name in [fetch] if isinstance(fetch, str) else fetch:
        from wsipipe.encoders.loading import fetch_weights

        recipe = encoder_recipe(name)
        outcome.lines.append(f"The weights of {recipe.name} are in {fetch_weights(recipe)}")
    if not outcome.lines:
        rows = [
            (
                name,
                f"{row.parameters_m:,} M",
                row.width,
                row.patch_px,
                row.licence,
                "yes" if row.gated else "no",
                row.advice,
            )
            for name, row in ENCODERS.items()
        ]
        outcome.lines += text_table(
            ("Name", "Size", "Features", "Patch px", "Licence", "Gated", "When to choose it"), rows
        )
        outcome.lines.append(
            "Any timm name works too, and hf:OWNER/NAME for a transformers model. A gated encoder needs HF_TOKEN."
        )
    return outcome
