"""Database fixtures: each test gets a fresh database on one shared Postgres server."""

import time

import pytest
from threadpoolctl import threadpool_limits
from warmfm.schemas.timestamps import SECONDS_PER_DAY
from warmfm.storage.connection import create_database_engine

from tests.postgres import run_shared_postgres
from tests.service import make_service, service  # noqa: F401

_MIDNIGHT_MARGIN_SECONDS = 90  # longer than the timeout of `Service.wait_until`


@pytest.fixture(scope="session", autouse=True)
def _single_threaded_blas():
    """As in the service's processes. BLAS threads spin on small matrices when the CPU is busy."""
    with threadpool_limits(1):
        yield


@pytest.fixture
def single_utc_day():
    """For a test that depends on the current date: near midnight, start it on the next day."""
    remaining_seconds = -time.time() % SECONDS_PER_DAY
    if remaining_seconds < _MIDNIGHT_MARGIN_SECONDS:
        time.sleep(remaining_seconds + 1)


@pytest.fixture(scope="session")
def postgres():
    with run_shared_postgres() as server:
        yield server


@pytest.fixture
def database_url(postgres):
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture
def engine(database_url):
    engine = create_database_engine(database_url)
    yield engine
    engine.dispose()
