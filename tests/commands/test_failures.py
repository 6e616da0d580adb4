"""A slide that cannot be read costs only itself, only for now, and nothing that was finished."""

import errno
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import wsipipe
from tests.conftest import QUICK_TRAINING
from tests.made_slides import GENERIC, JPEG_2000, section, write_slide
from tests.outputs import table
from wsipipe import WsipipeError
from wsipipe.slides.formats.tiff_file import TiffImage
from wsipipe.slides.slide import Slide
from wsipipe.steps.inference import drawing


def on_reading(monkeypatch, name, action):
    read_bytes = TiffImage.read_bytes

    def read(image, *extent):
        if image.path.stem == name:
            action()
        return read_bytes(image, *extent)

    monkeypatch.setattr(TiffImage, "read_bytes", read)


def fail_to_read():
    raise OSError(errno.EIO, "Input/output error")


@pytest.mark.parametrize("command", ["tile", "extract"])
def test_a_read_that_hangs_fails_only_its_slide(here, encoder, monkeypatch, command):
    for seed, name in enumerate("abc"):
        write_slide(here / f"s/{name}.svs", section(seed=seed))
    steps = {"tile": lambda: wsipipe.tile("s", threads=1), "extract": lambda: wsipipe.extract(**encoder, threads=1)}
    if command == "extract":
        steps["tile"]()
    monkeypatch.setenv("WSIPIPE_READ_TIMEOUT_S", "2")
    on_reading(monkeypatch, "b", (mount_is_back := threading.Event()).wait)
    outcome = steps[command]()
    mount_is_back.set()
    assert (outcome.done, "gave no data for 2 s" in outcome.failed["b"]) == (["a", "c"], True)
    assert steps[command]().done == ["b"]


def test_a_pipe_is_refused_at_once(here):
    write_slide(here / "s/a.svs", section())
    for name in ("b.svs", "c.dcm", "d.h5"):
        os.mkfifo(here / "s" / name)
    failed = wsipipe.tile("s").failed | wsipipe.import_features("s").failed
    assert {name: "not an ordinary file" in reason for name, reason in failed.items()} == dict.fromkeys("bcd", True)


def test_sigterm_ends_a_run_whose_threads_are_stuck(here):
    for name in "ab":
        write_slide(here / f"s/{name}.svs", section())
    script = (
        "import os, time; from wsipipe.cli import main, stopping; from wsipipe.steps.patches import segmentation\n"
        "stopping._GRACE_S = 0.2\n"
        "segmentation.find_tissue = lambda *_, **__: (os.write(1, b'stuck'), time.sleep(600))\n"
        "main.main(['tile', 's', '--threads', '2'])"
    )
    job = subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        job.stdout.read(5)
        job.send_signal(signal.SIGTERM)
        assert (b"Stopped" in job.communicate(timeout=60)[1], job.returncode) == (True, 143)
    finally:
        job.kill()


