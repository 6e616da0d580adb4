"""Slide embeddings: the model that they get by default, beside the alternatives on the same folds.

It also says how often `import` takes two hospitals for two encoders, and two encoders for one.

    python -m tests.benchmarks.embeddings HANCOCK TASKS

HANCOCK holds embeddings.npz and clinical.csv. TASKS holds bags-*.npz, whose slides are averaged here, and their sheets.
"""

import argparse
import itertools
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import wsipipe
from wsipipe.cohort.ids import tcga_site
from wsipipe.steps.features.encoder_match import are_of_another_encoder, sample_patches

SEEDS = (0, 1, 2)
HANCOCK_TARGETS = ("recurrence", "survival_status", "sex")
TCGA_TASKS = ("brca_subtype", "brca_tp53", "crc_msi", "lgg_idh", "ucec_subtype")


def read_bags(folder):
    bags = {}
    for path in sorted(folder.glob("bags-*.npz")):
        with np.load(path) as file:
            table, slide_ids = pandas.DataFrame(file["features"].astype(np.float32)), file["slide_id"]
            bags |= {str(slide_ids[number]): rows.to_numpy() for number, rows in table.groupby(file["bag"])}
    return bags


def encoder_check(bags, pair_count=2000):
    """How often two hospitals are taken for two encoders: as they are, and with one's features shuffled."""
    rng, by_site = np.random.default_rng(2), defaultdict(list)
    for slide_id, features in bags.items():
        by_site[tcga_site(slide_id)].append(np.atleast_2d(features))
    samples = [sample_patches(own, np.asarray) for own in by_site.values()]
    samples = [sample for sample in samples if len(sample) >= 4 and sum(map(len, sample)) >= 32]
    pairs = list(itertools.permutations(samples, 2))
    refused = []
    for known, new in (pairs[number] for number in rng.permutation(len(pairs))[:pair_count]):
        order = rng.permutation(new[0].shape[1])
        refused.append([are_of_another_encoder(known, one) for one in (new, [bag[:, order] for bag in new])])
    return "{} pairs: {:.2%} as they are, {:.1%} shuffled".format(len(refused), *np.mean(refused, 0))


def tuned_logistic_auc(model, bags):
    """scikit-learn's logistic regression, with its penalty chosen within each fold's training slides."""
    table, aucs = model.predictions, []
    features, labels = np.vstack([bags[name].features for name in table.slide_id]), table.label == model.classes[1]
    for is_tested in (table.fold == fold for fold in table.fold.unique()):
        search = LogisticRegressionCV(Cs=np.logspace(-4, 1, 6), cv=3, scoring="neg_log_loss", max_iter=2000)
        fitted = make_pipeline(StandardScaler(), search).fit(features[~is_tested].astype(float), labels[~is_tested])
        aucs.append(roc_auc_score(labels[is_tested], fitted.decision_function(features[is_tested])))
    return np.mean(aucs)


def measure(workspace, **options):
    """The mean AUC over SEEDS of the default model, of ABMIL, and of tuned logistic regression."""
    aucs, options = [], options | {"workspace": workspace, "group_by": "patient", "overwrite": True, "threads": 1}
    for seed in SEEDS:
        default, abmil = (wsipipe.train(**options, **model, seed=seed).model for model in ({}, {"model": "abmil"}))
        own = [model.metrics.value["slide"]["auc"] for model in (default, abmil)]
        aucs.append([*own, tuned_logistic_auc(default, wsipipe.open_features(workspace=workspace))])
    return " | ".join(f"{auc:.3f}" for auc in np.mean(aucs, 0))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hancock", type=Path)
    parser.add_argument("tasks", type=Path)
    args = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    bags = read_bags(args.tasks)
    means = {slide_id: features.mean(0) for slide_id, features in bags.items()}
    print(f"Refused, of patch features, {encoder_check(bags)}; of embeddings, {encoder_check(means)}\n", flush=True)
    print("| Task | Default | abmil | Tuned logistic regression |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as hancock, tempfile.TemporaryDirectory() as tcga:
        wsipipe.import_features(args.hancock / "embeddings.npz", workspace=hancock)
        for target in HANCOCK_TARGETS:
            print(f"| HANCOCK, {target} | {measure(hancock, labels=args.hancock / 'clinical.csv', target=target)} |")
        wsipipe.import_features(means, workspace=tcga)
        for task in TCGA_TASKS:
            print(f"| {task} | {measure(tcga, labels=args.tasks / f'{task}.csv')} |", flush=True)


if __name__ == "__main__":
    main()
