"""What editors, type checkers and notebooks see."""

import inspect
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import h5py
import pytest

import wsipipe
from wsipipe.cli.main import main

FUNCTIONS = {"import": "import_features", "encoders": "list_encoders"}


@pytest.mark.parametrize("name", main.commands)
def test_a_function_has_a_keyword_for_each_flag_of_its_command(name):
    parameters = inspect.signature(getattr(wsipipe, FUNCTIONS.get(name, name))).parameters
    only_python = {"aggregator", "encoder"} if name in ("predict", "heatmap") else {"aggregator", "more_models"}
    assert parameters.keys() - only_python == {option.name for option in main.commands[name].params} - {"verbose"}
    assert all(one.annotation is not one.empty and one.kind != one.VAR_KEYWORD for one in parameters.values())


def test_defaults_and_help_show_and_a_misspelt_keyword_is_named():
    folds = inspect.signature(wsipipe.train).parameters["folds"]
    assert (folds.default, folds.annotation) == (5, int)
    assert "folds: Cross-validation folds." in wsipipe.train.__doc__
    with pytest.raises(wsipipe.UsageError, match=r"'fold'.*folds"):
        wsipipe.train(fold=3)


def test_every_name_is_listed_and_importing_loads_no_library():
    assert {"train", "open_features", "load_encoder", "Model", "__version__"} <= set(dir(wsipipe))
    assert all(getattr(wsipipe, name).__doc__ for name in dir(wsipipe))
    assert wsipipe.__version__ == version("wsipipe")
    code = "import sys, wsipipe; dir(wsipipe); print(*{'numpy', 'pandas', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_mypy_sees_every_name_and_checks_the_keywords(tmp_path):
    right = [f"wsipipe.{name}" for name in dir(wsipipe)]
    right += [
        "wsipipe.tile(slides=[Path('a')], mpp=1, roi=Path('r'), workspace=wsipipe.Workspace()).failed.items()",
        "wsipipe.train(folds=3, labels=Path('l'), model='mhim').model.classes",
        "wsipipe.run('slides', size=224, encoder='uni', folds=3)",
        "wsipipe.open_features()['a'].features.shape",
    ]
    wrong = ["wsipipe.train(fold=3)", "wsipipe.train(folds='x')", "wsipipe.train(model='x')", "wsipipe.tile(3)"]
    wrong += ["wsipipe.run('slides', shard='0/2')", "wsipipe.trian"]
    lines = ["import wsipipe", "from pathlib import Path", *right, *wrong]
    (script := tmp_path / "notebook.py").write_text("\n".join(lines))
    # From the root it finds the source, and the cache of `make lint`.
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", script], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    blamed = {lines[int(line.split(":")[1]) - 1] for line in checked.stdout.splitlines() if ": error:" in line}
    assert blamed == set(wrong), checked.stdout


def test_an_outcome_shows_as_its_summary_with_its_failures(study):
    Path("slides/broken.svs").write_bytes(b"")
    shown = repr(wsipipe.tile("slides"))
    assert shown.startswith("Slides: 12 already up to date, 1 failed.")
    assert "Failed: broken (" in shown


def test_the_first_releases_example_still_runs(study, encoder):
    workspace = wsipipe.Workspace("wsipipe-out")
    assert wsipipe.tile("slides", workspace=workspace).failed == {}
    features_folder = wsipipe.extract(workspace=workspace, **encoder).path
    outcome = wsipipe.train(workspace=workspace, labels="labels.csv", name="gated", set={"attention": "gated"})
    assert isinstance(outcome, wsipipe.Outcome)
    with h5py.File(features_folder / "s01.h5") as file:
        features, coords, side = file["features"][:], file["coords"][:], file["coords"].attrs["patch_size_level0"]
    model = wsipipe.load_model("gated", workspace=workspace)
    score, maps = model.explain(features)
    assert dict(zip(model.classes, score.scores, strict=True))["tumor"] > 0.5
    slide = wsipipe.open_slide("slides/s01.svs")
    assert slide.read_patches(coords[maps.attention.argsort()[-4:]], side, size_px=256).shape == (4, 256, 256, 3)
