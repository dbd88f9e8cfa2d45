"""Functions that serve lists and report on them, directly through storage."""

import time
from datetime import UTC, datetime

from sqlalchemy import text
from warmfm.schemas.impressions import ShownList, create_recommendation_id
from warmfm.storage import impressions, reports, rollup
from warmfm.storage.connection import begin_snapshot, begin_transaction

DAY = 86_400
COUNTERS = ("requests", "impressions", "clicks", "purchases", "revenue")


def make_list(user_id="u", item_ids="abc", scenario="home", age=0.0, now=None, **fields):
    shown_at = round((now or time.time()) - age, 6)
    recommendation_id = create_recommendation_id(shown_at)
    return ShownList(recommendation_id, shown_at, scenario, user_id, list(item_ids), **fields)


def write_lists(engine, *lists):
    with begin_transaction(engine) as conn:
        impressions.write_lists(conn, lists)


def show_list(engine, *arguments, **fields):
    """Store a list, and return its id."""
    shown_list = make_list(*arguments, **fields)
    write_lists(engine, shown_list)
    return shown_list.id


def read_report(engine, *arguments, **options):
    rollup.run_to_completion(engine)
    with begin_snapshot(engine) as conn:
        return reports.read_report(conn, *arguments, **options)["scenarios"]


def read_totals(engine, scenario="home"):
    [report] = read_report(engine, scenario)
    return tuple(report[name] for name in COUNTERS)


def format_day(unix_seconds):
    return datetime.fromtimestamp(unix_seconds, UTC).date().isoformat()


def fetch_column(engine, query):
    with begin_snapshot(engine) as conn:
        return list(conn.scalars(text(query)))