@pytest.mark.parametrize("style", [GENERIC, JPEG_2000])
@pytest.mark.parametrize("change", ["cut", "rewritten"])
def test_a_slide_that_changes_during_extraction_fails(here, encoder, monkeypatch, style, change):
    whole = (path := write_slide(here / "a.tif", section(), style)).read_bytes()
    wsipipe.tile(path)
    plan_patches = Slide.plan_patches

    def change_after_planning(*arguments):
        tasks = plan_patches(*arguments)
        path.write_bytes(whole[: len(whole) // 3] if change == "cut" else whole[:-9] + bytes(9))
        return tasks

    with monkeypatch.context() as patched:
        patched.setattr(Slide, "plan_patches", change_after_planning)
        outcome = wsipipe.extract(**encoder)
    assert ("changed while it was being read" in outcome.failed["a"], list(outcome.path.glob("*.h5"))) == (True, [])
    path.write_bytes(whole)
    assert wsipipe.extract(**encoder).done == ["a"]


@pytest.mark.parametrize("command", ["tile", "extract"])
def test_a_passing_read_error_never_shrinks_the_cohort(study, encoder, monkeypatch, command):
    write_slide(study.slides / "s03.svs", section(seed=33))
    with monkeypatch.context() as patched:
        on_reading(patched, "s03", fail_to_read)
        assert list((wsipipe.tile("slides") if command == "tile" else wsipipe.extract(**encoder)).failed) == ["s03"]
    with pytest.raises(WsipipeError, match=r"s03 \(.*Input/output error.*--skip-missing"):
        wsipipe.train(**QUICK_TRAINING)
    assert wsipipe.extract(**encoder).done == ["s03"]


def test_a_damaged_record_never_shrinks_the_cohort(study):
    os.truncate(study.out / "slides/s03.json", 20)
    with pytest.raises(WsipipeError, match=r"s03 \(its record in the workspace is damaged"):
        wsipipe.train(**QUICK_TRAINING)
    wsipipe.tile("slides")
    assert len(wsipipe.train(**QUICK_TRAINING).reused) == 12


def test_a_folder_that_cannot_be_listed_is_a_failure(here, monkeypatch):
    for name in ("s/a.svs", "s/more/b.svs"):
        write_slide(here / name, section())
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: fail_to_read() if str(path).endswith("more") else scandir(path))
    assert list(wsipipe.tile("s").failed) == [str(here / "s/more")]


def test_a_failure_deletes_no_finished_result(study, monkeypatch):
    before = table(wsipipe.predict("slides").path)
    picture = (wsipipe.heatmap("slides/s01.svs", picture_px=400).path / "s01.png").read_bytes()
    Path("other").mkdir()
    Path("other/s01.svs").symlink_to("nowhere")
    whole = (study.slides / "s00.svs").read_bytes()
    os.truncate(study.slides / "s00.svs", 5000)
    for slides, failed in (("other", ["s01"]), ("slides", ["s00"])):
        outcome = wsipipe.predict(slides)
        assert (list(outcome.failed), table(outcome.path)) == (failed, before)
    assert "is truncated" in (wsipipe.tile("slides").path / "index.html").read_text()
    (study.slides / "s00.svs").write_bytes(whole)
    assert len(wsipipe.train(**QUICK_TRAINING).reused) == 12
    with monkeypatch.context() as patched:
        patched.delattr(drawing, "write_ome_zarr")
        assert list(wsipipe.heatmap("slides/s01.svs", picture_px=500).failed) == ["s01"]
    assert wsipipe.heatmap("slides/s01.svs", picture_px=400).reused == ["s01"]
    assert (study.out / "heatmaps/abmil/s01.png").read_bytes() == picture


def test_any_file_name_goes_through_every_command_in_an_ascii_locale(study, encoder):
    renamed = {"s00": b"M" * 251, "s01": ("é" * 125).encode(), "s03": "腫瘍".encode(), "s04": b"latin-\xe9"}
    sheet = Path("labels.csv").read_text().replace("label", "größe")
    for old, new in renamed.items():
        (study.slides / f"{old}.svs").rename(study.slides / os.fsdecode(new + b".svs"))
        sheet = sheet.replace(old, new.decode(errors="backslashreplace")) if old != "s04" else sheet
    Path("étiquettes.csv").write_text(sheet, "utf-8")
    steps = [
        ["tile", "slides", "--export-patches"],
        ["extract", "--encoder", encoder["encoder"], "--weights", str(encoder["weights"])],
        ["train", "--labels", "étiquettes.csv", "--target", "größe", "--folds", "2", "--name", "modèle"],
        ["predict", "slides", "--labels", "étiquettes.csv", "--model", "modèle"],
        ["heatmap", "slides", "--picture-px", "400"],
        ["status", "--all"],
    ]
    script = (
        "import sys; from wsipipe.cli.main import main\n"
        "for step in ' '.join(sys.argv[1:]).split(' ; '):\n"
        "    try: main([*step.split(), '--workspace', 'ascii'])\n"
        "    except SystemExit as end: assert not end.code, step"
    )
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = subprocess.run(
        [sys.executable, "-c", script, " ; ".join(map(" ".join, steps))], env=os.environ | locale, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    assert {"M" * 251, "é" * 125, "腫瘍"} < table("ascii/models/modèle/predictions.csv").keys()
    assert b"12 heatmaps, 12 predictions" in done.stdout
    assert len(wsipipe.extract(**encoder, workspace="ascii").reused) == 12


def test_tissue_that_no_patch_fits_is_not_called_no_tissue(here):
    write_slide(here / "a.svs", section())
    outcome = wsipipe.tile("a.svs", size=4096)
    assert "no patch of 2048 µm fits" in outcome.failed["a"]
    assert "no tissue" not in (outcome.path / "index.html").read_text()
