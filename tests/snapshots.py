"""Searches of snapshot files for the traces of a user."""

from contextlib import suppress

from warmfm.dataset.vocabulary import hash_name

USER_ID = "user-7f3a91c2"
FEATURE_VALUE = "nickname5d20e8b4"
USER_RECORD = {"id": USER_ID, "features": {"nickname": FEATURE_VALUE}}
USER_TRACES = {
    "id": USER_ID.encode(),
    "feature": FEATURE_VALUE.encode(),
    "id hash": hash_name(USER_ID).to_bytes(8, "little"),
}


def find_user_traces(data_dir):
    """Return the keys of `USER_TRACES` that occur in any file under `snapshots/`."""
    contents = []
    for path in (data_dir / "snapshots").rglob("*"):
        with suppress(FileNotFoundError):
            contents.append(path.read_bytes())
    return {name for name, trace in USER_TRACES.items() if any(trace in data for data in contents)}
