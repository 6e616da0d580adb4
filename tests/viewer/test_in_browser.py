"""The viewer's page, in Chromium."""

import io
import re
import subprocess
import sys
import threading
from base64 import b64decode
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from werkzeug.serving import make_server

import wsipipe
from tests.made_slides import GENERIC, GLASS, section, write_slide
from tests.outputs import arrays
from wsipipe.viewer.browser import Browser
from wsipipe.viewer.server import create_app

AWKWARD = "<img src=x onerror=alert(1)> #1 & 50%"

expect.set_options(timeout=30_000)


@pytest.fixture
def with_an_error(study, encoder):
    """The study, and an outside slide whose label contradicts its lesion."""
    write_slide(Path(f"outside/{AWKWARD}.svs"), section(seed=40, lesion=(512, 256, 512)))
    Path("outside.csv").write_text(f"slide_id,label\n{AWKWARD},normal\n")
    wsipipe.predict("outside", labels="outside.csv", weights=encoder["weights"])
    return study


@pytest.fixture
def serve(study):
    """Starts a viewer of the working directory, and gives its address."""
    servers = []

    def start():
        app = create_app(Browser(wsipipe.Workspace(study.out), wsipipe.load_model()), "127.0.0.1", "secret")
        servers.append(make_server("127.0.0.1", 0, app, threaded=True))
        threading.Thread(target=servers[-1].serve_forever, kwargs={"poll_interval": 0.02}).start()
        return f"http://127.0.0.1:{servers[-1].port}/?token=secret"

    yield start
    for server in servers:
        server.shutdown()


def eventually(page, condition):
    for _ in range(200):
        if condition():
            return True
        page.wait_for_timeout(100)
    return False


