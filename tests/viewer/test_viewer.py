import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import wsipipe
from tests.made_slides import section, write_slide
from tests.outputs import arrays
from wsipipe.viewer.browser import Browser
from wsipipe.viewer.server import create_app

AWKWARD = "<img src=x onerror=alert(1)> #1 & 50%"


@pytest.fixture
def with_an_error(study, encoder):
    """The study, and an outside slide whose label contradicts its lesion."""
    write_slide(Path(f"outside/{AWKWARD}.svs"), section(seed=40, lesion=(512, 256, 512)))
    Path("outside.csv").write_text(f"slide_id,label\n{AWKWARD},normal\n")
    wsipipe.predict("outside", labels="outside.csv", weights=encoder["weights"])
    return study


def client():
    browser = create_app(Browser(wsipipe.Workspace(), wsipipe.load_model()), "127.0.0.1", "secret").test_client()
    browser.get("/?token=secret")
    return browser


def test_nothing_is_served_without_the_token(study):
    app = create_app(Browser(wsipipe.Workspace(), wsipipe.load_model()), "127.0.0.1", "secret")
    for path in ("/", "/slides", "/slide", "/tile/0/0/0", "/overlay/0", "/patch/0", "/static/viewer.js"):
        for token in ("", "&token=", "&token=secre", "&token=é"):
            refused = app.test_client().get(f"{path}?slide=s00{token}")
            assert (refused.status_code, refused.headers.get("Set-Cookie")) == (403, None)
        assert app.test_client().get(f"{path}?slide=s00&token=secret").status_code == 200
    assert app.test_client().get("/slides", headers={"Authorization": "token secret"}).status_code == 200


def test_only_the_workspaces_slides_are_served_and_only_to_this_machines_names(study):
    write_slide(Path("private.svs"), section())
    get = client().get
    assert get("/tile/0/0/0?slide=s00").mimetype == "image/jpeg"
    for address in (
        "/tile/0/0/0?slide=../../private",
        f"/slide?slide={Path('private.svs').absolute()}",
        "/tile/0/9/0?slide=s00",
        "/overlay/3?slide=s00",
        "/static/../pages.py",
    ):
        assert get(address).status_code == 404
    assert get("/slides?token=secret", headers={"Host": "elsewhere.example"}).status_code == 400


def test_no_tile_shows_the_label_or_macro_image(study):
    path = write_slide(Path("labelled.svs"), section())
    for name in ("label", "macro"):
        tifffile.imwrite(
            path,
            np.full((300, 400, 3), (0, 255, 0), np.uint8),
            append="force",
            description=f"Aperio\n{name} 400x300",
            metadata=None,
            subfiletype=1,
        )
    wsipipe.tile(path)
    get = client().get
    for halvings in range(14):
        tile = np.asarray(Image.open(io.BytesIO(get(f"/tile/{halvings}/0/0?slide=labelled").data)))
        assert tile[..., 0].min() > 60


def test_the_page_in_a_real_browser(with_an_error):
    chromium = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import expect, sync_playwright

    drawn = arrays(wsipipe.heatmap(with_an_error.slides / "s01.svs", picture_px=400).path / "s01.h5")
    server = subprocess.Popen(
        [sys.executable, "-m", "wsipipe", "view", "--port", "0"], stderr=subprocess.PIPE, text=True
    )
    try:
        printed = re.search(r"(http://127\.0\.0\.1:\d+)/\?token=\w{48}", server.stderr.readline())
        address = printed[1]
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium).new_page()
            requests, problems = [], []
            page.on("request", lambda request: requests.append(request.url))
            page.on("pageerror", lambda error: problems.append(error))
            page.on("dialog", lambda dialog: problems.append(dialog))
            page.on("response", lambda response: response.ok or problems.append(response.url))
            page.goto(printed[0])
            expect(page.locator("#list button").first).to_contain_text(f"{AWKWARD}wrong")
            expect(page.locator("#summary")).to_contain_text("a new patient", timeout=60_000)
            page.fill("#filter", "s01")
            page.get_by_role("button", name="s01").click()
            expect(page.locator("#summary")).to_contain_text("held this patient out")

            def wait_for_centre(condition):
                """The overlay's colour in the middle of the view."""
                colour = "map.getContext('2d').getImageData(map.width / 2, map.height / 2, 1, 1).data"
                for _ in range(100):
                    if condition(*page.evaluate(f"[...{colour}]")):
                        return True
                    page.wait_for_timeout(100)
                return False

            page.get_by_alt_text("Patch 1").click()
            assert wait_for_centre(lambda red, green, blue, alpha: green > 220 and blue < 60 and 120 < alpha < 135)
            centre = page.evaluate(
                "Object.values(viewer.viewport.viewportToImageCoordinates(viewer.viewport.getCenter()))"
            )
            assert centre == pytest.approx(drawn["coords"][drawn["attention"].argmax()] + 128, abs=2)
            page.fill("#opacity", "1")
            page.select_option("#layer", label="Evidence: tumor")
            assert wait_for_centre(lambda red, green, blue, alpha: red > blue + 60 and green < 200 and alpha == 255)
            page.select_option("#layer", label="Evidence: normal")
            assert wait_for_centre(lambda red, green, blue, alpha: blue > red + 60)
            assert any("/tile/0/" in request for request in requests)
            assert all(request.startswith((address, "data:", "blob:")) for request in requests)
            assert problems == []
    finally:
        server.terminate()
        server.communicate()
