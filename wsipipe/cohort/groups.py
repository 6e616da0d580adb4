"""Finds the items that must stay together."""

from collections.abc import Hashable, Iterable, Sequence


def link(keys_by_item: Sequence[Iterable[Hashable]]) -> list[int]:
    """A group number for each item, from 0. Items that share a key, directly or through others, share a group."""
    parent = list(range(len(keys_by_item)))

    def root(item: int) -> int:
        while parent[item] != item:
            parent[item] = parent[parent[item]]
            item = parent[item]
        return item

    first_with_key: dict[Hashable, int] = {}
    for item, keys in enumerate(keys_by_item):
        for key in keys:
            parent[root(item)] = root(first_with_key.setdefault(key, item))
    numbers: dict[int, int] = {}
    return [numbers.setdefault(root(item), len(numbers)) for item in range(len(parent))]
