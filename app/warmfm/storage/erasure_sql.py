"""SQL fragments that test for an erased user id, which is stored only as a keyed hash."""

from warmfm.storage.schema import EVENT_KEY

ERASURE_KEYS = "(SELECT erasure_key || former_erasure_keys FROM settings)"
# For a row of `erasures` and an interaction. A merge had moved a visitor's events to the account.
IS_ERASED_EVENT = f"""(event_id IS NOT NULL AND EXISTS (
    SELECT FROM erased_events WHERE erased_events.digest IN (
        sha256(erasures.digest || int8send({EVENT_KEY})),
        sha256(account_digest || int8send({EVENT_KEY}))
    )
))"""


def match_digest_sql(column: str) -> str:
    """Return the condition that `digest` is that of the user id in `column` under `key`."""
    return f"digest = sha256(key || textsend({column}))"


def select_erasures_sql(column: str) -> str:
    """Return a query, ending in its WHERE clause, for the erasures of the user id in `column`."""
    return f"SELECT FROM unnest({ERASURE_KEYS}) AS key, erasures WHERE {match_digest_sql(column)}"


def build_digest_sql(column: str) -> str:
    """Return the digest of the user id in `column` under the current erasure key."""
    return f"sha256((SELECT erasure_key FROM settings) || textsend({column}))"
