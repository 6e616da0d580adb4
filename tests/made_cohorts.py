"""Small made cohorts and predictions."""

import numpy as np

from wsipipe.results import Cohort, HeldOut, LabelledBag, Target

BINARY = Target(classes=("normal", "tumor"))
REGRESSION = Target("regression", "age")
SURVIVAL = Target("survival", "months", event="dead")


def make_cohort(values, target=BINARY, *, patients=None, sites=None, events=None, splits=None):
    patients = range(len(values)) if patients is None else patients
    bags = tuple(
        LabelledBag(
            name=f"s{index}",
            slide_ids=(f"s{index}",),
            fingerprints=(f"f{index}",),
            case_id=f"p{patient}",
            value=float(values[index]),
            event=events is not None and bool(events[index]),
            site=None if sites is None else str(sites[index]),
            split=None if splits is None else splits[index],
            group=int(patient),
        )
        for index, patient in enumerate(patients)
    )
    return Cohort("labels.csv", target, bags)


def hold_out(cohort, scores, repeat=0, folds=None):
    """Scores for every bag, from one model or from `folds`. For two classes, give the probability of the second."""
    scores, classes = np.asarray(scores, dtype=float), len(cohort.target.classes)
    if scores.ndim == 1:
        scores = np.c_[1 - scores, scores] if classes else scores[:, None]
    shares = (1 / classes,) * classes if classes else ()
    names, folds = np.array([bag.name for bag in cohort.bags]), np.zeros(len(scores)) if folds is None else folds
    return [
        HeldOut(names[folds == fold].tolist(), scores[folds == fold].tolist(), shares, repeat, int(fold))
        for fold in np.unique(folds)
    ]