def canvas(page, name):
    """RGBA of what a canvas holds."""
    png = b64decode(page.evaluate(f"{name}.toDataURL()").partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGBA")).astype(int)


def test_the_command_serves_a_page_of_maps(with_an_error, page):
    drawn = arrays(wsipipe.heatmap(with_an_error.slides / "s01.svs", picture_px=400).path / "s01.h5")
    server = subprocess.Popen(
        [sys.executable, "-m", "wsipipe", "view", "--port", "0"], stderr=subprocess.PIPE, text=True
    )
    try:
        printed = re.search(r"(http://127\.0\.0\.1:\d+)/\?token=\w{48}", server.stderr.readline())
        requests, refused = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("response", lambda response: response.ok or refused.append(response.url))
        page.goto(printed[0])
        expect(page.locator("#list button").first).to_contain_text(f"{AWKWARD}wrong")
        expect(page.locator("#summary")).to_contain_text("a new patient", timeout=60_000)
        assert "token" not in page.url
        page.fill("#filter", "s01")
        page.get_by_role("button", name="s01").click()
        expect(page.locator("#summary")).to_contain_text("held this patient out")

        def centre_becomes(condition):
            colour = "map.getContext('2d').getImageData(map.width / 2, map.height / 2, 1, 1).data"
            return eventually(page, lambda: condition(*page.evaluate(f"[...{colour}]")))

        page.get_by_alt_text("Patch 1").click()
        assert centre_becomes(lambda red, green, blue, alpha: green > 220 and blue < 60 and 120 < alpha < 135)
        centre = page.evaluate("Object.values(viewer.viewport.viewportToImageCoordinates(viewer.viewport.getCenter()))")
        assert centre == pytest.approx(drawn["coords"][drawn["attention"].argmax()] + 128, abs=2)
        page.fill("#opacity", "1")
        page.select_option("#layer", label="Evidence: tumor")
        assert centre_becomes(lambda red, green, blue, alpha: red > blue + 60 and green < 200 and alpha == 255)
        page.select_option("#layer", label="Evidence: normal")
        assert centre_becomes(lambda red, green, blue, alpha: blue > red + 60)
        assert any("/tile/0/" in request for request in requests)
        assert all(request.startswith((printed[1], "data:", "blob:")) for request in requests) and refused == []
    finally:
        server.terminate()
        server.communicate()


def test_the_map_lies_on_its_tissue_with_offset_bounds_and_when_turned_or_flipped(study, encoder, serve, page):
    """The tissue is an L of whole patches, off the centre of a scan that starts 512 px down and 256 px across."""
    pixels = np.full((2304, 2816, 3), GLASS, np.uint8)
    pixels[768:1792, 512:1024] = section(1026, 514, margin=1)[1:-1, 1:-1]
    pixels[1280:1792, 1024:1792] = section(514, 770, seed=1, margin=1)[1:-1, 1:-1]
    unscanned = [tile for tile in range(9 * 11) if tile < 2 * 11 or tile % 11 == 0]
    path = write_slide(Path("offset.tif"), pixels, GENERIC, missing=unscanned)
    assert wsipipe.open_slide(path).bounds_px == (256, 512, 2560, 1792)
    wsipipe.predict(path, weights=encoder["weights"])
    wsipipe.explain()
    page.goto(f"{serve()}&slide=offset")
    expect(page.get_by_alt_text("Patch 1")).to_be_visible()
    seen = []

    def map_covers_the_tissue():
        slide, covered = canvas(page, "viewer.drawer.canvas"), canvas(page, "map")[..., 3] > 0
        tissue = (slide[..., 3] > 0) & (slide[..., 1] < 220)
        if tissue.shape != covered.shape or any(np.array_equal(tissue, earlier) for earlier in seen):
            return False
        is_still = page.evaluate("!viewer.isAnimating() && viewer.world.getItemAt(0)?.getFullyLoaded()")
        fits = is_still and (tissue & covered).sum() > 0.95 * (tissue | covered).sum() > 0
        seen.extend([tissue] if fits else [])
        return fits

    assert eventually(page, map_covers_the_tissue)
    whole = page.evaluate("viewer.viewport.viewportToImageRectangle(viewer.viewport.getBounds())")
    assert whole["y"] < 1 and whole["y"] + whole["height"] > 1791, "the first view is not cropped"
    for key, layer in (("f", "Evidence: tumor"), ("r", "Patterns"), ("f", "Attention")):
        page.select_option("#layer", label=layer)
        page.locator("#slide .openseadragon-canvas").press(key)
        assert eventually(page, map_covers_the_tissue), key

    page.locator("#slide .openseadragon-canvas").press("f")
    page.click("#home")
    assert eventually(page, lambda: seen.clear() or map_covers_the_tissue())
    y, x = np.argwhere(seen[-1])[seen[-1].sum() // 3].tolist()
    page.locator("#stage").click(position={"x": x, "y": y})
    expect(page.get_by_alt_text(re.compile("Alike patch"))).to_have_count(8)
    outline = np.argwhere((canvas(page, "map") == (0, 0, 0, 255)).all(-1))
    assert (outline.min(0) <= (y, x)).all() and (outline.max(0) >= (y, x)).all()

    with page.expect_download() as saving:
        page.click("#save")
    saved = np.asarray(Image.open(saving.value.path()).convert("RGB"))
    bar_px = (saved[len(seen[-1]) - 14, :250] == (28, 36, 48)).all(-1).sum()
    microns = float(page.inner_text("#scale").removesuffix(" µm"))
    tissue_um2, um2_a_pixel = (1024 * 512 + 512 * 768) * 0.5**2, (microns / bar_px) ** 2
    assert seen[-1].sum() * um2_a_pixel == pytest.approx(tissue_um2, rel=0.08)

    page.get_by_alt_text(re.compile("Alike patch")).first.click()
    expect(page.locator("#name")).to_have_text(re.compile(r"s\d\d"))
    page.go_back()
    expect(page.locator("#name")).to_have_text("offset")


def test_a_link_the_filter_and_a_phone(with_an_error, serve, page):
    page.set_viewport_size({"width": 1000, "height": 500})
    address = serve()
    last = page.request.get(address.replace("/?", "/slides?")).json()[-1]
    page.goto(f"{address}&slide={last[0]}")
    expect(page.locator("#summary")).to_contain_text(f"label: {last[2]}")
    expect(page.locator("#list [aria-current=true]")).to_be_in_viewport()
    for typed, count in (("  S01 ", 1), ("wrong img", 1), ("wrong s01", 0), ("", 13)):
        page.fill("#filter", typed)
        expect(page.locator("#list button")).to_have_count(count)

    page.set_viewport_size({"width": 360, "height": 640})
    page.click("#menu")
    page.get_by_role("button", name="s03").click()
    expect(page.get_by_alt_text("Patch 1")).to_be_visible()
    stage = page.locator("#stage").bounding_box()
    assert (page.evaluate("document.documentElement.scrollWidth"), stage["width"]) == (360, 360)
    assert stage["height"] > 300
    on_top = "(({ x, y }) => document.elementFromPoint(x + 20, y + 20))(corner.getBoundingClientRect())"
    page.evaluate("map.style.pointerEvents = 'auto'")
    assert page.evaluate(f"corner.contains({on_top})"), "the map lies under the navigator"


def test_two_tabs_and_a_lost_connection_lose_no_note(study, serve, page):
    address, other = f"{serve()}&slide=s01", page.context.new_page()
    for tab in (page, other):
        tab.goto(address)
        expect(tab.get_by_alt_text("Patch 1")).to_be_visible()
    for tab, opinion, note in ((page, "Agreed", "first"), (other, "Unsure", "second")):
        tab.get_by_role("button", name=opinion, exact=True).click()
        tab.locator("#note").press_sequentially(note)
        expect(tab.locator("#saved")).to_have_text("Saved")
    expect(other.locator("#others")).to_contain_text("agreed · first")
    other.close()

    page.context.set_offline(True)
    page.locator("#note").press_sequentially(" and more")
    expect(page.locator("#notice")).to_contain_text("connection to the viewer is lost")
    expect(page.locator("#saved")).to_have_text("Not saved")
    context = page.context
    page.close()
    context.set_offline(False)
    page = context.new_page()
    page.goto(address)
    expect(page.get_by_alt_text("Patch 1")).to_be_visible()
    with page.expect_download() as saving:
        page.click("#sheet")
    rows = [line.split(",")[:3] for line in saving.value.path().read_text("utf-8-sig").splitlines()[1:]]
    assert sorted(rows) == [["s01", "agreed", "first and more"], ["s01", "unsure", "second"]]
    for typed, count in (("agreed", 1), ("disagreed", 0), ("unmarked", 11)):
        page.fill("#filter", typed)
        expect(page.locator("#list button")).to_have_count(count)
