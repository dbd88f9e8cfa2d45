import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import text
from warmfm.errors import NotFound
from warmfm.ingest import interactions, settings, users
from warmfm.schemas.reports import ReportQuery
from warmfm.storage import attribution, event_log, maintenance, rollup, scenarios
from warmfm.storage.connection import begin_snapshot, begin_transaction

from tests.integration.impressions.shop import (
    COUNTERS,
    DAY,
    fetch_column,
    format_day,
    make_list,
    read_report,
    read_totals,
    show_list,
    write_lists,
)
from tests.integration.storage.queries import (
    expire_rows,
    list_interactions,
    make_event,
    purge_rows,
    write_events,
)


def make_click(list_id, user="u", item="a", **fields):
    return make_event(user, item, **{"type": "click", "recommendation_id": list_id} | fields)


def make_purchase(user="u", item="a", value=10, **fields):
    return make_event(user, item, type="purchase", value=value, **fields)


def compute_reference(lists, events):
    """Return the counters by scenario and day, straight from their definitions."""
    totals = defaultdict(Counter)

    def get_counters(shown_list):
        return totals[shown_list.scenario, format_day(shown_list.shown_at)]

    lists_by_id = {shown_list.id: shown_list for shown_list in lists}
    for shown_list in lists:
        get_counters(shown_list).update(requests=1, impressions=len(shown_list.item_ids))
    events = [event | {"time": datetime.fromisoformat(event["timestamp"])} for event in events]
    clicks = [
        event
        for event in events
        if event["type"] != "dislike"
        and (event["type"] != "rating" or event["value"] >= 4)
        and event["recommendation_id"] in lists_by_id
        and event["item_id"] in lists_by_id[event["recommendation_id"]].item_ids
    ]
    for list_id, _ in {(click["recommendation_id"], click["item_id"]) for click in clicks}:
        get_counters(lists_by_id[list_id]).update(clicks=1)
    for purchase in (event for event in events if event["type"] == "purchase"):
        candidates = [
            click
            for click in clicks
            if (click["user_id"], click["item_id"]) == (purchase["user_id"], purchase["item_id"])
            and 0 <= (purchase["time"] - click["time"]).total_seconds() <= 7 * DAY
        ]
        if candidates:
            last_click = sorted(candidates, key=lambda click: click["time"])[-1]
            revenue = (purchase["value"] or 0) * (purchase["quantity"] or 1)
            get_counters(lists_by_id[last_click["recommendation_id"]]).update(
                purchases=1, revenue=revenue
            )
    return {key: [counters[name] for name in COUNTERS] for key, counters in totals.items()}


@pytest.mark.parametrize("seed", range(4))
def test_rollup_matches_reference_for_any_order_of_events(engine, monkeypatch, seed):
    monkeypatch.setattr(rollup, "POSITIONS_PER_STEP", 25)
    monkeypatch.setattr(rollup, "LISTS_PER_STEP", 3)
    rng = random.Random(seed)
    user_ids = ["u1", "u2", "u3", "u4"]
    lists = [
        make_list(
            rng.choice([*user_ids, None]),
            rng.sample("abcd", rng.randrange(5)),
            rng.choice(["home", "cart"]),
            age=rng.randrange(3) * DAY,
        )
        for _ in range(16)
    ]
    list_ids = [shown_list.id for shown_list in lists] + [make_list().id, "junk", *[None] * 8]
    now = int(time.time()) - 1

    def make_random_event():
        event_type = rng.choice(["view", "click", "purchase", "purchase", "dislike", "rating"])
        return make_event(
            rng.choice(user_ids),
            rng.choice("abcd"),
            type=event_type,
            timestamp=now - rng.randrange(20) * DAY,  # whole days give ties and exact windows
            value=rng.choice([1, 4.5] if event_type == "rating" else [None, 2.25, 7]),
            quantity=rng.choice([None, 0.5, 3]),
            event_id=rng.choice([None, "e1", "e2"]),
            recommendation_id=rng.choice(list_ids),
        )

    written_lists = []
    for step in range(60):
        action = rng.random()
        if action < 0.25:
            written_lists.append(rng.choice(lists))  # also a second time, as after a lost commit
            write_lists(engine, written_lists[-1])
        elif action < 0.33:
            users.merge_users(engine, *rng.sample(user_ids, 2))
        elif action < 0.41:
            interactions.delete_pair(engine, rng.choice(user_ids), rng.choice("abcd"))
        elif action < 0.6:
            rollup.run_next_step(engine)
        else:
            write_events(engine, *(make_random_event() for _ in range(8)))
        if step % 15 == 14:
            expected = compute_reference(
                {shown_list.id: shown_list for shown_list in written_lists}.values(),
                list_interactions(engine),
            )
            assert expected == {
                (report["name"], day["date"]): [day[name] for name in COUNTERS]
                for report in read_report(engine)
                for day in report["days"]
            }
    assert sum(counters[-1] for counters in expected.values()) > 0


