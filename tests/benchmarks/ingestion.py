"""Ingestion over HTTP, beside bare inserts into the same tables on the same Postgres.

    python -m tests.benchmarks.ingestion [options of `warmfm serve`]

The service runs as by default, trainer included, and commits are durable. Every interaction has
an event id. Rounds alternate between the two sides, and each figure is a median.
"""

import asyncio
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context

import psycopg
import uvicorn
import uvloop
from fastapi import FastAPI
from warmfm.config import Config
from warmfm.embedded_postgres import lifecycle
from warmfm.storage.connection import create_database_engine

from tests.postgres import Postgres
from tests.service import Service, find_free_port

ROUNDS = 5
BATCHED_ROWS = 40_000
SINGLE_ROWS = 3_200
CLIENTS = 64
COLUMNS = ("user_id", "item_id", "type", "timestamp", "event_id")
BATCH_INSERT_SQL = """
WITH reserved AS (
    UPDATE log SET position = position + cardinality(%(user_id)b::text[]) RETURNING position
)
INSERT INTO interactions (position, user_id, item_id, type, occurred_at, event_id)
SELECT reserved.position - row_number + 1, user_id, item_id, type, time::timestamptz, event_id
FROM reserved, unnest(
    %(user_id)b::text[], %(item_id)b::text[], %(type)b::text[], %(timestamp)b::text[],
    %(event_id)b::text[]
) WITH ORDINALITY AS batch (user_id, item_id, type, time, event_id, row_number)
"""
SINGLE_INSERT_SQL = """
WITH reserved AS (UPDATE log SET position = position + 1 RETURNING position)
INSERT INTO interactions (position, user_id, item_id, type, occurred_at, event_id)
SELECT position, %(user_id)s, %(item_id)s, %(type)s, %(timestamp)s, %(event_id)s FROM reserved
"""
_rng = random.Random(0)
_event_counter = itertools.count()


def generate_batches(row_count, batch_size):
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())

    def make_interaction():
        user = _rng.randrange(50_000)
        item = int(20_000 * _rng.random() ** 3)
        values = f"user-{user}", f"sku/{item}", "view", now, f"event-{next(_event_counter)}"
        return dict(zip(COLUMNS, values, strict=True))

    return [[make_interaction() for _ in range(batch_size)] for _ in range(row_count // batch_size)]


def time_sql_inserts(url, statement, parameters, client_count=1):
    def run_client(conn, partition):
        for entry in partition:
            conn.execute(statement, entry)

    with ExitStack() as stack, ThreadPoolExecutor(client_count) as pool:
        conns = [
            stack.enter_context(psycopg.connect(url, autocommit=True)) for _ in range(client_count)
        ]
        partitions = [parameters[offset::client_count] for offset in range(client_count)]
        start = time.perf_counter()
        list(pool.map(run_client, conns, partitions))
        return time.perf_counter() - start


def time_http_writes(port, key, batches, client_count):
    """Time the writes over raw sockets: an HTTP library would use more CPU than the server."""
    request_head = (
        f"POST /v1/interactions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
        "Content-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    ).encode()
    bodies = [json.dumps(batch).encode() for batch in batches]
    requests = iter([request_head % len(body) + body for body in bodies])

    async def run_client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for request in requests:
            writer.write(request)
            headers = await reader.readuntil(b"\r\n\r\n")
            length = int(headers.lower().partition(b"content-length:")[2].split()[0])
            body = await reader.readexactly(length)
            assert headers.startswith(b"HTTP/1.1 200"), body
        writer.close()

    async def time_clients():
        start = time.perf_counter()
        await asyncio.wait_for(asyncio.gather(*(run_client() for _ in range(client_count))), 300)
        return time.perf_counter() - start

    return uvloop.run(time_clients())


def serve_one_commit_per_request(url, port):
    app = FastAPI()
    engine = create_database_engine(url).execution_options(isolation_level="AUTOCOMMIT")

    @app.post("/v1/interactions")
    def insert_interaction(batch: list[dict]):
        with engine.connect() as conn:
            conn.exec_driver_sql(SINGLE_INSERT_SQL, batch[0])

    uvicorn.run(app, port=port, log_level="error", access_log=False)


def print_comparison(name, baseline_name, row_count, batch_size, time_warmfm, baseline):
    seconds = []
    for _ in range(ROUNDS):
        batches = generate_batches(row_count, batch_size)
        seconds.append((time_warmfm(batches), baseline(batches)))
    rates = [
        f"{row_count / statistics.median(durations):,.0f}"
        for durations in zip(*seconds, strict=True)
    ]
    ratio = statistics.median(
        baseline_seconds / warmfm_seconds for warmfm_seconds, baseline_seconds in seconds
    )
    print(f"| {name} | {rates[0]} | {baseline_name} | {rates[1]} | {ratio:.2f} |", flush=True)


def compare_with_baselines(service, baseline_url, baseline_port):
    def make_service_timer(client_count):
        def time_service(batches):
            seconds = time_http_writes(service.port, service.key, batches, client_count)
            # Wait for background work, which would otherwise slow the baseline.
            service.recommend_ids()
            if "--no-trainer" not in service.arguments:
                service.wait_until_trained(600)
            return seconds

        return time_service

    def time_batch_inserts(client_count, batches):
        columns = [{name: [row[name] for row in batch] for name in COLUMNS} for batch in batches]
        return time_sql_inserts(baseline_url, BATCH_INSERT_SQL, columns, client_count)

    def time_http_baseline(batches):
        return time_http_writes(baseline_port, "-", batches, CLIENTS)

    def time_single_inserts(batches):
        return time_sql_inserts(baseline_url, SINGLE_INSERT_SQL, [row for (row,) in batches])

    baselines = {
        "FastAPI, a commit per request": time_http_baseline,
        "one connection, a commit per row, no HTTP": time_single_inserts,
    }
    print("| Work | Rows/s | Peer | Its rows/s | Ratio |\n|---|---|---|---|---|")
    for batch_size, client_count in ((1_000, 1), (5_000, 1), (1_000, 4)):
        name = f"Batches of {batch_size:,}, {client_count} at a time"
        print_comparison(
            name,
            "bare `unnest`",
            BATCHED_ROWS,
            batch_size,
            make_service_timer(client_count),
            partial(time_batch_inserts, client_count),
        )
    for name, baseline in baselines.items():
        print_comparison(
            f"Single events, {CLIENTS} clients",
            name,
            SINGLE_ROWS,
            1,
            make_service_timer(CLIENTS),
            baseline,
        )


def main():
    with (
        tempfile.TemporaryDirectory() as directory,
        lifecycle.run_embedded_postgres(Config(data_dir=directory)) as url,
    ):
        postgres = Postgres(url)
        port = find_free_port()
        arguments = postgres.create_database(), port
        baseline = get_context("spawn").Process(target=serve_one_commit_per_request, args=arguments)
        baseline.start()
        try:
            env = {"WARMFM_DATABASE_URL": postgres.create_database()}
            with Service(*sys.argv[1:], env=env) as service:
                compare_with_baselines(service, *arguments)
        finally:
            baseline.terminate()
            baseline.join()


if __name__ == "__main__":
    main()
