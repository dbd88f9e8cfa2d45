"""One Postgres server for a test run, which clones fresh databases from a migrated template."""

import os
import tempfile
import uuid
from contextlib import contextmanager

import psycopg
from sqlalchemy import make_url
from warmfm.config import Config
from warmfm.embedded_postgres import lifecycle
from warmfm.storage.connection import open_database


def execute_sql(url, statement, *arguments):
    """Run `statement` on a new connection, and return its rows, or None if it has no result."""
    with psycopg.connect(url, autocommit=True, prepare_threshold=None) as conn:
        cursor = conn.execute(statement, arguments or None)
        return None if cursor.description is None else cursor.fetchall()


class Postgres:
    def __init__(self, url):
        self.url = url
        self._database_urls = set()
        self._template_url = self.create_database(migrated=False)
        with open_database(Config(database_url=self._template_url)):
            pass

    def create_database(self, migrated=True):
        """Create a database and return its URL."""
        name = f"test_{uuid.uuid4().hex}"
        template = make_url(self._template_url).database if migrated else "template0"
        self.execute(f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY FILE_COPY")
        url = make_url(self.url).set(database=name).render_as_string(hide_password=False)
        self._database_urls.add(url)
        return url

    def drop_database(self, url):
        self.execute(f"DROP DATABASE IF EXISTS {make_url(url).database} WITH (FORCE)")
        self._database_urls.discard(url)

    def drop_all_databases(self):
        for url in list(self._database_urls):
            self.drop_database(url)

    def execute(self, statement):
        execute_sql(self.url, statement)


@contextmanager
def run_shared_postgres():
    """Yield the server at WARMFM_TEST_DATABASE_URL if it is set, else an embedded one."""
    if url := os.environ.get("WARMFM_TEST_DATABASE_URL"):
        postgres = Postgres(url)
        yield postgres
        postgres.drop_all_databases()
        return
    with (
        tempfile.TemporaryDirectory() as directory,
        lifecycle.run_embedded_postgres(Config(data_dir=directory)) as url,
    ):
        postgres = Postgres(url)
        postgres.execute("ALTER SYSTEM SET fsync = off")
        postgres.execute("SELECT pg_reload_conf()")
        yield postgres