def test_later_click_takes_over_a_purchase_across_a_merge(engine):
    home = show_list(engine, "account")
    cart = show_list(engine, "visitor", scenario="cart")
    now = time.time()
    write_events(engine, make_purchase("account", value=0.1, quantity=3, timestamp=now - 10))
    assert read_totals(engine) == (1, 3, 0, 0, 0)
    write_events(engine, make_click(home, "account", timestamp=now - 30))
    write_events(engine, make_click(cart.upper(), "visitor", timestamp=now - 20))
    assert read_totals(engine) == (1, 3, 1, 1, 0.3)
    users.merge_users(engine, "visitor", "account")
    assert read_totals(engine) == (1, 3, 1, 0, 0)
    assert read_totals(engine, "cart") == (1, 3, 1, 1, 0.3)


def test_failed_and_concurrent_steps_count_nothing_twice(engine, monkeypatch):
    write_events(engine, make_click(show_list(engine)), make_purchase())
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(attribution, "attribute_purchases", lambda *_: 1 / 0)
        rollup.run_next_step(engine)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(rollup.run_to_completion, [engine] * 4))
    assert read_totals(engine) == (1, 3, 1, 1, 10)


def test_lists_and_rollup_do_not_need_the_write_lock_of_the_log(engine):
    shown_list = make_list()
    write_events(engine, make_click(shown_list.id))
    with begin_transaction(engine) as conn:
        event_log.lock_log(conn)
        write_lists(engine, shown_list)
        assert read_totals(engine) == (1, 3, 1, 0, 0)


def test_rollup_reads_no_interaction_before_the_first_list(engine):
    write_events(engine, make_purchase())
    rollup.run_to_completion(engine)
    with begin_snapshot(engine) as conn:
        assert rollup.read_cursor(conn) == (0, 0)
    assert read_report(engine) == []


def test_purge_subtracts_but_erasure_and_retention_keep_totals(engine):
    old = time.time() - 3 * DAY
    for user in ("expired", "erased", "purged"):
        timestamp = {"expired": old, "erased": None, "purged": old + 2.5 * DAY}[user]
        click = make_click(show_list(engine, user), user, timestamp=timestamp)
        write_events(engine, click, make_purchase(user, timestamp=timestamp))
    assert read_totals(engine) == (3, 9, 3, 3, 30)
    retention = {"retention_days": 2}
    settings.update_settings(engine, {"types": {"click": retention, "purchase": retention}})
    assert expire_rows(engine) > 0
    users.erase_user(engine, "erased")
    assert read_totals(engine) == (3, 9, 3, 3, 30)
    purge_rows(engine, timestamp_from=old + 2.4 * DAY, timestamp_to=old + 2.6 * DAY, force=True)
    assert read_totals(engine) == (3, 9, 2, 2, 20)


def test_changes_are_not_pruned_before_the_rollup_has_read_them(engine):
    write_events(engine, make_click(show_list(engine)))
    assert read_totals(engine)[2] == 1
    interactions.delete_pair(engine, "u", "a")
    with begin_transaction(engine) as conn:
        conn.execute(text("UPDATE changes SET created_at = now() - interval '30 days'"))
        maintenance.prune_expired_rows(conn)
    assert read_totals(engine)[2] == 0
    with begin_transaction(engine) as conn:
        maintenance.prune_expired_rows(conn)
    assert fetch_column(engine, "SELECT position FROM changes") == []


def test_report_has_rates_days_and_a_period(engine):
    first_list = make_list(age=2 * DAY, item_ids="abcd")
    write_lists(engine, first_list, make_list(), make_list(scenario="deleted"))
    write_events(engine, make_click(first_list.id), make_click(first_list.id, item="b"))
    write_events(engine, make_purchase(value=5, quantity=2))
    with begin_transaction(engine) as conn:
        scenarios.write_scenario(conn, "unused", {})
    deleted, home, unused = read_report(engine)
    assert (deleted["requests"], unused["requests"], unused["days"]) == (1, 0, [])
    rates = home["click_rate"], home["purchase_rate"], home["revenue_per_request"]
    assert rates == (2 / 7, 0.5, 5)
    first_day = format_day(first_list.shown_at)
    assert [day["revenue"] for day in home["days"]] == [10, 0]
    assert home["days"][0]["date"] == first_day

    def count_requests(**parameters):
        query = ReportQuery.model_validate(parameters)
        return read_report(engine, "home", query.start, query.end)[0]["requests"]

    assert count_requests(**{"from": first_day, "to": first_day}) == 1
    assert count_requests(to=f"{first_day}T00:00:00Z") == 0
    assert count_requests(**{"from": str(first_list.shown_at), "to": "9999-12-31"}) == 2
    with pytest.raises(NotFound):
        read_report(engine, "unknown")


def test_period_excludes_the_hour_at_its_end(engine):
    hour = datetime.now(UTC).replace(minute=0, second=0, microsecond=0)
    show_list(engine, now=hour.timestamp())
    for end, expected_count in (hour, 0), (hour + timedelta(seconds=1), 1):
        assert read_report(engine, "home", None, end)[0]["requests"] == expected_count
