import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.outputs import table
from wsipipe.commands.demo import draw_cohort

PIPELINES = Path(__file__).parents[1] / "pipelines"


def test_the_local_profile_runs_the_demo_cohort_and_picks_up_new_slides(here, encoder, monkeypatch):
    pytest.importorskip("snakemake", reason="needs the snakemake extra")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("XDG_CACHE_HOME", str(here / "cache"))
    draw_cohort(Path("my study"))
    Path("my study/slides/synthetic-23.tif").rename("later.tif")
    Path("my study/slides/corrupt.svs").write_text("half a download")
    weights = f'weights = "{encoder["weights"]}"'
    Path("wsipipe.toml").write_text(
        f'[extract]\nencoder = "test_resnet"\n{weights}\n[train]\nfolds = 2\n[heatmap]\npicture_px = 400\n'
    )

    def snakemake():
        workflow = ["--snakefile", PIPELINES / "Snakefile", "--profile", PIPELINES / "profiles/local"]
        config = ["--config", "slides=my study/slides", "labels=my study/labels.csv", "shards=2"]
        result = subprocess.run(["snakemake", *workflow, *config], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stderr

    assert snakemake().count("localrule tile:") == 2
    assert "Failed: corrupt" in "".join(path.read_text() for path in Path("wsipipe-out/receipts").glob("tile-*.txt"))
    written = {path: path.stat().st_mtime_ns for path in Path("wsipipe-out/features").glob("*/*.h5")}
    assert len(written) == len(list(Path("wsipipe-out/heatmaps/abmil").glob("*.png"))) == 23
    assert "Nothing to be done" in snakemake()
    shutil.move("later.tif", "my study/slides/synthetic-23.tif")
    assert snakemake().count("localrule extract:") == 1
    assert len(table("wsipipe-out/models/abmil/predictions.csv")) == 24
    assert written == {path: path.stat().st_mtime_ns for path in written}
