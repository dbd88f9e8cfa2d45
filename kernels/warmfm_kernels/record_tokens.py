"""Updates of the tokens of records. An entry is an index into the arrays of tokens and weights."""

from typing import NamedTuple

import numpy as np

from warmfm_kernels.jit import Array, kernel


class TokenChanges(NamedTuple):
    """The entries that a write changed.

    Attributes:
        is_changed: bool [segments written], whether a token or a weight changed.
        removed_entries: int64 [removed], the entries that lost their token.
        removed_tokens: int32 [removed], those tokens.
        added_entries: int64 [added], the entries that got a token.
        added_owners: int32 [added], the owner of each one's segment.
    """

    is_changed: Array
    removed_entries: Array
    removed_tokens: Array
    added_entries: Array
    added_owners: Array


@kernel
def replace_tokens(
    old_segments: Array,
    new_segments: Array,
    owners: Array,
    tokens: Array,
    weights: Array,
    entry_tokens: Array,
    entry_weights: Array,
    token_counts: Array,
) -> TokenChanges:
    """Write `tokens` and `weights`, the concatenated contents of `new_segments`, where they differ.

    `old_segments` (SEGMENT_DTYPE [n]) are the same segments before they were resized, and `owners`
    (int32 [n]) their entities. `token_counts` is updated.
    """
    old_size = 0
    for segment in old_segments:
        old_size += segment["length"]
    is_changed = np.zeros(len(owners), np.bool_)
    removed_entries = np.empty(old_size, np.int64)
    removed_tokens = np.empty(old_size, np.int32)
    added_entries = np.empty(len(tokens), np.int64)
    added_owners = np.empty(len(tokens), np.int32)
    removed_count = added_count = offset = 0
    for index, owner in enumerate(owners):
        old, new = old_segments[index], new_segments[index]
        shared_length = min(old["length"], new["length"]) if old["start"] == new["start"] else 0
        for position in range(max(old["length"], new["length"])):
            old_entry, entry = old["start"] + position, new["start"] + position
            if position < new["length"] and entry_weights[entry] != weights[offset + position]:
                entry_weights[entry] = weights[offset + position]
                is_changed[index] = True
            if position < shared_length and entry_tokens[entry] == tokens[offset + position]:
                continue
            is_changed[index] = True
            if position < old["length"]:
                token_counts[entry_tokens[old_entry]] -= 1
                removed_entries[removed_count] = old_entry
                removed_tokens[removed_count] = entry_tokens[old_entry]
                removed_count += 1
            if position < new["length"]:
                entry_tokens[entry] = tokens[offset + position]
                token_counts[entry_tokens[entry]] += 1
                added_entries[added_count] = entry
                added_owners[added_count] = owner
                added_count += 1
        offset += new["length"]
    return TokenChanges(
        is_changed,
        removed_entries[:removed_count],
        removed_tokens[:removed_count],
        added_entries[:added_count],
        added_owners[:added_count],
    )


@kernel
def deduplicate_tokens(
    record_indices: Array, tokens: Array, weights: Array, record_count: int, token_count: int
) -> tuple[Array, Array, Array]:
    """Keep the first position and the last weight of each token of a record, as a dict would.

    `record_indices` is ascending and parallel to `tokens` and `weights`; every token is below
    `token_count`. Returns the length of each record, and the concatenated tokens and weights.
    """
    lengths = np.zeros(record_count, np.int64)
    distinct_tokens = np.empty_like(tokens)
    distinct_weights = np.empty_like(weights)
    last_records = np.full(token_count, -1, np.int64)
    positions = np.empty(token_count, np.int64)
    count = 0
    for index, token in enumerate(tokens):
        if last_records[token] != record_indices[index]:
            last_records[token] = record_indices[index]
            lengths[record_indices[index]] += 1
            distinct_tokens[count] = token
            positions[token] = count
            count += 1
        distinct_weights[positions[token]] = weights[index]
    return lengths, distinct_tokens[:count], distinct_weights[:count]
