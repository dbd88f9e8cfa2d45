"""Keeps a request's `features` from revealing the features of stored users.

A feature that the model knows changes `basis` and the scores, so a caller could use it to confirm
a guessed email address or token.
"""

from collections.abc import Mapping
from typing import Any

from warmfm import limits
from warmfm.dataset.entities import EntityStore
from warmfm.dataset.tokenizer import iterate_feature_values
from warmfm.files.sensitive import is_personal, is_secret


def drop_private_features(users: EntityStore, features: Mapping[str, Any]) -> dict[str, Any]:
    """Return `features` without secrets, personal fields and values that few stored users share.

    A number needs no minimum count of users, because the model only knows its bucket.
    """
    retained: dict[str, Any] = {}
    for field, value, weight in iterate_feature_values(features, users.numeric_fields):
        if field in users.numeric_fields:
            if not is_secret(field):
                retained.setdefault(field, []).append(value)
        elif _is_common(users, f"{field}:{value}") and not (is_secret(field) or is_personal(field)):
            retained.setdefault(field, {})[value] = weight
    return retained


def _is_common(users: EntityStore, token_name: str) -> bool:
    token = users.tokens.find_index(token_name)
    user_counts = users.token_counts.array
    return bool(0 <= token < len(user_counts) and user_counts[token] >= limits.MIN_FEATURE_USERS)
