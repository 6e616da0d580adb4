"""Downloads, from a stand-in for the hub on this machine."""

import http.server
import threading

import huggingface_hub
import pytest

from wsipipe import WsipipeError
from wsipipe.encoders.catalog import ENCODERS, REVISIONS, encoder_recipe
from wsipipe.encoders.loading import fetch_weights

LATEST, CONTENT = "a" * 40, b"weights" * 100


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        revision, name = self.path.split("/")[-2:]
        status, code = self.server.refusal or (200, "")
        if status == 200 and revision not in self.server.revisions:
            status, code = 404, "RevisionNotFound"
        elif status == 200 and name != "pytorch_model.bin":
            status, code = 404, "EntryNotFound"
        self.send_response(status)
        commit = LATEST if revision == "main" else revision
        headers = {"X-Error-Code": code, "X-Repo-Commit": commit, "ETag": '"b"', "Content-Length": len(CONTENT)}
        for header, value in headers.items():
            self.send_header(header, str(value))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONTENT[: self.server.sent_bytes])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.refusal, server.revisions, server.sent_bytes = None, {"main", REVISIONS["uni"]}, None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    places = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path)}
    for name, value in (places | {"HF_HUB_OFFLINE": False}).items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    monkeypatch.setattr("time.sleep", lambda _: None)
    yield server
    server.shutdown()


def test_the_pinned_revision_is_fetched_and_then_needs_no_network(hub):
    path = fetch_weights(encoder_recipe("uni"))
    assert (path.parent.name, path.read_bytes()) == (REVISIONS["uni"], CONTENT)
    hub.refusal = (500, "")
    assert fetch_weights(encoder_recipe("uni")) == path
    assert REVISIONS.keys() <= ENCODERS.keys()


def test_a_pin_that_the_hub_has_lost_gives_way_to_the_latest_with_a_warning(hub, caplog):
    hub.revisions = {"main"}
    assert fetch_weights(encoder_recipe("uni")).parent.name == LATEST
    assert "lacks revision" in caplog.text


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((401, "GatedRepo"), r"Ask for access at https://huggingface.co/MahmoodLab/UNI.*HF_TOKEN"),
        ((403, ""), r"fine-grained token needs the permission"),
        ((404, "RepoNotFound"), r"does not exist, or you may not read it"),
    ],
)
def test_each_refusal_gets_its_own_advice(hub, refusal, message):
    hub.refusal = refusal
    with pytest.raises(WsipipeError, match=message):
        fetch_weights(encoder_recipe("uni"))


def test_a_download_that_is_cut_short_says_so_and_the_next_one_works(hub):
    hub.sent_bytes = 0
    with pytest.raises(WsipipeError, match=r"was cut short.*again"):
        fetch_weights(encoder_recipe("uni"))
    hub.sent_bytes = None
    assert fetch_weights(encoder_recipe("uni")).read_bytes() == CONTENT


def test_an_offline_node_is_told_to_fetch_ahead(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(WsipipeError, match="wsipipe encoders --fetch uni"):
        fetch_weights(encoder_recipe("uni"))
