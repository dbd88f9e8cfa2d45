import io
import json
from datetime import datetime

import pytest
from sqlalchemy import text
from warmfm.config import Config
from warmfm.files.writers import write_blocks
from warmfm.ingest import settings, users
from warmfm.schemas.experiments import ExperimentDefinition
from warmfm.storage import (
    experiments,
    impression_exports,
    impression_partitions,
    impression_retention,
    impressions,
    rollup,
    scenarios,
)
from warmfm.storage.backups import create_backup
from warmfm.storage.connection import begin_snapshot, begin_transaction
from warmfm.storage.restores import restore_backup
from warmfm.storage.user_exports import write_user_export

from tests.integration.impressions.shop import (
    DAY,
    fetch_column,
    make_list,
    read_totals,
    show_list,
    write_lists,
)
from tests.integration.storage.queries import dump_database, make_event, write_events


def write_order(engine, user_id, **list_fields):
    """Show a list to `user_id`, who buys its item b for 10."""
    list_id = show_list(engine, user_id, **list_fields)
    purchase = make_event(user_id, "b", type="purchase", value=10, recommendation_id=list_id)
    write_events(engine, purchase)
    return list_id


def start_experiment(engine):
    """Return the id of the experiment `test`."""
    definition = ExperimentDefinition(scenario="home", variants={"control": {}, "b": {}})
    with begin_transaction(engine) as conn:
        scenarios.write_scenario(conn, "home", {})
        return experiments.start_experiment(conn, "test", definition).id


def expire_impressions(engine):
    while impression_retention.expire_next_batch(engine):
        pass


def test_erasure_covers_merged_ids_derived_rows_and_buffered_lists(engine):
    for user_id in ("secret-visitor", "secret-account", "other"):
        write_order(engine, user_id)
    rollup.run_to_completion(engine)
    users.merge_users(engine, "secret-visitor", "secret-account")
    buffered_lists = make_list("secret-visitor"), make_list("secret-account"), make_list(None)
    users.erase_user(engine, "secret-account")
    write_lists(engine, *buffered_lists)
    assert b"secret-" not in dump_database(engine)
    assert read_totals(engine) == (4, 12, 3, 3, 30)
    show_list(engine, "secret-account", age=-60)  # a later request starts the id afresh
    assert read_totals(engine)[0] == 5


def test_user_export_has_the_lists_clicks_and_purchases_of_merged_ids(engine):
    list_id = write_order(engine, "visitor")
    write_order(engine, "other")
    users.merge_users(engine, "visitor", "account")
    rollup.run_to_completion(engine)
    with begin_snapshot(engine) as conn, io.BytesIO() as file:
        write_user_export(conn, "account", file)
        export = json.loads(file.getvalue())
    [shown], [click], [purchase] = (export[table] for table in impressions.USER_TABLES)
    assert {row["recommendation_id"] for row in (shown, click, purchase)} == {list_id}
    assert (shown["item_ids"], click["rank"], purchase["revenue"]) == (["a", "b", "c"], 2, 10)


def test_restore_brings_back_lists_but_not_erased_users(engine, tmp_path):
    write_order(engine, "buyer", age=2 * DAY)
    show_list(engine, "secret")  # known from an impression only
    rollup.run_to_completion(engine)
    write_order(engine, "late")
    create_backup(Config(), engine, tmp_path / "backup")
    users.erase_user(engine, "secret")
    write_order(engine, "lost", age=DAY)
    with begin_transaction(engine) as conn:
        conn.execute(text(f"DROP TABLE {impression_partitions.list_partitions(conn)[0]}"))
    assert (
        restore_backup(Config(), engine, tmp_path / "backup", overwrite=True).erased_id_count == 1
    )
    assert fetch_column(engine, "SELECT user_id FROM impressions ORDER BY id") == ["buyer", "late"]
    assert read_totals(engine) == (3, 9, 2, 2, 20)


@pytest.mark.usefixtures("single_utc_day")
def test_retention_drops_counted_days_and_keeps_totals(engine):
    settings.update_settings(engine, {"impressions": {"retention_days": 2}})
    experiment_id = start_experiment(engine)
    write_order(engine, "old", age=3 * DAY, experiment_id=experiment_id + 1)  # a deleted one
    write_order(engine, "tested", age=3 * DAY, experiment_id=experiment_id, variant="b")
    write_order(engine, "new", age=2 * DAY)
    expire_impressions(engine)
    assert fetch_column(engine, "SELECT count(*) FROM impressions") == [3]  # not yet counted
    assert read_totals(engine) == (3, 9, 3, 3, 30)
    with begin_snapshot(engine) as reader:
        reader.execute(text("TABLE impressions"))
        expire_impressions(engine)  # gives up, instead of blocking every later query
        assert fetch_column(engine, "SELECT count(*) FROM impressions") == [3]
    with begin_transaction(engine) as conn:
        conn.execute(
            text("""
                UPDATE clicks SET received_at = now() - interval '18 days' WHERE user_id <> 'new';
                UPDATE purchases SET purchased_at = now() - interval '10 days'
                WHERE user_id <> 'new'
            """)
        )
    expire_impressions(engine)
    remaining_users = [
        fetch_column(engine, f"SELECT user_id FROM {table} ORDER BY 1")
        for table in impressions.USER_TABLES
    ]
    assert remaining_users == [["new"], ["new", "tested"], ["new"]]
    assert read_totals(engine) == (3, 9, 3, 3, 30)


def test_new_partition_gets_no_default_grants(engine):
    with begin_transaction(engine) as conn:
        conn.execute(text("ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC"))
    show_list(engine)
    query = """
        SELECT has_table_privilege('public', inhrelid, 'SELECT') FROM pg_inherits
        WHERE inhparent = 'impressions'::regclass
    """
    assert fetch_column(engine, query) == [False]


@pytest.mark.parametrize("scenario", ["home", "unused"])
def test_export_has_a_row_for_each_impression(engine, tmp_path, scenario):
    item_ids = ['"a",\\{é}', "b"]
    assignment = {"experiment_id": start_experiment(engine), "variant": "control"}
    list_id = write_order(engine, "visitor", item_ids=item_ids, first_rank=11, **assignment)
    show_list(engine, scenario="cart")
    show_list(engine, age=2 * DAY)
    users.merge_users(engine, "visitor", "account")
    rollup.run_to_completion(engine)
    path = tmp_path / "impressions.jsonl"
    with begin_snapshot(engine) as conn:
        [start] = fetch_column(engine, "SELECT now() - interval '1 day'")
        write_blocks(impression_exports.stream_impression_blocks(conn, scenario, start, None), path)
    rows = sorted(map(json.loads, path.read_text().splitlines()), key=lambda row: row["rank"])
    [shown_at] = fetch_column(engine, f"SELECT shown_at FROM impressions WHERE id = '{list_id}'")
    assert all(datetime.fromisoformat(row.pop("timestamp")) == shown_at for row in rows)
    shared = {
        "recommendation_id": list_id,
        "scenario": "home",
        "experiment": "test",
        "variant": "control",
        "user_id": "account",
    }
    expected = [
        shared | {"rank": 11, "item_id": item_ids[0], "clicks": 0, "purchases": 0, "revenue": 0},
        shared | {"rank": 12, "item_id": "b", "clicks": 1, "purchases": 1, "revenue": 10},
    ]
    assert rows == (expected if scenario == "home" else [])
