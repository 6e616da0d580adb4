"""How much memory a fit needs beside its bags. Importing this does not import torch."""

import ctypes
import sys
from collections.abc import Sequence

from msgspec.structs import replace

from wsipipe.errors import UsageError
from wsipipe.mil.config import Hyperparameters

SAMPLE_PATCHES = 16_384  # a fit estimates the mean and covariance of the features from this many patches
STEP_PATCHES = 4096  # a step holds this many patches with their padding, or one bag if that is larger

# A step holds float32 copies of its features, and activations with their gradients.
_STEP_BYTES_PER_FEATURE = 12
_STEP_BYTES_PER_PATCH = 16_384
# Measured peaks for each patch and hidden unit of TransMIL, with gradients and without
_TRANSMIL_STEP_BYTES, _TRANSMIL_SCORING_BYTES = 150, 46
_FIXED_BYTES = 96 * 2**20
_NOTES_BYTES_PER_PATCH = 20  # the attention prior and the teacher's attention, kept for every patch of the cohort
_FLOAT32_BYTES = 4


def _cohort_bytes(sizes: Sequence[int], width: int) -> int:
    closed_form = (SAMPLE_PATCHES + 4 * width) * width * _FLOAT32_BYTES
    means = len(sizes) * width * _FLOAT32_BYTES
    return _FIXED_BYTES + closed_form + means + sum(sizes) * _NOTES_BYTES_PER_PATCH


def _transmil_patch_bytes(width: int, hp: Hyperparameters) -> tuple[int, int]:
    """In a step, and in scoring."""
    features = width * _STEP_BYTES_PER_FEATURE
    return features + hp.hidden * _TRANSMIL_STEP_BYTES, features + hp.hidden * _TRANSMIL_SCORING_BYTES


def working_bytes(sizes: Sequence[int], width: int, hp: Hyperparameters) -> int:
    """The allocator may not reuse one stage's memory for the next."""
    largest = max(sizes)
    if hp.aggregator != "transmil":
        step = max(STEP_PATCHES, largest) * (width * _STEP_BYTES_PER_FEATURE + _STEP_BYTES_PER_PATCH)
        return _cohort_bytes(sizes, width) + step
    in_step, in_scoring = _transmil_patch_bytes(width, hp)
    of_bag = min(largest, hp.sampled_tiles or largest)
    step_patches = max(of_bag, min(STEP_PATCHES, of_bag * hp.bags_per_step))
    return _cohort_bytes(sizes, width) + max(step_patches * in_step, largest * in_scoring)


def within_budget(hp: Hyperparameters, sizes: Sequence[int], width: int, budget_bytes: float) -> Hyperparameters:
    """TransMIL's step on a whole bag can need gigabytes. Where that passes the budget, a step samples its patches."""
    if hp.aggregator != "transmil" or max(sizes) <= STEP_PATCHES or working_bytes(sizes, width, hp) <= budget_bytes:
        return hp
    room_bytes = int(budget_bytes) - _cohort_bytes(sizes, width)
    # A power of two, so that a slightly different budget or cohort gives the same model
    affordable = 1 << max(STEP_PATCHES, room_bytes // _transmil_patch_bytes(width, hp)[0]).bit_length() - 1
    sampled = replace(hp, sampled_tiles=min(affordable, hp.sampled_tiles or affordable))
    if (needed_bytes := working_bytes(sizes, width, sampled)) > budget_bytes:
        raise UsageError(
            f"TransMIL needs {needed_bytes / 1e9 + 0.05:.1f} GB for the largest bag, of {max(sizes):,} patches, "
            f"and has {budget_bytes / 1e9:.2g}. Raise --memory-gb, or choose another --model."
        )
    return sampled


def release_freed_memory() -> None:
    """glibc keeps the holes that passing bags leave between small results, until they add up to the whole cohort."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
