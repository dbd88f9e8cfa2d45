import asyncio
import io
import json
import time
from datetime import UTC, datetime
from itertools import count

import pytest
from sqlalchemy import text
from warmfm import limits
from warmfm.config import Config
from warmfm.errors import Conflict, InvalidInput, NotFound, Unavailable
from warmfm.ingest import users
from warmfm.ingest.exposures import ExposureBuffer, write_exposures
from warmfm.schemas.experiments import ExperimentDefinition
from warmfm.storage import backups, experiments, restores, rollup, scenarios, user_exports
from warmfm.storage.connection import begin_snapshot, begin_transaction
from warmfm.storage.experiment_results import read_results
from warmfm.storage.exposures import Exposure

from tests.integration.impressions.shop import show_list
from tests.integration.replicas import catch_up, load_from_postgres
from tests.integration.storage.queries import make_event, write_events

VARIANTS = {"z-control": {}, "b": {"options": {"n": 3, "filter": {"price": {"$lt": 9}}}}}
SCENARIO_OPTIONS = {"n": 5, "diversity": 0.5, "filter": {"brand": "x"}}


def run_transaction(engine, operation, *args):
    with begin_transaction(engine) as conn:
        return operation(conn, *args)


def start_experiment(engine, name="test", variants=VARIANTS, scenario="home"):
    definition = ExperimentDefinition(scenario=scenario, variants=variants)
    started_at = datetime.fromtimestamp(time.time() - 1_000, UTC)
    return run_transaction(engine, experiments.start_experiment, name, definition, started_at)


@pytest.fixture
def experiment(engine):
    run_transaction(engine, scenarios.write_scenario, "home", SCENARIO_OPTIONS)
    return start_experiment(engine)


def find_user_id(experiment, prefix, variant_index):
    split = experiment.create_split()
    user_ids = (f"{prefix}{number}" for number in count())
    return next(id for id in user_ids if split.get_variant_index(id) == variant_index)


def expose_user(engine, experiment, user_id, variant_index, age_seconds=100):
    exposure = Exposure(experiment.id, user_id, variant_index, time.time() - age_seconds)
    write_exposures(engine, [exposure])


def make_purchase(user_id, value, **fields):
    return make_event(user_id, type="purchase", value=value, **fields)


def read_experiment(engine):
    with begin_snapshot(engine) as conn:
        return read_results(conn, "test")


def read_totals(engine):
    """Return (users, buyers, revenue) for each variant."""
    return [
        (
            variant["users"],
            variant["users"] * variant["metrics"]["conversion_rate"]["mean"],
            variant["users"] * variant["metrics"]["revenue_per_user"]["mean"],
        )
        for variant in read_experiment(engine)["variants"].values()
    ]


def get_served_variant(state, experiment, user_id):
    catch_up(state)
    split = experiment.create_split()
    return state.variant_overrides.get_variant_index(experiment.id, split, user_id)


def test_purchases_count_once_from_the_first_exposure(engine, experiment):
    expose_user(engine, experiment, "u", 1, age_seconds=50)
    expose_user(engine, experiment, "u", 1, age_seconds=100)  # from a slower worker
    expose_user(engine, experiment, "u", 1, age_seconds=10)
    expose_user(engine, experiment, "no-purchase", 1)
    expose_user(engine, experiment, "no-value", 0)
    now = time.time()
    repeated_purchase = make_purchase("u", 0.1, quantity=3, event_id="order")
    write_events(
        engine,
        repeated_purchase,
        make_purchase("u", 20, timestamp=now - 80),
        make_purchase("u", 100, timestamp=now + 600),
        make_purchase("u", 1_000, timestamp=now - 200),
        make_purchase("not-exposed", 1_000),
        make_event("no-purchase", type="cart", value=1_000),
        make_event("no-value", type="purchase"),
    )
    write_events(engine, repeated_purchase)
    assert read_totals(engine) == [(1, 1, 0), (2, 1, 120.3)]


