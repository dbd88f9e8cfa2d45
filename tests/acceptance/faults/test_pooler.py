"""Role defaults, backups and restores behind PgBouncer in transaction mode."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text
from warmfm.config import Config
from warmfm.storage import api_keys
from warmfm.storage.backups import create_backup
from warmfm.storage.connection import begin_transaction, open_database
from warmfm.storage.restores import restore_backup

from tests.acceptance.faults.cluster import run_pooled_cluster
from tests.integration.storage.queries import (
    get_backup_path,
    list_interactions,
    list_user_items,
    make_event,
    write_events,
)
from tests.integration.storage.role_defaults import UNUSUAL_SETTINGS, set_role_defaults

pytestmark = pytest.mark.slow


def test_role_defaults_backups_and_restores_work_behind_pgbouncer(tmp_path):
    path = tmp_path / "backup"
    with run_pooled_cluster() as cluster:
        defaults = UNUSUAL_SETTINGS | {"statement_timeout": "1s", "synchronous_commit": "off"}
        set_role_defaults(cluster.direct_url, defaults)
        config = Config(database_url=cluster.pooled_url)
        with open_database(config) as engine, ThreadPoolExecutor(1) as pool:
            with begin_transaction(engine) as conn:
                conn.execute(text("SELECT pg_sleep(1.1)"))
                assert conn.scalar(text("SHOW synchronous_commit")) == "on"
                assert api_keys.create_key(conn, "read")[0].created_at.tzinfo
            restore_backup(config, engine, get_backup_path(1))
            assert list_user_items(engine, "account") == ["item/0"]
            for _ in range(3):  # pg_dump leaves its session settings on pooled connections
                future = pool.submit(create_backup, config, engine, path)
                while not future.done():
                    write_events(engine, make_event("靴", value=0.25))
                expected = list_interactions(engine)[: future.result().interactions]
                restore_backup(config, engine, path, overwrite=True)
                assert list_interactions(engine) == expected
