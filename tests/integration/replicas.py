"""Drives a `ReplicaState` without an event loop."""

from pathlib import Path

from warmfm.serving.replica_state import ReplicaState
from warmfm.snapshots.store import SnapshotStore


def load_from_postgres(engine):
    empty_store = SnapshotStore(Path(__file__).parent, engine.url, read_only=True)
    return ReplicaState.load(engine, empty_store)


def poll_once(state, in_bulk=False):
    update = state.fetch_update(in_bulk)
    for _ in state.apply_update(update, in_bulk):
        pass
    return update


def catch_up(state, between_steps=lambda: None):
    """Reach the head of the log and the active model. `between_steps` runs during a model load."""
    while (update := poll_once(state)).is_model_outdated or not update.is_caught_up:
        if update.is_caught_up:
            state.begin_model_switch()
            fetched_model = state.fetch_active_model()
            poll_once(state)
            for _ in state.load_model(fetched_model):
                between_steps()
                poll_once(state)
            state.activate_model(fetched_model)
    state.recommender.refresh_remaining()
