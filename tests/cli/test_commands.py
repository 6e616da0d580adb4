import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import wsipipe
from tests.made_slides import section, write_slide
from tests.outputs import arrays, table
from wsipipe.cli.main import main

COMMAND = [sys.executable, "-m", "wsipipe"]
CALL = """
import sys
from wsipipe.cli.main import main
def call(arguments):
    try:
        main(arguments)
    except SystemExit as end:
        assert not end.code
"""


def call(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def flags(encoder):
    return ["--encoder", encoder["encoder"], "--weights", str(encoder["weights"])]


def test_exit_statuses(here):
    write_slide(here / "s/a.svs", section())
    assert call("extract").exit_code == call("tile", "nowhere").exit_code == 1
    assert call("tile", "s", "--size", "0").exit_code == call("tile", "s", "--shard", "2/2").exit_code == 2
    assert call("tile", "s", "--shard", "0/99").exit_code == 0
    done = call("tile", "s")
    assert (done.exit_code, done.stdout.splitlines()[-1]) == (0, "Next: wsipipe extract")
    (here / "s/b.svs").touch()
    partly = call("tile", "s")
    assert (partly.exit_code, "Failed: b: " in partly.stderr, "\x1b" in partly.output) == (3, True, False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("command", ["extract", "train", "heatmap slides", "predict slides", "run slides"])
def test_gpu_without_a_gpu_is_an_error(study, command):
    result = call(*command.split(), "--gpu")
    assert (result.exit_code, "sees no GPU" in result.stderr) == (1, True)


def test_settings_come_from_defaults_then_the_file_then_flags(here, monkeypatch):
    write_slide(here / "a.svs", section())
    monkeypatch.setenv("WSIPIPE_WORKSPACE", "work")
    Path("wsipipe.toml").write_text("[tile]\nsize = 128\nmin-tissue = 0.5\n")
    assert "work/tiles/128px" in call("tile", "a.svs").stdout
    assert "work/tiles/192px" in call("tile", "a.svs", "--size", "192").stdout
    Path("wsipipe.toml").write_text("[train]\nfold = 3\n")
    refused = call("tile", "a.svs")
    assert (refused.exit_code, "'fold' in [train] of wsipipe.toml. Use one of: folds" in refused.stderr) == (2, True)


def test_help_tile_status_and_idle_reruns_do_not_import_torch(study, encoder):
    write_slide(study.slides / "s00.svs", section(seed=99))
    script = f"{CALL}call(sys.argv[1:])\nassert not {{'torch', 'pandas'}} & sys.modules.keys()"
    for arguments in (
        ["--help"],
        ["--version"],
        ["status"],
        ["encoders"],
        ["extract", *flags(encoder), "--shard", "0/99"],
        ["tile", "slides"],
    ):
        assert subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True).returncode == 0, (
            arguments
        )


def test_the_api_prints_nothing(study, capfd):
    wsipipe.heatmap(study.slides / "s00.svs", picture_px=400)
    wsipipe.status(every_slide=True)
    assert capfd.readouterr() == ("", "")


def test_run_checks_the_sheet_before_it_extracts(here):
    write_slide(here / "s/a.svs", section())
    Path("labels.csv").write_text("slide_id,diagnosis\na,x\n")
    result = call("run", "s")
    assert (result.exit_code, "labels.csv" in result.stderr, Path("wsipipe-out/features").exists()) == (1, True, False)


def test_shards_that_run_at_once_give_what_one_run_gives(study, encoder):
    model = ["--model", str(study.out / "models/abmil"), "--weights", str(encoder["weights"])]
    steps = [
        ["tile", "slides"],
        ["extract", *flags(encoder)],
        ["predict", "slides", *model],
        ["heatmap", "slides", *model, "--picture-px", "400"],
    ]
    script = f"{CALL}for step in {steps}: call(step + sys.argv[1:])"
    jobs = [
        subprocess.Popen([sys.executable, "-c", script, "--workspace", "shared", "--shard", f"{i}/2"]) for i in range(2)
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    whole = table(wsipipe.predict("slides").path)
    sharded = table("shared/predictions/abmil.csv")
    assert {name: float(row["p_tumor"]) for name, row in sharded.items()} == pytest.approx(
        {name: float(row["p_tumor"]) for name, row in whole.items()}, abs=1e-3
    )
    for path in study.features.glob("*.h5"):
        np.testing.assert_array_equal(
            arrays(Path("shared/features", study.features.name, path.name))["features"], arrays(path)["features"]
        )
    assert len(list(Path("shared/heatmaps/abmil").glob("*.png"))) == 12
    assert "12 tiled" in next(Path("shared/tiles").glob("*/index.html")).read_text()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_job_resumes(study, encoder, stop):
    wsipipe.tile("slides", overlap=0.8, workspace="long")
    arguments = ["extract", *flags(encoder), "--workspace", "long", "--threads", "1"]
    job = subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True)
    while job.poll() is None and not list(Path("long").glob("features/*/*.h5")):
        time.sleep(0.01)
    job.send_signal(stop)
    message = job.communicate()[1]
    if stop == signal.SIGTERM:
        assert (job.returncode, "run the same command to resume" in message) == (143, True)
        assert not list(Path("long").rglob("*.tmp"))
    finished = sorted(path.stem for path in Path("long").glob("features/*/*.h5"))
    resumed = wsipipe.extract(**encoder, workspace="long")
    assert (resumed.reused, len(resumed.done)) == (finished, 12 - len(finished))
    assert resumed.done
