import uuid

import pytest

from tests.integration.storage.queries import load_format_0001


@pytest.fixture
def empty_url(postgres):
    url = postgres.create_database(migrated=False)
    yield url
    postgres.drop_database(url)


@pytest.fixture
def format_0001_url(empty_url):
    load_format_0001(empty_url)
    return empty_url


@pytest.fixture
def create_role(postgres):
    """Request it before any database fixture, so that the roles outlive their grants."""
    roles = []

    def create_unique_role():
        roles.append(f'"Role {uuid.uuid4().hex}"')
        postgres.execute(f"CREATE ROLE {roles[-1]}")
        return roles[-1]

    yield create_unique_role
    for role in roles:
        postgres.execute(f"DROP ROLE {role}")
