"""How sure and how right the default and the linear model are with many classes, with their temperature and without.

    python -m tests.benchmarks.many_classes TASKS

TASKS is the folder that train_targets takes as --real. Its cancers are joined into three tasks.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas
from scipy.special import softmax

import wsipipe
from tests.benchmarks.common import row, start_table
from tests.benchmarks.train_cohorts import import_real

SHEETS = ("brca_subtype", "crc_msi", "lgg_idh", "lihc_grade", "ucec_subtype")


def tasks(folder):
    sheets = (pandas.read_csv(folder / f"{name}.csv", dtype=str).assign(cancer=name[:4]) for name in SHEETS)
    slides = pandas.concat(sheets).sample(frac=1, random_state=7)
    patients = slides.drop_duplicates("case_id")
    middling_sites = patients.site.value_counts().index[20:50]
    return {
        "The cancer": slides.assign(label=slides.cancer).groupby("label").head(60),
        "Its subtype or grade": slides.assign(label=slides.cancer + slides.label).groupby("label").head(120),
        "The hospital": patients.assign(label="site " + patients.site)[patients.site.isin(middling_sites)],
    }


def without_temperature(probabilities, model):
    calibrations = [model.card.results[fold].calibration for fold in model.predictions.fold]
    scales, biases = np.array([[one.scale] for one in calibrations]), np.array([one.bias for one in calibrations])
    return softmax((np.log(probabilities + 1e-300) - biases) / scales + biases, 1)


def figures(model):
    labels = model.predictions.label.map(list(model.classes).index).to_numpy()
    given = model.predictions[[f"p_{name}" for name in model.classes]].to_numpy()
    both = given, without_temperature(given, model)
    confidence = [one.max(1).mean() for one in both]
    log_loss = [-np.log(one[np.arange(len(labels)), labels]).mean() for one in both]
    return [f"{(given.argmax(1) == labels).mean():.2f}", *(f"{a:.2f} ({b:.2f})" for a, b in (confidence, log_loss))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", type=Path)
    folder = parser.parse_args().tasks
    start_table("Task", "Classes", "Slides", "Model", "Accuracy", "Confidence (without)", "Log loss (without)")
    with tempfile.TemporaryDirectory() as scratch:
        study = {"workspace": import_real(folder, scratch), "labels": Path(scratch, "labels.csv")}
        for number, (title, slides) in enumerate(tasks(folder).items()):
            slides[["slide_id", "case_id", "label"]].to_csv(study["labels"], index=False)
            for kind in ("abmil", "linear"):
                options = {"model": kind, "name": f"{kind}-{number}", "group_by": "patient", "seed": 102, "threads": 1}
                model = wsipipe.train(**study, **options).model
                row(title, str(len(model.classes)), str(len(slides)), kind, *figures(model))


if __name__ == "__main__":
    main()
