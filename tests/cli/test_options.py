"""Every option of every command takes effect, or is refused."""

import json
import re
import shlex
import shutil
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
import shapely
import torch
from click.testing import CliRunner

import wsipipe
from tests.made_slides import JPEG_2000, section, write_slide
from tests.outputs import arrays, as_another_tools, table
from wsipipe.cli.main import main
from wsipipe.encoders import engine
from wsipipe.steps.crossval import folds
from wsipipe.steps.features import stream


def call(line):
    return CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)


@pytest.fixture
def inputs(study, encoder):
    """The study, and a file for every option that takes one."""
    shutil.copy(encoder["weights"], "w.safetensors")
    write_slide(Path("one/a.svs"), section(), mpp=None)
    write_slide(Path("blurred.svs"), cv2.GaussianBlur(section(), (0, 0), 8), JPEG_2000)
    for folder, name in (("roi", "s01"), ("roi", "a")):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, f"{name}.geojson").write_text(shapely.to_geojson(shapely.box(256, 256, 768, 768)))
    Path("manifest.csv").write_text("id,path\nnamed,slides/s01.svs")
    Path("mpp.csv").write_text("slide_id,mpp\ns01,0.4\na,0.4")
    rows = (
        f"s{n:02d},p{n % 6},{'ab'[n % 2]},{'xy'[n // 6]},{n % 6 + 1},1,0,h{n % 3},{'test' if n % 6 < 2 else 'train'}"
        for n in range(12)
    )
    lines = ["slide_id,case_id,label,kind,months,dead,lost,site,split", *rows]
    Path("split.csv").write_text("\n".join(lines))
    Path("more.csv").write_text("\n".join(line.rpartition(",")[0] for line in lines))
    as_another_tools(study.features.glob("*.h5"), "bags")
    return study


TILE = "tile one --slide-mpp 0.5 --workspace w"
EXTRACT = "extract --encoder test_resnet --weights w.safetensors"
TRAIN = "train --name m --labels more.csv --set epochs=1 --set min_steps=0 --folds 3 --group-by patient"
IMPORTED = "import bags --workspace i; train --workspace i --folds 2;"
ON_S01 = "slides/s01.svs --weights w.safetensors"

