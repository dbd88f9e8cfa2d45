"""Functions that write to and read from the database in storage tests."""

import json
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter
from warmfm.config import Config
from warmfm.embedded_postgres import binaries
from warmfm.ingest import interactions, records
from warmfm.schemas.event_log import unpack_names
from warmfm.schemas.jobs import PurgeRequest, validate_options
from warmfm.schemas.records import Interaction, Item, User
from warmfm.storage import event_log, purges, retention
from warmfm.storage.connection import begin_snapshot, begin_transaction, get_database_url
from warmfm.storage.interactions import read_interaction_page
from warmfm.storage.records import get_record, stream_records

_INTERACTIONS_ADAPTER = TypeAdapter(list[Interaction])
_RECORD_ADAPTERS = {"item": TypeAdapter(list[Item]), "user": TypeAdapter(list[User])}


def make_event(user="u", item="i", **fields):
    return {"user_id": user, "item_id": item, **fields}


def write_events(engine, *events):
    return interactions.write_batch(engine, _INTERACTIONS_ADAPTER.validate_python(events))


def write_records(engine, entity_type, *batch, write_function=records.replace_records):
    return write_function(engine, entity_type, _RECORD_ADAPTERS[entity_type].validate_python(batch))


def purge_rows(engine, **request):
    options = purges.PurgeOptions.parse_request(validate_options(PurgeRequest, request))
    with begin_transaction(engine) as conn:
        return purges.purge_interactions(conn, options)


def expire_rows(engine):
    """Apply retention until no row is due, and return the number of batches."""
    for batch_count in range(1_000):
        if not retention.expire_next_batch(engine):
            return batch_count
    raise AssertionError("retention did not finish within 1,000 batches")


def read_record(engine, entity_type, id):
    with begin_snapshot(engine) as conn:
        return json.loads(get_record(conn, entity_type, id))


def list_ids(engine, entity_type):
    with begin_snapshot(engine) as conn:
        chunks = stream_records(conn, entity_type)
        return [json.loads(record)["id"] for chunk in chunks for record in chunk]


def list_interactions(engine, user=None):
    with begin_snapshot(engine) as conn:
        return read_interaction_page(conn, user, 100_000, None)[0]


def list_user_items(engine, user):
    return [row["item_id"] for row in list_interactions(engine, user)]


def read_all_batches(engine):
    with begin_snapshot(engine) as conn:
        return list(event_log.read_all_batches(conn))


def get_head_cursor(engine):
    return read_all_batches(engine)[-1].cursor


def read_batch_since(engine, cursor, limit=1_000):
    with begin_snapshot(engine) as conn:
        return event_log.read_next_batch(conn, cursor, limit)


class LogRow(NamedTuple):
    user: str
    item: str
    type: str
    is_expired: bool = False


def unpack_rows(columns):
    """Return the rows of `columns`, an InteractionColumns or None, by position."""
    if columns is None:
        return {}
    names = map(unpack_names, (columns.user_ids, columns.item_ids, columns.types))
    rows = map(LogRow, *names, columns.is_expired.tolist(), strict=True)
    return dict(zip(columns.positions.tolist(), rows, strict=True))


def dump_database(engine):
    executable = binaries.get_bin_directory(Config()) / "pg_dump"
    return subprocess.run(
        [executable, get_database_url(engine).replace(" ", "%20")], capture_output=True, check=True
    ).stdout


def get_backup_path(format_version):
    return Path(__file__).parents[2] / f"fixtures/format-{format_version:04}.dump"


def load_format_0001(url, path=None):
    """Load the tables and rows of release 0.1.0 into an empty database, without migrating it."""
    directory = binaries.get_bin_directory(Config())
    options = "--no-owner", "--file=-", path or get_backup_path(1)
    script = subprocess.check_output([directory / "pg_restore", *options])
    script = script.replace(b"SET transaction_timeout = 0;", b"")  # unknown before Postgres 17
    script += b"UPDATE public.lease SET expires_at = 'epoch';"  # whatever the clock's date is
    command = [directory / "psql", "-X", "--set=ON_ERROR_STOP=1", url]
    subprocess.run(command, input=script, capture_output=True, check=True)


def wait_until(predicate, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline, f"no result within {timeout_seconds} seconds"
        time.sleep(0.02)
