import pytest

from tests.acceptance.faults.traffic import seed_service
from tests.service import Service


@pytest.fixture(scope="package")
def seeded_service(postgres):
    """A service with data. Tests may retrain it and write to it, but must leave it running."""
    url = postgres.create_database()
    with Service(env={"WARMFM_DATABASE_URL": url}) as service:
        service.database_url = url
        seed_service(service)
        yield service
    postgres.drop_database(url)
