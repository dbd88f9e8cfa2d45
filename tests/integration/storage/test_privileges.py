"""Databases that grant new tables to other roles by default."""

import pytest
from warmfm.config import Config
from warmfm.storage.backups import create_backup
from warmfm.storage.connection import open_database
from warmfm.storage.restores import restore_backup

from tests.integration.storage.queries import get_backup_path, load_format_0001
from tests.postgres import execute_sql

FORMAT_0001_PATH = get_backup_path(1)


def grant_by_default(url, grantee, scope=""):
    for kind in "TABLES", "SEQUENCES":
        execute_sql(url, f"ALTER DEFAULT PRIVILEGES {scope} GRANT ALL ON {kind} TO {grantee}")


def list_shared_relations(url):
    query = """
        SELECT DISTINCT relname FROM pg_class, aclexplode(relacl)
        WHERE relnamespace = 'public'::regnamespace AND grantee <> relowner ORDER BY 1
    """
    return [name for (name,) in execute_sql(url, query)]


@pytest.mark.parametrize("scope", ["", "IN SCHEMA public"])
def test_only_the_owner_can_access_new_or_restored_tables(create_role, empty_url, tmp_path, scope):
    grant_by_default(empty_url, f"{create_role()}, PUBLIC", scope)
    execute_sql(empty_url, "CREATE TABLE unrelated (id serial)")
    config = Config(database_url=empty_url)
    with open_database(config) as engine:
        assert list_shared_relations(empty_url) == ["unrelated", "unrelated_id_seq"]
        create_backup(config, engine, tmp_path / "backup")
        for path in tmp_path / "backup", FORMAT_0001_PATH:
            restore_backup(config, engine, path)
            assert list_shared_relations(empty_url) == ["unrelated", "unrelated_id_seq"]


def test_an_upgrade_revokes_default_grants_and_keeps_deliberate_ones(create_role, empty_url):
    grant_by_default(empty_url, create_role(), "IN SCHEMA public")
    load_format_0001(empty_url)
    execute_sql(empty_url, f"GRANT SELECT ON items TO {create_role()}")
    assert "keys" in list_shared_relations(empty_url)
    config = Config(database_url=empty_url)
    with open_database(config) as engine:
        assert list_shared_relations(empty_url) == ["items"]
        restore_backup(config, engine, FORMAT_0001_PATH, overwrite=True)
        assert list_shared_relations(empty_url) == ["items"]
