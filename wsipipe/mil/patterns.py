"""A cohort's tissue patterns: clusters of patches, which are finest where a model looks."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wsipipe.hardware import has_bfloat16
from wsipipe.mil.layers import project
from wsipipe.mil.networks.reducer import Reducer
from wsipipe.mil.options import InputOptions
from wsipipe.mil.seeding import seeded
from wsipipe.results import Maps

_COMPONENTS, _MOST_CLUSTERS, _MOST_PATTERNS = 128, 128, 24
_LEAST_PATCHES_A_CLUSTER, _LEAST_CLUSTERS_A_PATTERN = 6, 2
_ROUNDS, _TRIES_FOR_A_SEED = 15, 6
_EXTREME_SHARE = 0.02
# With more, a lesion is joined to the highest-scoring patches of its tissue of origin, and with less to all of them.
_EVIDENCE_IN_CLUSTERING, _EVIDENCE_IN_JOINING = 0.15, 0.7
_SHRINKAGE = 0.1  # of the clusters' shape towards a ball


class Sample(NamedTuple):
    """Patches to find patterns in. Some are there several times, and so weigh more."""

    features: np.ndarray  # [n, D]
    is_uniform: np.ndarray  # [n]: drawn without regard to the model
    evidence: np.ndarray  # [n, outputs], NaN where no fold held the slide out


def draw_rows(size: int, count: int, maps: Maps | None, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Rows of a bag, and which are uniform. A quarter follow the attention, and a quarter have extreme evidence."""
    rows = [rng.choice(size, min(size, max(1, count // 2)), replace=False)]
    if maps is not None:
        quarter = max(1, len(rows[0]) // 2)
        rows.append(rng.choice(size, quarter, p=maps.attention_shares()))
        order, tail = maps.evidence.argsort(0), max(1, int(_EXTREME_SHARE * size))
        rows.append(rng.choice(np.concatenate([order[:tail], order[-tail:]]).ravel(), quarter))
    drawn = np.concatenate(rows)
    return drawn, np.arange(len(drawn)) < len(rows[0])


class Patterns(NamedTuple):
    """Gives any patch its pattern, from its features alone."""

    mean: Tensor  # [D]
    axes: Tensor  # [D, width]: along these, a cluster is about as wide one way as another
    centres: Tensor  # [clusters, width]
    log_shares: Tensor  # [clusters], of the tissue
    of_cluster: Tensor  # [clusters]: the pattern that each belongs to

    def place(self, features: Tensor) -> Tensor:
        """float32 [N, width], of stored features [N, D]."""
        dtype = torch.bfloat16 if has_bfloat16(features.device) else torch.float32
        return project(features, self.mean, self.axes.to(dtype)).float()

    def clusters(self, places: Tensor) -> Tensor:
        """[N]: the likeliest."""
        return torch.addmm(self.log_shares - self.centres.square().sum(1) / 2, places, self.centres.T).argmax(1)

    def assign(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each patch's pattern [N], and its place [N, width]."""
        places = self.place(features)
        return self.of_cluster[self.clusters(places)], places


def find_patterns(sample: Sample, device: torch.device) -> Patterns:
    """Many small clusters, which are then joined where they are alike in both looks and evidence.

    By looks alone, a small lesion would be joined to the tissue that it arises from.
    """
    features = torch.from_numpy(sample.features).to(device)
    reducer = Reducer(InputOptions(components=_COMPONENTS), features.shape[1]).to(device)
    with seeded(0, device):
        reducer.fit(features)
    assert reducer.axes is not None
    drawn = reducer(features).cpu().numpy()
    _, distinct, of_drawn = np.unique(drawn.sum(1, float).round(6), return_index=True, return_inverse=True)
    looks, evidence = drawn[distinct], _on_the_scale_of(drawn, sample.evidence[distinct])
    clusters = _cluster(np.hstack([looks, _EVIDENCE_IN_CLUSTERING * np.nan_to_num(evidence)]), of_drawn)
    centres = _means(looks, clusters, clusters.max() + 1)
    whitening = _whitening(looks - centres[clusters])
    # A rare cluster must not take in the fringe of a common one.
    log_shares = np.log(np.bincount(clusters[of_drawn[sample.is_uniform]], minlength=len(centres)) + 0.5)

    def tensor(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(device, torch.float32)

    axes = (reducer.scale[:, None] * reducer.axes) @ tensor(whitening)
    unjoined = Patterns(reducer.mean, axes, tensor(centres @ whitening), tensor(log_shares), torch.empty(0))
    # Looks alone do not give every cluster its patches back.
    assigned = unjoined.clusters(tensor(looks @ whitening)).cpu().numpy()
    sizes, is_known = np.bincount(assigned, minlength=len(centres)), ~np.isnan(evidence[:, 0])
    kept = sizes >= min(_LEAST_PATCHES_A_CLUSTER, sizes.max())
    mean_evidence = _means(evidence[is_known], assigned[is_known], len(centres))
    profiles = np.hstack([centres, _EVIDENCE_IN_JOINING * mean_evidence])
    of_cluster = torch.from_numpy(_join(profiles[kept])).to(device)
    return Patterns(reducer.mean, axes, tensor(centres[kept] @ whitening), tensor(log_shares[kept]), of_cluster)


def _on_the_scale_of(looks: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    """The evidence [n, outputs], so that it varies as much as all the components together."""
    standardised = (evidence - np.nanmean(evidence, 0)) / np.nanstd(evidence, 0).clip(1e-12)
    return (standardised * np.sqrt(looks.shape[1] / evidence.shape[1])).astype(np.float32)


def _cluster(points: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """Each point's cluster, by k-means on the `drawn` ones, among which some repeat."""
    from scipy.cluster.vq import kmeans2, vq  # scikit-learn's takes a second to import, of the command's five

    count = int(np.clip(len(points) // _LEAST_PATCHES_A_CLUSTER, 1, _MOST_CLUSTERS))
    with warnings.catch_warnings(action="ignore"):  # of an empty cluster, which is dropped
        centres, _ = kmeans2(points[drawn], _spread_seeds(points[drawn], count), _ROUNDS, minit="matrix")
    return _without_small(vq(points, centres)[0], points)


def _spread_seeds(points: np.ndarray, count: int) -> np.ndarray:
    """Greedy k-means++: of a few points drawn far from the seeds so far, the best. SciPy's seeding takes 3.5 s."""
    rng, squares = np.random.default_rng(0), np.square(points).sum(1)

    def square_distances(rows: np.ndarray) -> np.ndarray:
        return (squares[rows, None] + squares - 2 * points[rows] @ points.T).clip(1e-9)

    seeds = [rng.integers(len(points))]
    nearest = square_distances(np.array(seeds))[0]
    while len(seeds) < count:
        tried = rng.choice(len(points), _TRIES_FOR_A_SEED, p=nearest / nearest.sum())
        with_each = np.minimum(nearest, square_distances(tried))
        best = with_each.sum(1).argmin()
        seeds.append(tried[best])
        nearest = with_each[best]
    return points[seeds]


def _without_small(clusters: np.ndarray, points: np.ndarray) -> np.ndarray:
    """A few odd patches are no pattern. The smallest cluster joins the nearest, until all are large enough."""
    while True:
        _, clusters, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
        if len(sizes) == 1 or sizes.min() >= _LEAST_PATCHES_A_CLUSTER:
            return clusters
        centres, smallest = _means(points, clusters, len(sizes)), sizes.argmin()
        distances = np.square(centres - centres[smallest]).sum(1)
        distances[smallest] = np.inf
        clusters[clusters == smallest] = distances.argmin()


def _means(values: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """[count, width]. An empty group's is zero."""
    sums = torch.zeros(count, values.shape[1]).index_add_(0, torch.from_numpy(groups), torch.from_numpy(values))
    return sums.numpy() / np.bincount(groups, minlength=count).clip(1).astype(np.float32)[:, None]


def _whitening(residuals: np.ndarray) -> np.ndarray:
    """Shrinks the directions in which patches vary within a cluster, as they do with the stain."""
    variances, directions = np.linalg.eigh((residuals.T @ residuals).astype(float) / len(residuals))
    return (directions / np.sqrt(variances + _SHRINKAGE * variances.mean() + 1e-6)).astype(np.float32)


def _join(profiles: np.ndarray) -> np.ndarray:
    """Each cluster's pattern, by Ward's linkage."""
    from scipy.cluster.hierarchy import fcluster, linkage

    if len(profiles) == 1:
        return np.zeros(1, np.int64)
    count = np.clip(len(profiles) // _LEAST_CLUSTERS_A_PATTERN, 2, _MOST_PATTERNS)
    return fcluster(linkage(profiles, "ward"), count, "maxclust").astype(np.int64) - 1
