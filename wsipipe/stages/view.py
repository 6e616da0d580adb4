"""`wsipipe view`: a local page for browsing slides, predictions and heatmaps."""

import contextlib
import ipaddress
import logging
from importlib import resources
from typing import Any

import flask
import msgspec
import waitress

from wsipipe.errors import WsipipeError
from wsipipe.recipes import ImportedRecipe
from wsipipe.resources import cpu_allowance
from wsipipe.settings import ScoreSettings, ViewSettings
from wsipipe.slides.discovery import find_slides
from wsipipe.stages.browsing import Browser, NotFoundError
from wsipipe.stages.context import PathLike, existing, open_workspace
from wsipipe.stages.intake import Intake, relocate
from wsipipe.stages.model import find_model
from wsipipe.views.pages import render
from wsipipe.views.score_grid import ATTENTION_COLOURS, EVIDENCE_COLOURS
from wsipipe.workspace.batch import Outcome
from wsipipe.workspace.files import stems

log = logging.getLogger(__name__)

_POLICY = "default-src 'self'; img-src 'self' data: blob:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def create_app(browser: Browser, host: str) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=str(resources.files("wsipipe.views") / "static"))
    if _is_loopback(host) and ":" not in host:
        # Otherwise a web page could point its own name at this address, and read the slides.
        app.config["TRUSTED_HOSTS"] = [host, "localhost", "127.0.0.1"]

    def slide_id() -> str:
        return flask.request.args["slide"]

    def as_json(value: object) -> flask.Response:
        return flask.Response(msgspec.json.encode(value), mimetype="application/json")

    @app.get("/")
    def page() -> str:
        palettes = {"attention": ATTENTION_COLOURS[::17].tolist(), "evidence": EVIDENCE_COLOURS[::17].tolist()}
        return render("viewer.html", model=browser.model and browser.model.name, palettes=palettes)

    @app.get("/slides")
    def slides() -> flask.Response:
        return as_json(browser.rows)

    @app.get("/slide")
    def slide() -> flask.Response:
        return as_json(browser.describe(slide_id()))

    @app.get("/tile/<int:halvings>/<int:column>/<int:row>")
    def tile(halvings: int, column: int, row: int) -> flask.Response:
        return flask.Response(browser.tile(slide_id(), halvings, column, row), mimetype="image/jpeg")

    @app.get("/overlay/<int:layer>")
    def overlay(layer: int) -> flask.Response:
        return flask.Response(browser.overlay(slide_id(), layer), mimetype="image/png")

    @app.get("/patch/<int:rank>")
    def patch(rank: int) -> flask.Response:
        return flask.Response(browser.patch(slide_id(), rank), mimetype="image/jpeg")

    @app.errorhandler(WsipipeError)
    def explain(error: WsipipeError) -> flask.Response:
        return flask.Response(str(error), 404 if isinstance(error, NotFoundError) else 409, mimetype="text/plain")

    @app.after_request
    def confine(response: flask.Response) -> flask.Response:
        response.headers["Content-Security-Policy"] = _POLICY
        response.headers["Cross-Origin-Resource-Policy"] = "same-origin"
        response.headers["X-Content-Type-Options"] = "nosniff"
        return response

    return app


def view(*, workspace: PathLike | None = None, config: PathLike | None = None, **options: Any) -> Outcome:
    """Serve the page until interrupted. `options` are ViewSettings."""
    space, configured = open_workspace(workspace, config)
    settings = configured.settings(ViewSettings, options)
    model = find_model(space, configured, settings.model) if settings.model or space.models() else None
    outcome = Outcome(space.root, ["The viewer has stopped."])
    if settings.slides:
        relocate(space, settings.slides)
        if model and isinstance(recipe := model.card.recipe.features, ImportedRecipe):
            imported = set(stems(space.folder(recipe), ".h5"))
            found = find_slides([existing(settings.slides, "--slides", folder=True)])[0]
            Intake(space, ScoreSettings()).take_in([file for file in found if file.slide_id in imported], outcome)
    browser = Browser(space, model)
    if not browser.rows:
        raise WsipipeError(f"{space.root} has no slides yet. Run `wsipipe tile SLIDES` first, or give --workspace.")
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # a browser asks for many tiles at once
    try:
        app, threads = create_app(browser, settings.host), max(4, min(16, cpu_allowance()))
        server: Any = waitress.create_server(app, host=settings.host, port=settings.port, threads=threads)
    except (OSError, ValueError) as error:
        raise WsipipeError(
            f"Cannot listen on {settings.host}:{settings.port} ({error}). Choose another --port or --host."
        ) from error
    if not _is_loopback(settings.host):
        log.warning("There is no login: anyone who can reach %s can see these slides.", settings.host)
    port = server.effective_listen[0][1] if hasattr(server, "effective_listen") else server.effective_port
    log.info(
        "Open http://%s:%s in a browser. Press Ctrl+C to stop.",
        f"[{settings.host}]" if ":" in settings.host else settings.host,
        port,
    )
    with contextlib.closing(server):
        server.run()
    return outcome
