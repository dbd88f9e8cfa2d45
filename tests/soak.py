"""Soak test: write continuously at a constant data size, and print row counts and disk usage.

python -m tests.soak [MINUTES]
"""

import itertools
import sys
import time

from warmfm.config import Config
from warmfm.embedded_postgres.server import PostgresServer

from tests.acceptance.faults.traffic import TIMEOUT_SECONDS, seed_service
from tests.in_memory_service import make_items
from tests.postgres import execute_sql
from tests.service import Service

COUNTED_TABLES = "interactions", "items", "models", "parameters", "deltas", "changes", "jobs"
_TOTAL_BYTES_QUERY = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"


def run_churn_cycle(service, iteration, sleep_seconds=0.0):
    """Rewrite every item, add and delete interactions, and promote a new model."""
    service.client.add_items(
        item | {"attributes": {"iteration": iteration}} for item in make_items(20)
    )
    user_ids = [f"ua{index}" for index in range(20)]
    for user_id in user_ids:
        service.client.add_interactions([{"user_id": user_id, "item_id": "b0"}])
        service.wait_until_trained(TIMEOUT_SECONDS)
        time.sleep(sleep_seconds)
    # A deletion releases the user's parameter row, and a later training step allocates another if
    # it samples that user for replay. Deleting last keeps each model's row count deterministic.
    for user_id in user_ids:
        service.client.delete_interactions(user_id, "b0")
    service.retrain(force=True)


def get_storage_statistics(url):
    counts = {
        table: execute_sql(url, f"SELECT count(*) FROM {table}")[0][0] for table in COUNTED_TABLES
    }
    return counts | {"kB": int(execute_sql(url, _TOTAL_BYTES_QUERY)[0][0]) // 1000}


def print_table_row(cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main(minutes):
    with Service() as service:
        seed_service(service)
        url = PostgresServer(Config(data_dir=service.data_dir)).url
        start_time = time.monotonic()
        header = ["minute", *get_storage_statistics(url)]
        print_table_row(header)
        print_table_row(["---"] * len(header))
        for iteration in itertools.count():
            run_churn_cycle(service, iteration, sleep_seconds=1)
            elapsed_minutes = (time.monotonic() - start_time) / 60
            print_table_row([f"{elapsed_minutes:.1f}", *get_storage_statistics(url).values()])
            if elapsed_minutes > minutes:
                return


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 15)
