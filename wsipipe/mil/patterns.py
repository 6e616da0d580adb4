"""A cohort's tissue patterns: clusters of patches, which are finest where a model looks."""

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

SAMPLE_PATCHES = 16_384
_COMPONENTS, _MOST_CLUSTERS, _MOST_PATTERNS = 128, 128, 24
_LEAST_PATCHES_A_CLUSTER, _LEAST_CLUSTERS_A_PATTERN = 8, 3
_ROUNDS = 15
_EXTREME_SHARE = 0.02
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
        weights = np.exp(maps.attention.astype(float) - maps.attention.max())
        rows.append(rng.choice(size, quarter, p=weights / weights.sum()))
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
    looks = reducer(features).cpu().numpy()
    clusters = _cluster(looks)
    centres = _means(looks, clusters, clusters.max() + 1)
    whitening = _whitening(looks - centres[clusters])
    # A rare cluster must not take in the fringe of a common one.
    log_shares = np.log(np.bincount(clusters[sample.is_uniform], minlength=len(centres)) + 0.5)

    def tensor(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).float().to(device)

    axes = (reducer.scale[:, None] * reducer.axes) @ tensor(whitening)
    unjoined = Patterns(reducer.mean, axes, tensor(centres @ whitening), tensor(log_shares), torch.empty(0))
    assigned = unjoined.clusters(tensor(looks @ whitening)).cpu().numpy()
    of_cluster = _join(centres, _evidence_of_clusters(sample.evidence, assigned, len(centres)))
    return unjoined._replace(of_cluster=torch.from_numpy(of_cluster).to(device))


def _cluster(looks: np.ndarray) -> np.ndarray:
    """Each patch's cluster. One of too few patches, however often they were drawn, goes to its neighbours."""
    from sklearn.cluster import KMeans  # the viewer assigns patches, and must not pay for these imports
    from sklearn.metrics import pairwise_distances_argmin
    from threadpoolctl import threadpool_limits

    _, distinct, of_patch, repeats = np.unique(
        looks.sum(1, float).round(4), return_index=True, return_inverse=True, return_counts=True
    )
    count = int(np.clip(len(distinct) // (2 * _LEAST_PATCHES_A_CLUSTER), 1, _MOST_CLUSTERS))
    with threadpool_limits(1):  # threads would add up in any order, and give other clusters each time
        found = KMeans(count, n_init=1, max_iter=_ROUNDS, random_state=0).fit(looks[distinct], sample_weight=repeats)
        sizes = np.bincount(found.labels_, minlength=count)
        centres = found.cluster_centers_[sizes >= min(_LEAST_PATCHES_A_CLUSTER, sizes.max())]
        nearest = pairwise_distances_argmin(looks[distinct], centres)
    return np.unique(nearest, return_inverse=True)[1][of_patch]


def _means(values: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """[count, width]. An empty group's is zero."""
    members = np.eye(count, dtype=np.float32)[groups]
    return members.T @ values / members.sum(0).clip(1)[:, None]


def _whitening(residuals: np.ndarray) -> np.ndarray:
    """Shrinks the directions in which patches vary within a cluster, as they do with the stain."""
    variances, directions = np.linalg.eigh((residuals.T @ residuals).astype(float) / len(residuals))
    return (directions / np.sqrt(variances + _SHRINKAGE * variances.mean() + 1e-6)).astype(np.float32)


def _evidence_of_clusters(evidence: np.ndarray, clusters: np.ndarray, count: int) -> np.ndarray:
    """[count, outputs], in standard deviations of the sample's."""
    known = ~np.isnan(evidence[:, 0])
    standardised = (evidence[known] - evidence[known].mean(0)) / evidence[known].std(0).clip(1e-12)
    return _means(standardised, clusters[known], count)


def _join(centres: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    """Each cluster's pattern, by Ward's linkage. Evidence counts as much as all the components together."""
    from scipy.cluster.hierarchy import fcluster, linkage

    if len(centres) == 1:
        return np.zeros(1, np.int64)
    points = np.hstack([centres, evidence * np.sqrt(centres.shape[1] / evidence.shape[1])])
    count = np.clip(len(centres) // _LEAST_CLUSTERS_A_PATTERN, 2, _MOST_PATTERNS)
    return fcluster(linkage(points, "ward"), count, "maxclust").astype(np.int64) - 1
