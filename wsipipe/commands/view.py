"""`wsipipe view`: a local page for browsing slides, predictions and heatmaps."""

from dataclasses import dataclass

from wsipipe.errors import WsipipeError
from wsipipe.settings import ViewSettings
from wsipipe.steps.context import Context, OwnAggregator, Places, command
from wsipipe.steps.inference.model import find_model
from wsipipe.steps.intake import find_slides_to_show
from wsipipe.viewer.browser import Browser
from wsipipe.viewer.server import serve
from wsipipe.workspace.outcome import Outcome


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
        find_slides_to_show(space, settings.slides, outcome)
    browser = Browser(space, model)
    if not browser.listed.rows:
        raise WsipipeError(f"{space.root} has no slides yet. Run `wsipipe tile SLIDES` first, or give --workspace.")
    serve(browser, settings.host, settings.port)
    return outcome