# A command's option: the lines to run, and what the last one must print.
EFFECTS = {
    ("tile", "--mpp"): (f"{TILE} --mpp 1", "patches of 256 µm"),
    ("tile", "--size"): (f"{TILE} --size 128", "patches of 64 µm"),
    ("tile", "--overlap"): (f"{TILE} --overlap 0.5", r" [4-9]\d patches.*overlap128"),
    ("tile", "--min-tissue"): (f"{TILE} --min-tissue 1", " 6 patches"),
    ("tile", "--drop-blurred"): ("tile blurred.svs --drop-blurred", "patches are blurred"),
    ("tile", "--export-patches"): (f"{TILE} --export-patches", "Patch images of 1 slides"),
    ("tile", "--slide-mpp"): ("tile one --slide-mpp 4", "scanned at 4 µm/px"),
    ("tile", "--mpp-sheet"): ("tile slides --mpp-sheet mpp.csv", r"Tiled again.*\(1\): s01"),
    ("tile", "--roi"): (f"{TILE} --roi roi; {TILE}", " 4 patches"),
    ("tile", "--max-patches"): (f"{TILE} --max-patches 3", " 3 patches.*max3"),
    ("tile", "--manifest"): ("tile --manifest manifest.csv", "under several ids.*named"),
    ("tile", "--shard"): ("tile slides --shard 0/2", "Slides: [1-9] already"),
    ("extract", "--encoder"): ("extract --encoder no_such_model", "neither listed"),
    ("extract", "--weights"): ("extract --encoder test_vit --weights w.safetensors", "does not fit"),
    ("extract", "--precision"): (f"{EXTRACT} --precision float32", r"12 done(.|\n)*\(float32"),
    ("extract", "--icc"): (f"{EXTRACT} --icc", "12 done"),
    ("extract", "--tiling"): (f"tile slides/s00.svs --size 128; {EXTRACT} --tiling 128px", "Slides: 1 done"),
    ("extract", "--slides"): (f"{EXTRACT} --slides one", "holds none of the workspace's slides"),
    ("extract", "--shard"): (f"{EXTRACT} --shard 0/2", "Slides: [1-9] already"),
    ("train", "--labels"): (TRAIN, r"a \(6\), b \(6\)"),
    ("train", "--target"): (f"{TRAIN} --target kind", r"x \(6\), y \(6\)"),
    ("train", "--task"): (f"{TRAIN} --target months --task regression", "R²"),
    ("train", "--time"): (f"{TRAIN} --time months --event dead --target kind", "does not go with --target"),
    ("train", "--event"): (f"{TRAIN} --time months --event dead", "6 with an event"),
    ("train", "--censored"): (f"{TRAIN} --time months --censored lost", "6 with an event"),
    ("train", "--positive"): (f"{TRAIN} --positive a", "the positive class is a"),
    ("train", "--order"): (f"{TRAIN} --task ordinal --order b,a", r"b \(6\), a \(6\)(.|\n)*Quadratic kappa"),
    ("train", "--covariates"): (f"{TRAIN} --covariates months", "To the covariates, the slide adds"),
    ("train", "--subgroups"): (f"{TRAIN} --subgroups kind --subgroups site", "kind y, 6 patients(.|\n)*site h2"),
    ("train", "--specificity"): (f"{TRAIN} --target months --task regression --specificity 0.9", "needs two classes"),
    ("train", "--slide-column"): (f"{TRAIN} --slide-column kind", "row with no slide: 12"),
    ("train", "--case-column"): ("train --name m --labels more.csv --case-column site", "only 3 patients"),
    ("train", "--site-column"): (f"{TRAIN} --site-column kind", "Across 2 sites"),
    **{
        ("predict", option): (f"predict slides --labels labels.csv {option} absent", "'absent'")
        for option in ("--slide-column", "--case-column", "--site-column", "--subgroups")
    },
    ("compare", "--name"): ("train --model linear; compare abmil linear --name two", "comparisons/two/index.html"),
    ("export", "--to"): ("export abmil --to out", "Exported abmil to out"),
    ("train", "--model"): ("train --model mean --name abmil --folds 3", "'abmil' against 'mean'"),
    ("train", "--recipe"): ("train --recipe paper --folds 3", "'default' against 'paper'"),
    ("train", "--name"): ("train --name other --folds 2", "Model other in"),
    ("train", "--set"): ("train --name m --set mask_high=0.1", "--set mask_high does nothing"),
    ("train", "--folds"): ("train --name m --labels split.csv --folds 3", "--folds does not go with the split"),
    ("train", "--splits"): ("train --name m --splits wsipipe-out/models/abmil/splits.csv", "the 3 folds given in"),
    ("train", "--repeats"): ("train --name m --folds 2 --repeats 2", "mean of 4 folds"),
    ("train", "--seed"): ("train --folds 3 --set hidden=32 --set attention_width=16 --seed 4", r"seed \(0 against 4"),
    ("train", "--group-by"): ("train --name m --labels split.csv --group-by site", "puts site h0 on both sides"),
    ("train", "--pool-patients"): (
        "train --name m --labels more.csv --folds 3 --pool-patients",
        "Held out, 6 patients",
    ),
    ("train", "--features"): (
        "import bags --encoder hipt; train --name m --folds 2 --features hipt",
        "Features: CLAM-hipt",
    ),
    ("train", "--overwrite"): ("train --folds 2 --overwrite", "Model abmil in"),
    ("import", "--encoder"): ("import bags --encoder hipt", "features/CLAM-hipt-"),
    ("import", "--name"): ("import bags --name apart", "features/CLAM-apart-"),
    ("import", "--join"): ("import bags --no-join", r"For prediction only.*\(12\)"),
    ("status", "--all"): ("status --all", r"s11 +tiled +done"),
    ("remove", "--slide"): ("remove --slide s01 --slide s02", "2 slides: s01, s02"),
    ("remove", "--features"): ("remove --features test_resnet", "The feature set test"),
    ("remove", "--model"): ("remove --model abmil", "The model abmil"),
    ("remove", "--yes"): ("remove --model abmil --yes; predict slides", "has no model yet"),
    ("encoders", "--fetch"): ("encoders --fetch no_such_model", "neither listed"),
    ("predict", "--labels"): ("predict slides --labels labels.csv", "Nothing is left to evaluate"),
    ("heatmap", "--overlap"): (f"{IMPORTED} heatmap slides --workspace i --overlap 0", "--overlap needs new features"),
    ("heatmap", "--annotations"): (f"heatmap {ON_S01} --annotations roi", "annotated tumour on 1 slide"),
    ("explain", "--model"): ("explain --model other", "none named 'other'"),
    ("explain", "--slides"): ("explain --slides one", "holds none of the workspace's slides"),
    ("view", "--model"): ("view --model other", "none named 'other'"),
    ("view", "--slides"): ("view --slides one", "holds none of the workspace's slides"),
    ("view", "--port"): ("view --port 0", r"http://127.0.0.1:(?!8765)\d+/\?token="),
    ("view", "--host"): ("view --port 0 --host localhost", "http://localhost:"),
    ("demo", "--folder"): ("demo --folder . --workspace w", "labels.csv is not the demo's"),
    **{
        (command, option): effect
        for command in ("predict", "heatmap")
        for option, effect in {
            "--model": (f"{command} slides --model other", "none named 'other'"),
            "--weights": (f"{IMPORTED} {command} slides --workspace i --weights w.safetensors", "--weights needs new"),
            "--slide-mpp": (f"{command} one --weights w.safetensors --slide-mpp 0.5", "a new patient"),
            "--mpp-sheet": (f"{command} {ON_S01} --mpp-sheet mpp.csv", "s01~adjusted: .*held this patient out"),
            "--roi": (f"{command} {ON_S01} --roi roi", "s01~adjusted: .*held this patient out"),
            "--features": (f"import bags; {command} slides --features clam", "do not match the model"),
            "--manifest": (f"{command} --manifest manifest.csv --weights w.safetensors", "named: .*held this patient"),
            "--shard": (f"{command} slides --shard 0/2", "Slides: [1-9] done"),
        }.items()
    },
}
# These show in no summary. The tests that are named, or those below, look at what they do.
ELSEWHERE = {
    "--gpu": "cli/test_commands.py",
    "--workspace": "cli/test_commands.py",
    "--config": "commands/test_train.py",
    "--skip-missing": "commands/test_train.py",
    "--mixed-roi": "commands/test_cropping.py",
    "--picture-px": "commands/test_failures.py",
    **dict.fromkeys(("--threads", "--batch-size", "--compile", "--memory-gb", "--keep-ink", "--verbose"), ""),
}


