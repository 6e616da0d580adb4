"""Runs the manual's commands and Python examples, with a tiny encoder in place of every download."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import shapely
import torch
from click.testing import CliRunner

from tests.conftest import lesion_of
from tests.made_slides import section, write_slide
from tests.outputs import as_another_tools, table
from wsipipe.cli.main import main
from wsipipe.encoders import loading
from wsipipe.encoders.catalog import encoder_recipe
from wsipipe.settings import Config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Their commands need public data sets or take many minutes, so they are only parsed.
NOT_RUN = {"methods.md", "accuracy.md", "performance.md"}
ON_MADE_FEATURES = ROOT / "docs/publishing.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands(page):
    text = "".join(blocks(page, "(?:sh)?")).replace("\\\n", " ").replace("$SLURM_ARRAY_TASK_ID", "0")
    lines = re.findall(r"^(?:wsipipe|in_docker|apptainer run .*\.sif) ([^|\n]*)", text, re.MULTILINE)
    return [[word for word in shlex.split(line, comments=True) if word != "--gpu"] for line in lines]


def call(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, (arguments, result.output)


@pytest.fixture
def readers_folder(study, encoder, monkeypatch):
    """The files that the manual speaks of, and no workspace."""
    tiny = loading.load_backbone(encoder_recipe(encoder["encoder"]), encoder["weights"])
    for module in ("wsipipe.api.encoder", "wsipipe.encoders.loading"):  # the first imports from the second
        monkeypatch.setattr(f"{module}.load_backbone", lambda *_: tiny)
    monkeypatch.setattr("waitress.server.BaseWSGIServer.run", lambda _: None)
    Path("wsipipe.toml").write_text("[train]\nfolds = 2\n[view]\nport = 0\n[heatmap]\npicture_px = 400")
    header, *rows = Path("labels.csv").read_text().splitlines()
    Path("labels.csv").write_text(
        "\n".join([f"{header},age,months,dead", *(f"{row},{40 + n},{n + 1},1" for n, row in enumerate(rows))])
    )
    for number in range(2):
        write_slide(Path(f"external/e{number}.svs"), section(seed=30 + number, lesion=lesion_of(number)))
    Path("external.csv").write_text("slide_id,label\ne0,normal\ne1,tumor")
    Path("mpp.csv").write_text("slide_id,mpp\ns00,0.46")
    for folder in ("annotations", "regions"):
        Path(folder).mkdir()
        Path(folder, "s01.geojson").write_text(shapely.to_geojson(shapely.box(256, 256, 768, 768)))
    as_another_tools(study.features.glob("*.h5"), "old-features")
    shutil.rmtree(study.out)


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if page.name not in {*NOT_RUN, ON_MADE_FEATURES.name} and (commands(page) or blocks(page, "python"))
    ],
    ids=lambda page: page.name,
)
def test_a_pages_commands_and_examples_run(page):
    steps = commands(page)
    if not steps or steps[0][0] not in ("tile", "import"):
        steps = [["tile", "slides"], ["extract"], ["train"], *steps]
    for step in steps:
        call(*step)
    exec("\n".join(blocks(page, "python")), {})


def test_the_tutorial_goes_from_features_to_a_released_model(here):
    script, folder = re.search(r"^python (\S+) (\S+)", ON_MADE_FEATURES.read_text("utf-8"), re.MULTILINE).groups()
    subprocess.run([sys.executable, ROOT / script, folder], check=True)
    Path("wsipipe.toml").write_text("[train]\nfolds = 2\n[train.set]\nmin_steps = 40\nepochs = 2")
    for step in commands(ON_MADE_FEATURES):
        call(*step)
    ours, theirs = table("wsipipe-out/predictions/recurrence.csv"), table("theirs/predictions/release.csv")
    assert {name: row | {"basis": "unknown"} for name, row in ours.items()} == theirs and len(ours) == 75


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_settings_and_links_are_valid(page, tmp_path):
    for name, *arguments in commands(page):
        main.commands[name].make_context(name, arguments)
    for example in blocks(page, "toml"):
        (tmp_path / "example.toml").write_text(example)
        Config(tmp_path / "example.toml")
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_reference_lists_every_option_of_every_command():
    listed = {name: set() for name in main.commands}
    options_section = (ROOT / "docs/reference.md").read_text("utf-8").split("## Options")[1]
    for options, names in re.findall(r"^\| (`--.*?) \| (.*?) \|", options_section, re.MULTILINE):
        for name in main.commands if names == "all" else names.split(", "):
            listed[name] |= set(re.findall(r"--[\w-]+", options))
    for name, command in main.commands.items():
        if name != "run":
            assert listed[name] == {option.opts[-1] for option in command.params if option.opts[-1].startswith("--")}


@pytest.mark.parametrize(
    "script", sorted([*ROOT.glob("tests/benchmarks/*.py"), *ROOT.glob("examples/*.py")]), ids=lambda path: path.stem
)
def test_the_benchmarks_and_examples_find_all_that_they_import(script):
    assert runpy.run_path(str(script))["__doc__"]


def test_the_extraction_benchmark_can_drive_an_engine(encoder):
    benchmark = runpy.run_path(str(ROOT / "tests/benchmarks/extract_speed.py"))
    backbone = loading.load_backbone(encoder_recipe(encoder["encoder"]), encoder["weights"])
    assert benchmark["model_alone_rate"](backbone, torch.device("cpu"), "auto", duration_s=0.01) > 0