def test_the_stop_freezes_the_period_but_admits_late_events(engine, experiment):
    expose_user(engine, experiment, "u", 0)
    run_transaction(engine, experiments.stop_experiment, "test")
    expose_user(engine, experiment, "buffered", 1)
    expose_user(engine, experiment, "later", 1, age_seconds=0)
    write_events(engine, make_purchase("u", 5, timestamp=time.time() - 50), make_purchase("u", 7))
    assert read_totals(engine) == [(1, 1, 5), (1, 0, 0)]


@pytest.mark.parametrize(
    ("visitor_age", "account_age", "expected_index"),
    [(100, None, 1), (100, 50, 1), (50, 100, 0), (None, 100, 0)],
)
@pytest.mark.parametrize("buffered_roles", ["", "visitor", "account", "visitor account"])
def test_a_merged_user_keeps_the_variant_of_the_first_exposure(
    engine, experiment, visitor_age, account_age, expected_index, buffered_roles
):
    state = load_from_postgres(engine)
    visitor, account = find_user_id(experiment, "v", 1), find_user_id(experiment, "a", 0)
    arguments = {"visitor": (visitor, 1, visitor_age), "account": (account, 0, account_age)}
    exposed_roles = [role for role in arguments if arguments[role][2]]
    for role in exposed_roles:
        if role not in buffered_roles:
            expose_user(engine, experiment, *arguments[role])
    write_events(engine, make_purchase(visitor, 5))
    users.merge_users(engine, visitor, account)
    if account_age is None:
        assert get_served_variant(state, experiment, account) == 1
    for role in exposed_roles:
        if role in buffered_roles:
            expose_user(engine, experiment, *arguments[role])
    assert not users.merge_users(engine, visitor, account).has_new_variant  # a retry
    write_events(engine, make_purchase(account, 7))
    for replica_state in (state, load_from_postgres(engine)):
        assert get_served_variant(replica_state, experiment, account) == expected_index
    totals = read_totals(engine)
    assert (totals[expected_index], totals[1 - expected_index]) == ((1, 1, 12), (0, 0, 0))


def test_a_variant_is_inherited_along_a_chain_of_merges(engine, experiment):
    visitor = find_user_id(experiment, "v", 1)
    guest, account = find_user_id(experiment, "g", 0), find_user_id(experiment, "a", 0)
    assert users.merge_users(engine, visitor, guest).has_new_variant
    assert users.merge_users(engine, guest, account).has_new_variant
    expose_user(engine, experiment, visitor, 1)
    assert get_served_variant(load_from_postgres(engine), experiment, account) == 1
    with begin_snapshot(engine) as conn:
        user_exports.write_user_export(conn, account, file := io.BytesIO())
    assert [
        (entry["user_id"], entry["experiment"], entry["variant"], bool(entry["exposed_at"]))
        for entry in json.loads(file.getvalue())["experiments"]
    ] == [(account, "test", "b", True), (guest, "test", "b", False)]


def test_erasure_covers_replicas_buffers_and_restores(engine, experiment, tmp_path):
    state = load_from_postgres(engine)
    visitor, account = find_user_id(experiment, "v", 1), find_user_id(experiment, "a", 0)
    for user_id in (visitor, "never-merged", "kept"):
        expose_user(engine, experiment, user_id, 1)
    users.merge_users(engine, visitor, account)
    assert get_served_variant(state, experiment, account) == 1
    backups.create_backup(Config(), engine, tmp_path / "backup")
    for user_id in (account, "never-merged"):
        users.erase_user(engine, user_id)
    for user_id in (visitor, account):
        expose_user(engine, experiment, user_id, 1)
    assert get_served_variant(state, experiment, account) == 0

    def list_stored_ids():
        query = "SELECT user_id FROM exposures UNION ALL SELECT user_id FROM variant_overrides"
        with begin_snapshot(engine) as conn:
            return list(conn.scalars(text(query)))

    assert list_stored_ids() == ["kept"]
    restores.restore_backup(Config(), engine, tmp_path / "backup", overwrite=True)
    assert list_stored_ids() == ["kept"]
    run_transaction(engine, experiments.stop_experiment, "test")
    assert start_experiment(engine, "next").id > experiment.id