@pytest.mark.parametrize(("command", "option"), EFFECTS)
def test_an_option_takes_effect_or_is_refused(inputs, monkeypatch, command, option):
    monkeypatch.setattr("waitress.server.BaseWSGIServer.run", lambda _: None)
    monkeypatch.setattr("waitress.server.MultiSocketServer.run", lambda _: None)
    lines, expected = EFFECTS[command, option]
    *_, last = (call(line) for line in lines.split(";"))
    assert re.search(expected, last.output), last.output


def test_no_option_is_left_untested():
    for name, command in main.commands.items():
        # `run` and `demo` hand their options to these three.
        owners = [name, *["tile", "extract", "train"] * (name in ("run", "demo"))]
        for flag in (option.opts[-1] for option in command.params if option.opts[-1].startswith("--")):
            assert flag in ELSEWHERE or any((owner, flag) in EFFECTS for owner in owners), (name, flag)


def test_options_for_the_machine_reach_the_work_through_run(inputs, monkeypatch):
    seen, tune, store = {}, engine.Engine.tune, folds.BagStore

    def noting_tune(self, sample, expected, count, compile_model):
        seen.update(compile=compile_model)
        tune(self, sample, expected, count, None)

    def noting_store(reader, budget_bytes, *others):
        seen.update(budget=budget_bytes, threads=torch.get_num_threads())
        return store(reader, budget_bytes, *others)

    monkeypatch.setattr(engine.Engine, "tune", noting_tune)
    monkeypatch.setattr(folds, "BagStore", noting_store)
    flags = "--threads 3 --batch-size 5 --compile --memory-gb 0.25 --keep-ink --roi roi --folds 2 --model mean"
    assert call(f"run slides --workspace w {EXTRACT.removeprefix('extract')} {flags}").exit_code == 0
    assert seen == {"compile": True, "budget": 250_000_000, "threads": 3}
    features = next(Path("w/features").glob("*/s01.h5"))
    assert b'"batch_size":5,"threads":3' in features.read_bytes()
    assert len(arrays(features)["coords"]) == len(arrays("w/heatmaps/mean/s01.h5")["coords"]) == 4


