import runpy
import shutil
from pathlib import Path

import pytest

import wsipipe

write_cohort = runpy.run_path(str(Path(__file__).parents[2] / "examples/made_study.py"))["write_cohort"]


@pytest.fixture(scope="session")
def imported_study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clinical")
    write_cohort(folder, 90)
    write_cohort(folder / "outside", 24, "X", seed=1)
    (folder / "clinical.csv").rename(folder / "labels.csv")
    wsipipe.import_features(folder / "features", workspace=folder / "wsipipe-out")
    wsipipe.import_features(folder / "outside/features", workspace=folder / "wsipipe-out", name="outside")
    return folder


@pytest.fixture
def clinical(imported_study, here):
    """The working directory holds the made study's labels.csv and outside/, and a workspace of their features.

    It gives a function that trains a quick model on them.
    """
    shutil.copytree(imported_study, here, dirs_exist_ok=True)

    def train(**options):
        return wsipipe.train(**{"model": "linear", "folds": 3, "features": "CLAM", "name": "m"} | options)

    return train
