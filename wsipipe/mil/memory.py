"""How much memory a fit needs beside its bags. Importing this does not import torch."""

import ctypes
import sys
from collections.abc import Sequence

from msgspec.structs import replace

from wsipipe.errors import UsageError
from wsipipe.mil.config import Hyperparameters
from wsipipe.mil.options import SampledOptions, TransmilOptions, WholeBagOptions

SAMPLE_PATCHES = 16_384  # a fit estimates the mean and covariance of the features from this many patches
STEP_PATCHES = 4096  # a step on whole bags holds this many patches with their padding, or one bag if that is larger
BEST_PATCHES = 64  # a bag's pool holds up to this many that detectors respond to, beside its uniform sample
DETECTOR_COMPONENTS, MOST_DETECTORS = 1024, 128

_PANEL_BAGS, _PANEL_PATCHES = 2000, 300_000  # the most that detectors are fitted on
_POOL_PATCHES = 1_000_000  # in the uniform samples of all bags together
_FEWEST_KEPT = 32
_FEWEST_AFFORDABLE = 8
# A step holds float32 copies of its features, and activations with their gradients.
_STEP_BYTES_PER_FEATURE = 12
_STEP_BYTES_PER_PATCH = 16_384
# Measured peaks for each patch and hidden unit of TransMIL, with gradients and without
_TRANSMIL_STEP_BYTES, _TRANSMIL_SCORING_BYTES = 150, 46
_FIXED_BYTES = 96 * 2**20
_POOL_NOTES_BYTES = 48  # a pooled patch's bag, its share of that bag, and its chance of being drawn
_FLOAT32_BYTES = 4
_MEAN_BYTES = 24  # a bag's mean is kept, and the linear model makes copies in float64


def kept_patches(options: SampledOptions, bag_count: int) -> int:
    """The size of each bag's uniform sample."""
    return min(options.kept_patches, max(_FEWEST_KEPT, _POOL_PATCHES // bag_count))


def panel_size(kept: int) -> int:
    """The most bags that detectors are fitted on, if each keeps this many patches."""
    return max(2, min(_PANEL_BAGS, _PANEL_PATCHES // _pooled(kept)))


def _pooled(kept: int) -> int:
    return kept + min(kept, BEST_PATCHES)


def _pool_bytes(sizes: Sequence[int], width: int, hp: Hyperparameters, options: SampledOptions) -> int:
    """Of the training pool, or of the wider one that detectors are fitted on and that goes before it."""
    kept, value_bytes = kept_patches(options, len(sizes)), 2 if options.mixed_precision else _FLOAT32_BYTES
    patch_count = sum(min(size, _pooled(kept)) for size in sizes)
    components = min(width, hp.inputs.components or width)
    if not hp.has_detectors:
        return patch_count * (components * value_bytes + _POOL_NOTES_BYTES)
    training = patch_count * ((components + MOST_DETECTORS) * value_bytes + _POOL_NOTES_BYTES)
    panel_patch_bytes = (
        min(width, max(DETECTOR_COMPONENTS, components)) * value_bytes + 2 * MOST_DETECTORS * _FLOAT32_BYTES
    )
    return max(training, min(patch_count, panel_size(kept) * _pooled(kept)) * panel_patch_bytes)


def _cohort_bytes(sizes: Sequence[int], width: int, hp: Hyperparameters) -> int:
    closed_form = (SAMPLE_PATCHES + 4 * width) * width * _FLOAT32_BYTES
    total = _FIXED_BYTES + closed_form + len(sizes) * width * _MEAN_BYTES
    if isinstance(hp.training, SampledOptions):
        total += _pool_bytes(sizes, width, hp, hp.training)
    return total


def _transmil_patch_bytes(width: int, options: TransmilOptions) -> tuple[int, int]:
    """In a step, and in scoring."""
    features = width * _STEP_BYTES_PER_FEATURE
    return features + options.hidden * _TRANSMIL_STEP_BYTES, features + options.hidden * _TRANSMIL_SCORING_BYTES


def working_bytes(sizes: Sequence[int], width: int, hp: Hyperparameters) -> int:
    """The allocator may not reuse one stage's memory for the next."""
    largest = max(sizes)
    if not (isinstance(hp.network, TransmilOptions) and hp.training):
        step = max(STEP_PATCHES, largest) * (width * _STEP_BYTES_PER_FEATURE + _STEP_BYTES_PER_PATCH)
        return _cohort_bytes(sizes, width, hp) + step
    in_step, in_scoring = _transmil_patch_bytes(width, hp.network)
    of_bag = min(largest, hp.training.sampled_tiles or largest)
    step_patches = max(of_bag, min(STEP_PATCHES, of_bag * hp.training.bags_per_step))
    return _cohort_bytes(sizes, width, hp) + max(step_patches * in_step, largest * in_scoring)


def within_budget(hp: Hyperparameters, sizes: Sequence[int], width: int, budget_bytes: float) -> Hyperparameters:
    """Where a fit would pass the budget, it keeps fewer patches of each bag, or samples TransMIL's steps."""
    if working_bytes(sizes, width, hp) <= budget_bytes:
        return hp
    has_large_transmil = isinstance(hp.network, TransmilOptions) and max(sizes) > STEP_PATCHES
    if isinstance(hp.training, SampledOptions):
        hp = _with_smaller_pool(hp, hp.training, sizes, width, budget_bytes)
    elif isinstance(hp.network, TransmilOptions) and isinstance(hp.training, WholeBagOptions) and has_large_transmil:
        room_bytes = int(budget_bytes) - _cohort_bytes(sizes, width, hp)
        # A power of two, so that a slightly different budget or cohort gives the same model
        affordable = 1 << max(STEP_PATCHES, room_bytes // _transmil_patch_bytes(width, hp.network)[0]).bit_length() - 1
        sampled = min(affordable, hp.training.sampled_tiles or affordable)
        hp = hp._replace(training=replace(hp.training, sampled_tiles=sampled))
    if has_large_transmil and (needed_bytes := working_bytes(sizes, width, hp)) > budget_bytes:
        raise UsageError(
            f"TransMIL needs {needed_bytes / 1e9 + 0.05:.1f} GB for the largest bag, of {max(sizes):,} patches, "
            f"and has {budget_bytes / 1e9:.2g}. Raise --memory-gb, or choose another --model."
        )
    return hp


def _with_smaller_pool(
    hp: Hyperparameters, options: SampledOptions, sizes: Sequence[int], width: int, budget_bytes: float
) -> Hyperparameters:
    """Halve the pool until the fit is within the budget. If no pool would be, accuracy is not given up in vain."""
    kept = kept_patches(options, len(sizes))
    while (kept := kept // 2) >= _FEWEST_AFFORDABLE:
        smaller = hp._replace(training=replace(options, kept_patches=kept))
        if working_bytes(sizes, width, smaller) <= budget_bytes:
            return smaller
    return hp


def release_freed_memory() -> None:
    """glibc keeps the holes that passing bags leave between small results, until they add up to the whole cohort."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
