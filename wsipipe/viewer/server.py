"""The viewer's routes, and the server that answers them."""

import contextlib
import hashlib
import hmac
import ipaddress
import logging
import secrets
from typing import Any

import flask
import jinja2
import msgspec
import waitress

from wsipipe.errors import WsipipeError
from wsipipe.recipes import digest
from wsipipe.resources import cpu_allowance
from wsipipe.viewer.browser import Browser
from wsipipe.viewer.review import Draft
from wsipipe.viewer.slides import NotFoundError
from wsipipe.views.heatmaps.score_grid import ATTENTION_COLOURS, EVIDENCE_COLOURS
from wsipipe.views.pages import TEMPLATES
from wsipipe.workspace.marks import LONGEST_NOTE

log = logging.getLogger(__name__)

_LARGEST_REQUEST_BYTES = 2**20
_POLICY = "default-src 'self'; img-src 'self' data: blob:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def create_app(browser: Browser, host: str, token: str) -> flask.Flask:
    """Every request must show `token`: in its address, in the cookie that the page sets, or as its Authorization."""
    app = flask.Flask(__name__)
    app.jinja_loader = jinja2.ChoiceLoader([jinja2.PackageLoader("wsipipe.viewer"), TEMPLATES])  # type: ignore[assignment]
    app.config["MAX_CONTENT_LENGTH"] = _LARGEST_REQUEST_BYTES
    if _is_loopback(host) and ":" not in host:
        # Otherwise a web page could point its own name at this address, and read the slides.
        app.config["TRUSTED_HOSTS"] = [host, "localhost", "127.0.0.1"]

    # Cookies are shared by all ports of a host, so each viewer needs a name of its own.
    cookie = f"wsipipe-{hashlib.sha256(token.encode()).hexdigest()[:8]}"

    @app.before_request
    def admit() -> flask.Response | None:
        request = flask.request
        shown = (
            request.args.get("token"),
            request.cookies.get(cookie),
            request.authorization and request.authorization.token,
        )
        if any(hmac.compare_digest(str(given).encode(), token.encode()) for given in shown if given):
            return None
        return flask.Response(
            "Open the address that `wsipipe view` printed, with its token.", 403, mimetype="text/plain"
        )

    def slide_id() -> str:
        return flask.request.args["slide"]

    def as_json(value: object) -> flask.Response:
        return flask.Response(msgspec.json.encode(value), mimetype="application/json")

    @app.get("/")
    def page() -> flask.Response:
        palettes = {"attention": ATTENTION_COLOURS[::17].tolist(), "evidence": EVIDENCE_COLOURS[::17].tolist()}
        model = browser.model and browser.model.name
        # Drafts wait in the browser's storage, which other workspaces on this port share.
        study = digest(str(browser.space.root.resolve()), model)
        settings = {"model": model, "palettes": palettes, "study": study}
        response = flask.Response(flask.render_template("viewer.html", settings=settings, longest_note=LONGEST_NOTE))
        response.set_cookie(cookie, token, httponly=True, samesite="Lax")
        return response

    @app.get("/slides")
    def slides() -> flask.Response:
        return as_json(browser.listed.rows)

    @app.get("/slide")
    def slide() -> flask.Response:
        return as_json(browser.describe(slide_id()))

    @app.get("/tile/<int:halvings>/<int:column>/<int:row>")
    def tile(halvings: int, column: int, row: int) -> flask.Response:
        return flask.Response(browser.slides.tile(slide_id(), halvings, column, row), mimetype="image/jpeg")

    @app.get("/overlay/<int:layer>")
    def overlay(layer: int) -> flask.Response:
        return flask.Response(
            browser.overlay(slide_id(), layer, flask.request.args.get("only", type=int)), mimetype="image/png"
        )

    @app.get("/patch/<int:rank>")
    def patch(rank: int) -> flask.Response:
        return flask.Response(browser.top_patch(slide_id(), rank), mimetype="image/jpeg")

    @app.get("/row/<int:row>")
    def patch_of_row(row: int) -> flask.Response:
        return flask.Response(browser.slides.patch(slide_id(), row), mimetype="image/jpeg")

    @app.get("/alike/<int(signed=True):x>/<int(signed=True):y>")
    def alike(x: int, y: int) -> flask.Response:
        return as_json(browser.alike.at(slide_id(), (x + 0.5, y + 0.5)))

    @app.get("/marks")
    def marks() -> flask.Response:
        return as_json(browser.review.listed())

    @app.put("/marks")  # another site's page cannot send a PUT without leave, which it never gets
    def mark() -> flask.Response:
        try:
            draft = msgspec.json.decode(flask.request.get_data(), type=Draft)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            return flask.Response(f"The mark was not saved: {error}.", 400, mimetype="text/plain")
        browser.mark(draft)
        return marks()

    @app.get("/marks.csv")
    def sheet() -> flask.Response:
        download = {"Content-Disposition": "attachment; filename=marks.csv"}
        return flask.Response(browser.review.sheet(), mimetype="text/csv", headers=download)

    @app.errorhandler(WsipipeError)
    def explain(error: WsipipeError) -> flask.Response:
        return flask.Response(str(error), 404 if isinstance(error, NotFoundError) else 409, mimetype="text/plain")

    @app.after_request
    def confine(response: flask.Response) -> flask.Response:
        response.headers["Content-Security-Policy"] = _POLICY
        response.headers["Cross-Origin-Resource-Policy"] = "same-origin"
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Referrer-Policy"] = "no-referrer"
        return response

    return app


def serve(browser: Browser, host: str, port: int) -> None:
    """Log the page's address, and answer until interrupted. Port 0 picks a free one."""
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # a browser asks for many tiles at once
    token = secrets.token_hex(24)
    try:
        app, threads = create_app(browser, host, token), max(4, min(16, cpu_allowance()))
        server: Any = waitress.create_server(app, host=host, port=port, threads=threads)
    except (OSError, ValueError) as error:
        raise WsipipeError(f"Cannot listen on {host}:{port} ({error}). Choose another --port or --host.") from error
    if not _is_loopback(host):
        log.warning("The connection to %s is not encrypted: use it only on a network that you trust.", host)
    port = server.effective_listen[0][1] if hasattr(server, "effective_listen") else server.effective_port
    address = f"[{host}]" if ":" in host else host
    log.info("Open http://%s:%s/?token=%s in a browser. Press Ctrl+C to stop.", address, port, token)
    with contextlib.closing(server):
        server.run()
