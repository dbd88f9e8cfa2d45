"""A list that was served under a scenario, and its `recommendation_id`."""

from random import getrandbits
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from warmfm.schemas.event_log import PackedNames

ATTRIBUTION_DAYS = 7
_CHECKSUM_LENGTH = 4  # hexadecimal digits, which leaves 58 random bits


class ShownList(NamedTuple):
    id: str  # from `create_recommendation_id(shown_at, user_id)`
    shown_at: float  # Unix seconds
    scenario: str
    user_id: str | None
    item_ids: list[str]
    first_rank: int = 1  # of `item_ids[0]`, counted across pages
    experiment_id: int | None = None
    variant: str | None = None
    authorized_at: float | None = None  # when its browser token was issued; it is not stored


def create_recommendation_id(unix_seconds: float, user_id: str | None = None) -> str:
    """Return a version 7 UUID that ends in a checksum of its other digits and `user_id`.

    `uuid.uuid7` takes no time argument, and is several times slower.
    """
    milliseconds = int(unix_seconds * 1000)
    digits = (
        f"{milliseconds << 64 | 7 << 60 | getrandbits(12) << 48 | 2 << 46 | getrandbits(46):028x}"
    )
    prefix = f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"
    return prefix + _compute_checksum(prefix, user_id)


def is_recommendation_id_of(recommendation_id: str, user_id: str) -> bool:
    """Return whether the id was created for `user_id` or for no user.

    The checksum needs no secret: an id with a replaced checksum matches no stored list.
    """
    prefix, checksum = recommendation_id[:-_CHECKSUM_LENGTH], recommendation_id[-_CHECKSUM_LENGTH:]
    return checksum in (_compute_checksum(prefix, user_id), _compute_checksum(prefix, None))


def _compute_checksum(prefix: str, user_id: str | None) -> str:
    return xxh3_64_hexdigest(f"{prefix}{user_id or ''}".encode())[:_CHECKSUM_LENGTH]


def get_first_id(unix_seconds: float) -> str:
    """Return a UUID that separates the ids created before `unix_seconds` from the others."""
    return f"{min(max(int(unix_seconds * 1000), 0), 2**48 - 1) << 80:032x}"


class ListColumns(NamedTuple):
    """Stored lists as columns, in any order. `item_ids` concatenates the items of all lists."""

    positions: NDArray[np.int64]
    times: NDArray[np.float64]
    first_ranks: NDArray[np.int32]
    item_counts: NDArray[np.int32]
    scenarios: list[str]
    user_ids: list[str | None]  # after merges
    item_ids: PackedNames


class ItemPenalties(NamedTuple):
    """Negative score adjustments."""

    item_ids: list[str]
    values: list[float]
