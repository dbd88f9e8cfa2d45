"""Posting lists: for each token, the items that have it, most recently created first.

That order is independent of the order of writes, so all replicas agree on it. Each list is a
randomized meldable heap: adding the newest item takes constant time, and adding or removing any
other takes expected logarithmic time.
"""

import heapq
from typing import NamedTuple

import numpy as np

from warmfm_kernels.jit import Array, inline, kernel

NO_NODE = 2**32 - 1
NODE_WIDTH = 4
_PARENT_COLUMN, _ITEM_COLUMN = 2, 3  # columns 0 and 1 are the children

# Nodes are cast to int64, so that Numba compiles one signature and mixes no signedness.
_Int = int | np.int64


class PostingHeaps(NamedTuple):
    """The heaps, and the sort keys of their items, which must not change while an item is in one.

    Attributes:
        roots: uint32 [tokens], the root node of each token's heap, or NO_NODE.
        nodes: uint32 [entries, NODE_WIDTH], a node for each entry of the token store.
        item_metadata: structured [items], with `created_at` and `created_position`.
        id_hashes: uint64 [items], which break ties.
    """

    roots: Array
    nodes: Array
    item_metadata: Array
    id_hashes: Array


@inline
def _get_sort_key(heaps: PostingHeaps, node: _Int) -> tuple[float, int, int]:
    item = heaps.nodes[node, _ITEM_COLUMN]
    metadata = heaps.item_metadata[item]
    return -metadata["created_at"], -metadata["created_position"], heaps.id_hashes[item]


@inline
def _attach_node(heaps: PostingHeaps, token: int, parent: _Int, side: _Int, node: _Int) -> None:
    """Make `node` a child of `parent`, or the root. Unchanged links are not written."""
    if parent == NO_NODE:
        if heaps.roots[token] != node:
            heaps.roots[token] = node
    elif heaps.nodes[parent, side] != node:
        heaps.nodes[parent, side] = node
    if node != NO_NODE and heaps.nodes[node, _PARENT_COLUMN] != parent:
        heaps.nodes[node, _PARENT_COLUMN] = parent


@kernel(allocates=False)
def _meld_heaps(
    heaps: PostingHeaps, token: int, parent: _Int, side: _Int, first: _Int, second: _Int, seed: int
) -> None:
    """Merge the heaps with roots `first` and `second`, and attach the result to `parent`."""
    random_state = np.uint64(seed)
    while first != NO_NODE and second != NO_NODE:
        if _get_sort_key(heaps, second) < _get_sort_key(heaps, first):
            first, second = second, first
        _attach_node(heaps, token, parent, side, first)
        random_state = (random_state + np.uint64(first)) * np.uint64(0x9E3779B97F4A7C15)
        parent, side = first, np.int64(random_state >> np.uint64(63))
        first = heaps.nodes[parent, side]
    _attach_node(heaps, token, parent, side, min(first, second))


@kernel(allocates=False)
def add_postings(heaps: PostingHeaps, entries: Array, items: Array, entry_tokens: Array) -> None:
    """Add `entries` (int64 [n]) of `items` (int32 [n]) to the heaps of their tokens."""
    for index, entry in enumerate(entries):
        heaps.nodes[entry, 0] = heaps.nodes[entry, 1] = NO_NODE
        heaps.nodes[entry, _ITEM_COLUMN] = items[index]
        token = entry_tokens[entry]
        root = np.int64(heaps.roots[token])
        _meld_heaps(heaps, token, np.int64(NO_NODE), np.int64(0), root, entry, entry)


@kernel(allocates=False)
def remove_postings(heaps: PostingHeaps, entries: Array, tokens: Array) -> None:
    """Remove `entries` (int64 [n]) from the heaps of `tokens` (int32 [n])."""
    for index, entry in enumerate(entries):
        parent = np.int64(heaps.nodes[entry, _PARENT_COLUMN])
        side = 1 if parent != NO_NODE and heaps.nodes[parent, 1] == entry else 0
        left, right = np.int64(heaps.nodes[entry, 0]), np.int64(heaps.nodes[entry, 1])
        _meld_heaps(heaps, tokens[index], parent, side, left, right, entry)


@kernel
def read_postings(heaps: PostingHeaps, slots: Array, tokens: Array, limit: int) -> Array:
    """Return, concatenated, the first `limit` items of the list of each of `tokens`.

    Items with 0 in `slots` (int32 [items]) are skipped.
    """
    item_indices = np.empty(len(tokens) * limit, np.int32)
    count = 0
    for token in tokens:
        root = heaps.roots[token]
        if root == NO_NODE:
            continue
        frontier = [(_get_sort_key(heaps, root), root)]
        stop = count + limit
        while frontier and count < stop:
            _, node = heapq.heappop(frontier)
            item = heaps.nodes[node, _ITEM_COLUMN]
            if slots[item]:
                item_indices[count] = item
                count += 1
            for side in range(2):
                child = heaps.nodes[node, side]
                if child != NO_NODE:
                    heapq.heappush(frontier, (_get_sort_key(heaps, child), child))
    return item_indices[:count]
