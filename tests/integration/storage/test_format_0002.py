"""The backup that release 0.2.0 wrote, which every later release must open with these contents."""

import pickle
from itertools import product

import numpy as np
import pytest
from scipy import sparse
from sqlalchemy import text
from warmfm.config import Config
from warmfm.ingest import settings
from warmfm.schemas.impressions import ItemPenalties
from warmfm.schemas.requests import RecommendationRequest
from warmfm.schemas.vectors import decode_vector
from warmfm.storage import (
    api_keys,
    experiment_results,
    item_penalties,
    item_vectors,
    reports,
    revoked_sessions,
    scenarios,
)
from warmfm.storage.connection import begin_snapshot, create_database_engine
from warmfm.storage.restores import restore_backup

from tests.integration.replicas import load_from_postgres
from tests.integration.storage.queries import (
    get_backup_path,
    list_interactions,
    list_user_items,
    make_event,
    write_events,
)
from tests.sequences import GROUP_COUNT, get_next_group

EXPECTED_ROW_COUNTS = {
    "cancellations": 1,
    "changes": 18,
    "clicks": 1,
    "deltas": 2,
    "erased_events": 1,
    "erasures": 2,
    "experiments": 2,
    "exposures": 11,
    "fields": 4,
    "former_features": 1,
    "import_timezones": 1,
    "impression_log": 1,
    "impressions": 2,
    "interactions": 10054,
    "item_penalties": 1,
    "items": 63,
    "jobs": 1,
    "keys": 1,
    "lease": 1,
    "log": 1,
    "log_epochs": 1,
    "merges": 11,
    "model_parts": 2,
    "models": 2,
    "parameters": 2872,
    "purchases": 1,
    "report_hours": 2,
    "retention_blocks": 9,
    "retention_scan": 1,
    "retrain_baseline": 1,
    "revoked_keys": 1,
    "revoked_sessions": 1,
    "rollup_cursor": 1,
    "scenario_state": 1,
    "scenario_versions": 4,
    "scenarios": 2,
    "settings": 1,
    "text_vector_scan": 1,
    "users": 12,
    "variant_overrides": 5,
    "vector_names": 1,
}


@pytest.fixture(scope="module")
def restored_engine(postgres):
    """Tests must not write to it."""
    url = postgres.create_database()
    engine = create_database_engine(url)
    restore_backup(Config(), engine, get_backup_path(2))
    yield engine
    engine.dispose()
    postgres.drop_database(url)


@pytest.fixture
def conn(restored_engine):
    with begin_snapshot(restored_engine) as conn:
        yield conn


def test_every_table_has_its_rows(conn):
    row_counts = {
        table: conn.scalar(text(f"SELECT count(*) FROM {table}")) for table in EXPECTED_ROW_COUNTS
    }
    assert row_counts == EXPECTED_ROW_COUNTS


def test_settings_and_keys_are_kept(restored_engine, conn):
    document = settings.get_settings_document(restored_engine)
    assert document["types"]["dislike"] == {"weight": -1, "hides": "auto", "retention_days": 30}
    assert document["types"]["cart"]["hides"] is True
    assert document["allowed_origins"] == ["https://shop.example"]
    assert document["text_model"] == "text-model"
    assert [(key.name, key.scope) for key in api_keys.list_keys(conn)] == [("valid", "read")]
    assert list(api_keys.get_scopes_by_public_key(conn).values()) == ["read"]
    assert revoked_sessions.is_session_revoked(conn, b"signed out")


def test_records_are_kept(restored_engine, conn):
    [purchase] = list_interactions(restored_engine, "buyer")
    assert (purchase["item_id"], purchase["value"], purchase["quantity"]) == ("item/9", 5, 2)
    listed_items = text("SELECT item_ids FROM impressions WHERE id = CAST(:id AS uuid)")
    assert conn.scalar(listed_items, {"id": purchase["recommendation_id"]}) == ["item/9", "item/11"]
    assert list_user_items(restored_engine, "critic") == ["item/4"]
    assert conn.scalars(text("SELECT item_id FROM interactions WHERE is_expired")).all() == [
        "item/2"
    ]
    assert conn.scalars(text("SELECT id FROM items WHERE withdrawn_by_feed")).all() == ["withdrawn"]
    vectors = item_vectors.find_vectors(conn, ["sofa"])["sofa"]
    assert decode_vector(vectors["photo"]).tolist() == [3, 4, 0]


def test_scenarios_are_kept(conn):
    options = {"n": 2, "filter": {"tag": "odd"}}
    versions = scenarios.list_versions(conn, "home", 10)
    assert [(stored.version, stored.options, stored.restored_from) for stored in versions] == [
        (3, options, 1),
        (2, options | {"strategy": "popular"}, None),
        (1, options, None),
    ]
    assert [stored.name for stored in scenarios.list_scenarios(conn, deleted=True)] == ["deleted"]


def test_reports_and_experiments_are_kept(conn):
    [report] = reports.read_report(conn)["scenarios"]
    counters = "requests", "impressions", "clicks", "purchases", "revenue"
    assert [report[name] for name in counters] == [2, 3, 1, 1, 10]
    assert item_penalties.read_penalties(conn) == {"home": ItemPenalties(["item/11"], [0.5])}
    stopped = experiment_results.read_results(conn, "applied")
    assert (stopped["state"], stopped["applied"]) == ("stopped", "b")
    variants = experiment_results.read_results(conn, "bestsellers")["variants"]
    assert [(name, variant["users"]) for name, variant in variants.items()] == [
        ("control", 1),
        ("b", 10),
    ]


def test_model_predicts_the_next_item_from_the_last_two(restored_engine):
    """Only the stored sequence encoder and ranking model together can."""
    recommender = load_from_postgres(restored_engine).recommender
    for groups in product(range(GROUP_COUNT), repeat=2):
        history = [f"g{group}-{index}" for index, group in enumerate(groups)]
        [item] = recommender.recommend_items(RecommendationRequest(history=history, n=1))["items"]
        assert item["id"].startswith(f"g{get_next_group(*groups)}-"), groups


def test_erasures_and_retries_are_recognized(engine):
    restore_backup(Config(), engine, get_backup_path(2))
    retried_events = [
        make_event("erased", "item/1", event_id="retried"),
        make_event("0", "item/0", type="like", event_id="0"),
    ]
    assert write_events(engine, *retried_events).duplicate_count == 2


def test_pickle_of_0_2_0_predicts_and_resumes_training():
    """The model has 6 users, and 6 items whose one feature is their parity."""
    model = pickle.loads(get_backup_path(2).with_name("hybrid-model-0.2.0.pickle").read_bytes())
    item_features = sparse.csr_array(np.eye(2)[np.arange(6) % 2])
    assert model.predict(0, [0, 1], item_features) == pytest.approx([-0.061764, 0.063217], abs=1e-5)
    with pytest.raises(ValueError, match="item_features"):
        model.predict(0, [0, 1])
    model.fit_partial(sparse.coo_array(np.eye(6)), item_features=item_features)
    assert model.predict(0, [0, 1], item_features) == pytest.approx([-0.054023, 0.056542], abs=1e-5)
