"""Stores a tiny study, as the installed wsipipe writes it, for later versions to open.

    python -m tests.releases.store tests/releases/format-N.tar.xz

Run it once for each released format, on that release's commit. The slides are made, and the weights are drawn.
"""

import os
import shutil
import sys
import tarfile
from pathlib import Path

import h5py
import numpy as np
import safetensors.numpy
import shapely
import timm

import wsipipe
from tests.made_slides import APERIO, GENERIC, section, write_slide
from tests.outputs import arrays
from wsipipe.viewer.browser import Browser
from wsipipe.viewer.review import Draft

FOLDER = Path("/tmp/study")  # the workspace records it, so it should say nothing of its maker
TILING = {"slide_mpp": 0.5, "mpp_sheet": "mpp.csv", "roi": "regions"}
_QUICK = {"folds": 2, "set": {"hidden": 16, "attention_width": 8}, "threads": 1}
MODELS = {
    "abmil": _QUICK,
    "mhim": _QUICK | {"model": "mhim"},
    "survival": _QUICK | {"time": "months", "event": "dead"},
    "unbalanced": _QUICK | {"set": _QUICK["set"] | {"balance_classes": False}},
}
# Format 1 had neither covariates nor grades.
MODELS_SINCE_FORMAT_2 = {
    "abmil": _QUICK,
    "mhim": _QUICK | {"model": "mhim"},
    "survival": _QUICK | {"time": "months", "event": "dead"},
    "clinical": _QUICK | {"covariates": ["age", "ER"], "specificity": 0.75},
    "grade": _QUICK | {"target": "grade", "task": "ordinal", "order": "low,middle,high"},
    "pooled": {"model": "linear", "folds": 2, "pool_patients": True},
}
SLIDES = 14


def write_weights(path):
    """The same bytes under any version of torch, since NumPy's legacy generator is frozen."""
    rng, state = np.random.RandomState(0), {}
    for name, tensor in sorted(timm.create_model("test_resnet").state_dict().items()):
        if tensor.ndim > 1:
            state[name] = (rng.standard_normal(tensor.shape) / np.sqrt(tensor[0].numel())).astype(np.float32)
        elif tensor.ndim:
            state[name] = np.full(tensor.shape, name.endswith(("weight", "running_var")), np.float32)
    safetensors.numpy.save_file(state, path)
    return {"encoder": "test_resnet", "weights": path}


def _draw(path, number, style=APERIO, mpp=0.5):
    lesion = (256, 256, 256) if number % 2 else None
    write_slide(Path(path), section(900, 1000, number, lesion, margin=240), style, mpp)


def _write_inputs():
    rows = ["slide_id,case_id,label,months,dead,grade,age,ER"]
    for number in range(SLIDES):
        style, suffix = (GENERIC, "tif") if number % 2 else (APERIO, "svs")
        _draw(f"slides/s{number}.{suffix}", number, style, None if number == 2 else 0.5)
        patient = number % 12  # two patients have two slides
        label, grade = ("normal", "tumor")[patient % 2], ("low", "middle", "high")[patient % 3]
        age, receptor = "" if patient == 5 else 40 + 3 * patient, ("neg", "pos")[patient % 4 > 1]
        rows.append(f"s{number},p{patient},{label},{30 - 20 * (patient % 2) + patient},1,{grade},{age},{receptor}")
    Path("labels.csv").write_text("\n".join(rows))
    Path("mpp.csv").write_text("slide_id,mpp\ns4,0.46")
    Path("regions").mkdir()
    Path("regions/s6.geojson").write_text(shapely.to_geojson(shapely.box(256, 256, 768, 512)))
    for number, name in enumerate(("relative", "stranger"), 21):
        _draw(f"outside/{name}.tif", number, GENERIC)
    Path("outside.csv").write_text("slide_id,case_id,label,age,ER\nrelative,p3,tumor,49,pos\nstranger,q1,normal,,neg")


def _run_study(weights):
    wsipipe.tile("slides", **TILING)
    features = wsipipe.extract(**weights).path
    for name, options in MODELS_SINCE_FORMAT_2.items():
        wsipipe.train(name=name, **options)
        wsipipe.predict("slides", model=name)
    for name in ("abmil", "clinical"):
        wsipipe.predict("outside", model=name, labels="outside.csv", weights=weights["weights"])
    wsipipe.heatmap("slides/s1.tif", model="abmil", picture_px=400)
    wsipipe.explain(model="abmil")
    browser = Browser(wsipipe.Workspace(), wsipipe.load_model("abmil"))
    browser.mark(Draft("0" * 32, "s1", "agreed", "A made note", []))
    wsipipe.export("clinical", to="release")

    Path("clam").mkdir()
    for path in features.glob("s[0-9]*.h5"):
        with h5py.File(Path("clam", path.name), "w") as file:
            file.update({name: arrays(path)[name] for name in ("features", "coords")})
    wsipipe.import_features("clam", workspace="imported")
    wsipipe.train(workspace="imported", **MODELS["abmil"])
    wsipipe.predict(workspace="imported")


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    archive = Path(sys.argv[1]).absolute()
    FOLDER.mkdir()
    os.chdir(FOLDER)
    _write_inputs()
    _run_study(write_weights("weights.safetensors"))
    Path("weights.safetensors").unlink()
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(".", filter=_anonymous)
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    main()
