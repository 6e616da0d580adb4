"""Harrell's concordance under many weightings, in n log n steps."""

from collections.abc import Callable

import numpy as np


def concordance(
    time: np.ndarray, event: np.ndarray, risk: np.ndarray
) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """A function from weights [K, rows] to two arrays [K, events].

    The second is the weight of the rows known to outlive each event. The first is the part of it that has a lower
    risk, counting equal risks by half.
    """
    # Someone censored on the day of an event outlived it.
    moment = 2 * np.unique(time, return_inverse=True)[1] + ~event
    span = moment.max() + 1
    rank = np.unique(risk, return_inverse=True)[1]

    def outliving(bucket: np.ndarray, wanted: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Sums, for each event, the later rows in the bucket that it asks for."""
        keys = bucket * span + moment
        order = np.argsort(keys)
        start = np.searchsorted(keys[order], (wanted * span + moment)[event], side="right")
        stop = np.searchsorted(keys[order], (wanted[event] + 1) * span)

        def total(weights: np.ndarray) -> np.ndarray:
            running = np.zeros((len(weights), len(order) + 1))
            np.cumsum(weights.take(order, axis=1), axis=1, out=running[:, 1:])
            return running.take(stop, axis=1) - running.take(start, axis=1)

        return total

    everyone, tied = outliving(0 * rank, 0 * rank), outliving(rank, rank)
    # The ranks below r are one aligned block for each bit set in r. No row is in bucket -1.
    blocks = [rank >> bit for bit in range(int(rank.max()).bit_length())]
    lower = [outliving(block, np.where(block % 2, block - 1, -1)) for block in blocks]
    return lambda weights: (sum((total(weights) for total in lower), tied(weights) / 2), everyone(weights))
