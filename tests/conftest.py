"""A miniature cohort, taken through the commands once and copied for each test that needs it."""

import os
import shutil
from types import SimpleNamespace

import pytest
from hypothesis import settings

import wsipipe
from tests.made_slides import APERIO, GENERIC, section, write_slide

os.environ["OMP_NUM_THREADS"] = "1"  # test processes already share the cores
os.environ.pop("WSIPIPE_WORKSPACE", None)
settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")

QUICK_TRAINING = {"folds": 3, "set": {"hidden": 32, "attention_width": 16}}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


def random_weights(path, seed=0, name="test_resnet"):
    """The options that choose a tiny encoder with random weights, which needs no download."""
    import safetensors.torch
    import timm
    import torch

    torch.manual_seed(seed)
    model = timm.create_model(name, **{"zero_init_last": False} if "resnet" in name else {})
    safetensors.torch.save_file(model.state_dict(), path)
    return {"encoder": name, "weights": path}


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return random_weights(tmp_path_factory.mktemp("encoder") / "weights.safetensors")


def lesion_of(number):
    return (256 + 256 * (number // 2 % 2), 256, 512) if number % 2 else None


@pytest.fixture(scope="session")
def finished_study(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("study")
    rows = ["slide_id,case_id,label"]
    for number in range(12):
        style, suffix = ((APERIO, "svs"), (GENERIC, "tif"))[number % 3 == 2]
        write_slide(
            folder / "slides" / f"s{number:02d}.{suffix}", section(seed=number, lesion=lesion_of(number)), style
        )
        rows.append(f"s{number:02d},p{number:02d},{('normal', 'tumor')[number % 2]}")
    (folder / "labels.csv").write_text("\n".join(rows))
    workspace = folder / "wsipipe-out"
    wsipipe.tile(folder / "slides", workspace=workspace)
    wsipipe.extract(workspace=workspace, **encoder)
    wsipipe.train(workspace=workspace, labels=folder / "labels.csv", **QUICK_TRAINING)
    return folder


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working directory, so that the default workspace is the test's own."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def study(finished_study, here):
    """The working directory holds slides/, labels.csv and a workspace with the model abmil."""
    shutil.copytree(finished_study, here, dirs_exist_ok=True)
    out = here / "wsipipe-out"
    return SimpleNamespace(slides=here / "slides", out=out, features=next((out / "features").iterdir()))


@pytest.fixture
def page():
    """A tab in Chromium. The test fails if a script in any tab of its context throws or opens a dialogue."""
    chromium = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    problems = []
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=chromium).new_context()
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("dialog", lambda dialog: (dialog.type == "alert" and problems.append(dialog), dialog.accept()))
        yield context.new_page()
    assert problems == []
