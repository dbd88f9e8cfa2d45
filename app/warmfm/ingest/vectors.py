"""Writes the `vectors` of item payloads, in the transaction that writes their records."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection

from warmfm import limits
from warmfm.schemas.vectors import encode_vector
from warmfm.storage import item_vectors


class VectorLengthChecker:
    """The first vector of a name fixes its length.

    Attributes:
        new_lengths: of the names that `stored_lengths` lacks.
    """

    def __init__(self, stored_lengths: Mapping[str, int]) -> None:
        self._stored_lengths = dict(stored_lengths)
        self.new_lengths: dict[str, int] = {}

    def observe_record(self, payload: Mapping[str, Any]) -> None:
        """Raise ValueError for a vector of another length, or for one name too many."""
        if not (vectors := payload.get("vectors")):
            return
        lengths = self._stored_lengths | self.new_lengths
        for name, vector in vectors.items():
            if vector is not None and lengths.setdefault(name, len(vector)) != len(vector):
                raise ValueError(
                    f"vectors: vector {name!r}: has {len(vector):,} numbers, but the first write "
                    f"fixed its length at {lengths[name]:,}. Use a new name for another length"
                )
        if len(lengths) > limits.MAX_VECTOR_NAMES:
            raise ValueError(
                f"vectors: an installation can have {limits.MAX_VECTOR_NAMES} names, and these "
                f"are {len(lengths)}: {', '.join(map(repr, lengths))}"
            )
        self.new_lengths = {name: lengths[name] for name in lengths.keys() - self._stored_lengths}


def write_changed_vectors(
    conn: Connection, batch: Sequence[Mapping[str, Any]], *, is_replacement: bool
) -> int | None:
    """Return the last position of the write, or None if no vector changed.

    A replacement removes the vectors that its payload lacks. Otherwise `vectors` is a merge patch.
    """
    batch = [payload for payload in batch if is_replacement or "vectors" in payload]
    if not batch:
        return None
    stored = item_vectors.find_vectors(conn, [payload["id"] for payload in batch])
    updated: dict[str, item_vectors.EncodedVectors] = {}
    for payload in batch:
        item_id = payload["id"]
        patch = payload.get("vectors")
        vectors = {}
        if patch is not None and not is_replacement:
            vectors = dict(updated.get(item_id, stored.get(item_id, {})))
        for name, vector in (patch or {}).items():
            vectors.pop(name, None)
            if vector is not None:
                vectors[name] = encode_vector(vector)
        updated[item_id] = vectors
    changed = {id: vectors for id, vectors in updated.items() if vectors != stored.get(id, {})}
    return item_vectors.write_vectors(conn, changed) if changed else None
