"""Finds the items that must stay together."""

from collections.abc import Collection, Hashable, Sequence


def link(keys_by_item: Sequence[Collection[Hashable]]) -> list[int]:
    """A group number for each item, from 0. Items that share a key, directly or through others, share a group."""
    from scipy.sparse import coo_array  # slow to import
    from scipy.sparse.csgraph import connected_components

    first_with_key: dict[Hashable, int] = {}
    items = [item for item, keys in enumerate(keys_by_item) for _ in keys]
    firsts = [first_with_key.setdefault(key, item) for item, keys in enumerate(keys_by_item) for key in keys]
    ties = coo_array(([True] * len(items), (items, firsts)), shape=(len(keys_by_item),) * 2)
    return connected_components(ties, directed=False)[1].tolist()