def test_keep_ink_keeps_the_patches_under_a_stroke(here):
    pixels = section(2200, 2800)
    pixels[900:1300] = (25, 22, 28)
    write_slide(here / "a.svs", pixels)
    counts = [len(arrays(wsipipe.tile("a.svs", keep_ink=keep).path / "a.h5")["coords"]) for keep in (False, True)]
    assert counts[0] + 20 < counts[1]


def test_verbose_shows_the_traceback(here):
    Path("a.ome.zarr").mkdir()
    Path("a.ome.zarr/zarr.json").write_text(
        json.dumps({"zarr_format": 3, "node_type": "group", "attributes": {"multiscales": [{"axes": [{}]}]}})
    )
    assert ["Traceback" in call(f"tile a.ome.zarr {flag}").output for flag in ("", "--verbose")] == [False, True]


def test_regions_for_a_cohort_slide_leave_its_training_features_alone(inputs):
    before = (inputs.features / "s01.h5").read_bytes()
    call(f"predict {ON_S01}")
    call(f"predict {ON_S01} --roi roi")
    whole, part = table(inputs.out / "predictions/abmil.csv").values()
    kept = arrays(inputs.features / "s01~adjusted.h5")["features"]
    assert (len(kept), (inputs.features / "s01.h5").read_bytes()) == (4, before)
    assert float(part["p_tumor"]) == pytest.approx(wsipipe.load_model().predict(kept, [int(whole["fold"])]).scores[1])


@pytest.mark.parametrize(
    "twice", ["--model mean --model max", "--set epochs=1 --set epochs=2", "--workspace a --workspace b"]
)
def test_two_values_for_one_option_are_refused(here, twice):
    assert call(f"train {twice}").exit_code == 2


def test_an_encoder_name_that_the_files_contradict_is_refused(here):
    Path("in").mkdir()
    with h5py.File("in/a.h5", "w") as file:
        file["feats"], file.attrs["extractor"] = np.ones((5, 8)), "uni"
    assert "these name uni" in call("import in --encoder conch").output


@pytest.mark.parametrize(
    ("config", "command", "expected"),
    [
        ("[tile]\nmpp = 0.25", "train", "differs in mpp"),
        ("[tile]\nmpp = 0.25", EXTRACT, "differs in mpp"),
        ("[extract]\nicc = true", "train", "differs in icc"),
        ("[extract]\nweights = 'labels.csv'", "train", "differs in weights"),
        ("[tile]\nmpp = 0.5\n[extract]\nbatch_size = 2", "train --name m --folds 2", "Model m in"),
        (
            "[train]\nfolds = 3\n[train.set]\nmask_high = 0.1",
            "train --name m --labels split.csv",
            "nothing here .2.: mask_high, folds",
        ),
    ],
)
def test_all_of_a_config_file_holds(inputs, config, command, expected):
    Path("wsipipe.toml").write_text(config)
    assert re.search(expected, call(command).output)


def test_a_stopped_extraction_is_shown_and_its_hint_resumes_it(inputs, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    call("tile slides --workspace w")
    with monkeypatch.context() as patched:
        patched.setattr(stream.Encoding, "run", stop)
        assert call(f"{EXTRACT} --precision float32 --workspace w").exit_code == 130
    call("extract --encoder mistyped --workspace w")
    status = call("status --workspace w").output
    assert re.findall("^Features (.*)-.*: (.*)", status, re.MULTILINE) == [("test-resnet-float32", "12 waiting")]
    hint = status.splitlines()[-1]
    assert hint == call("tile slides --workspace w").output.splitlines()[-1]
    assert (
        "12 done. Features of test_resnet in w/features/test-resnet-float32"
        in call(hint.removeprefix("Next: wsipipe")).output
    )


def test_a_hint_works_although_flags_overrode_the_config_file(inputs):
    Path("wsipipe.toml").write_text("[tile]\nsize = 128\n[extract]\nicc = true")
    hint = call("tile slides --size 192 --workspace w").output.splitlines()[-1].removeprefix("Next: wsipipe extract")
    hint = call(f"{EXTRACT} --no-icc {hint}").output.splitlines()[-1].removeprefix("Next: wsipipe")
    assert "Held out, 12 slides" in call(f"{hint} --folds 2").output