def test_the_buffer_keeps_first_exposures_through_an_outage_up_to_its_limit(
    engine, experiment, monkeypatch
):
    monkeypatch.setattr(limits, "MAX_BUFFERED_EXPOSURES", 2)
    errors = [Unavailable("simulated outage")]

    def write_after_errors(engine, rows):
        if errors:
            raise errors.pop()
        write_exposures(engine, rows)

    async def record_exposures():
        buffer = ExposureBuffer(engine)
        async with buffer.run_in_background():
            for user_id, variant_index in ("a", 1), ("a", 0), ("b", 1), ("dropped", 0):
                buffer.record_exposure(experiment.id, user_id, variant_index)
            while buffer._exposures:  # rows leave it only some time after their commit
                await asyncio.sleep(0.05)
            buffer.record_exposure(experiment.id, "flushed-on-exit", 0)

    monkeypatch.setattr("warmfm.ingest.exposures.write_exposures", write_after_errors)
    asyncio.run(asyncio.wait_for(record_exposures(), 60))
    assert read_totals(engine) == [(1, 0, 0), (2, 0, 0)]


def test_a_running_experiment_cannot_be_changed_or_lose_its_scenario(engine, experiment):
    assert start_experiment(engine) == experiment
    with pytest.raises(Conflict, match="another definition"):
        start_experiment(engine, variants=dict(reversed(VARIANTS.items())))
    with pytest.raises(Conflict, match="'test' is running"):
        start_experiment(engine, "second")
    with pytest.raises(Conflict, match="'test' is running"):
        run_transaction(engine, scenarios.delete_scenario, "home")
    with pytest.raises(Conflict, match="stop it first"):
        run_transaction(engine, experiments.delete_experiment, "test")
    with pytest.raises(NotFound):
        start_experiment(engine, "second", scenario="missing")
    assert not read_experiment(engine)["scenario_changed"]
    run_transaction(engine, scenarios.write_scenario, "home", {})
    assert read_experiment(engine)["scenario_changed"]


def test_a_variant_is_applied_atomically_and_once(engine, experiment):
    with pytest.raises(InvalidInput, match="expected one of z-control, b"):
        run_transaction(engine, experiments.stop_experiment, "test", "c")
    assert read_experiment(engine)["state"] == "running"
    for _ in range(2):
        run_transaction(engine, experiments.stop_experiment, "test", "b")
    scenario = run_transaction(engine, scenarios.get_scenario, "home")
    expected_filter = {"$and": [{"brand": "x"}, {"price": {"$lt": 9}}]}
    assert scenario.options == {"n": 3, "diversity": 0.5, "filter": expected_filter}
    assert scenario.version == 2
    results = read_experiment(engine)
    assert (results["applied"], results["scenario_changed"]) == ("b", False)
    with pytest.raises(Conflict, match="already been applied"):
        run_transaction(engine, experiments.stop_experiment, "test", "z-control")
    with pytest.raises(Conflict, match="has stopped"):
        start_experiment(engine)
    expose_user(engine, experiment, "u", 0)
    run_transaction(engine, experiments.delete_experiment, "test")
    expose_user(engine, experiment, "buffered", 0)
    start_experiment(engine)
    assert read_totals(engine) == [(0, 0, 0)] * 2


def test_clicks_count_until_the_stop(engine, experiment):
    expose_user(engine, experiment, "u", 1)
    list_id = show_list(engine, age=100, experiment_id=experiment.id, variant="b")
    run_transaction(engine, experiments.stop_experiment, "test")
    click = {"type": "click", "recommendation_id": list_id}
    write_events(
        engine,
        make_event("u", "a", timestamp=time.time() - 50, **click),
        make_event("u", "b", **click),
    )
    rollup.run_to_completion(engine)
    assert read_experiment(engine)["variants"]["b"]["metrics"]["clicks_per_user"]["mean"] == 1


def test_scenario_cannot_be_changed_so_that_a_running_variant_fails(engine):
    run_transaction(engine, scenarios.write_scenario, "home", {"strategy": "popular"})
    start_experiment(engine, variants={"control": {}, "b": {"options": {"rank_by": "revenue"}}})
    with pytest.raises(Conflict, match=r"variant 'b' .* would be invalid"):
        run_transaction(engine, scenarios.write_scenario, "home", {"strategy": "personal"})
