"""`wsipipe view`: a local page for browsing slides, predictions and heatmaps."""

from dataclasses import dataclass

from wsipipe.errors import WsipipeError
from wsipipe.recipes import ImportedRecipe
from wsipipe.settings import PathLike, ScoreSettings, ViewSettings
from wsipipe.slides.discovery import find_slides
from wsipipe.steps.context import Context, OwnAggregator, Places, command, existing
from wsipipe.steps.inference.model import Model, find_model
from wsipipe.steps.intake import Intake, no_slide_there, relocate
from wsipipe.viewer.browser import Browser
from wsipipe.viewer.server import serve
from wsipipe.workspace.features import FeatureSet
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.outcome import Outcome


def _find_moved_slides(space: Workspace, model: Model | None, folder: PathLike, outcome: Outcome) -> None:
    count = relocate(space, folder)
    if model and isinstance(model.card.recipe.features, ImportedRecipe):
        imported = FeatureSet(space, model.card.recipe.features).imported(verify=False)
        found, _ = find_slides([existing(folder, "--slides", folder=True)])
        with_features = [file for file in found if file.slide_id in imported]
        count += len(Intake(space, ScoreSettings()).take_in(with_features, outcome))
    if not count:
        raise no_slide_there(folder)


@dataclass
class ViewArguments(ViewSettings, OwnAggregator, Places):
    """What `view` takes."""


@command(ViewArguments, ViewSettings)
def view(settings: ViewArguments, context: Context) -> Outcome:
    """Serve a page of the slides, their predictions and their heatmaps, until interrupted."""
    space, config, _ = context
    has_model = settings.model or space.models()
    model = find_model(space, config, settings.model, aggregator=settings.aggregator) if has_model else None
    outcome = Outcome(space.root, ["The viewer has stopped."])
    if settings.slides:
        _find_moved_slides(space, model, settings.slides, outcome)
    browser = Browser(space, model)
    if not browser.rows:
        raise WsipipeError(f"{space.root} has no slides yet. Run `wsipipe tile SLIDES` first, or give --workspace.")
    serve(browser, settings.host, settings.port)
    return outcome
