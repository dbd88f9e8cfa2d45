"""Trackers on one database stand for the workers of several replicas."""

import asyncio
import time

import pytest
from prometheus_client import REGISTRY
from sqlalchemy import text
from structlog.testing import capture_logs
from warmfm import limits
from warmfm.errors import Unavailable
from warmfm.ingest import users
from warmfm.schemas.requests import RecommendationRequest
from warmfm.schemas.settings import Settings
from warmfm.serving.impressions import buffer, follower
from warmfm.serving.impressions.tracker import ImpressionTracker
from warmfm.storage import rollup
from warmfm.storage.connection import begin_transaction
from warmfm.trainer.item_penalties import update_penalties

from tests.in_memory_service import InMemoryService
from tests.integration.impressions.shop import DAY, fetch_column, make_list, write_lists
from tests.integration.storage.queries import make_event, write_events

CAP = {"impressions": 2, "days": 14}


@pytest.fixture
def shop():
    """Its items rank in the order a to e for any user."""
    events = [
        {"user_id": f"other{number}", "item_id": item_id}
        for index, item_id in enumerate("abcde")
        for number in range(10 - index)
    ]
    return InMemoryService([{"id": item_id} for item_id in "abcde"], events, train=False)


def recommend_items(tracker, shop, scenario="home", **options):
    request = RecommendationRequest(**options)
    return tracker.recommend_items(shop.recommender, request, scenario)


def list_capped_items(tracker, shop, user_id="u"):
    """Return the items that a capped request omits, without logging its list."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracker.buffer, "add_list", lambda *_: None)
        response = recommend_items(
            tracker, shop, user_id=user_id, frequency_cap=CAP, include_seen=True
        )
    return "".join(sorted(set("abcde") - {item["id"] for item in response["items"]}))


def synchronize_trackers(*trackers):
    for tracker in trackers:
        asyncio.run(tracker.buffer.flush_lists())
    with capture_logs() as logs:
        for tracker in trackers:
            asyncio.run(tracker.follow_to_head())
    assert not logs


def test_pages_are_logged_with_their_ranks_at_a_graceful_stop(engine, shop):
    tracker = ImpressionTracker(engine)

    async def serve_pages():
        async with tracker.run_in_background():
            first_page = recommend_items(tracker, shop, n=2)
            return first_page, recommend_items(tracker, shop, n=2, cursor=first_page["next"])

    expected = [
        [page["recommendation_id"], None, first_rank, [item["id"] for item in page["items"]]]
        for page, first_rank in zip(asyncio.run(serve_pages()), (1, 3), strict=True)
    ]
    query = "SELECT json_build_array(id, user_id, first_rank, item_ids) FROM impressions"
    assert fetch_column(engine, f"{query} ORDER BY position") == expected


def test_buffer_survives_a_lost_commit_and_counts_what_it_drops(engine, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BUFFERED_IMPRESSIONS", 9)
    monkeypatch.setattr(buffer, "_MAX_BATCH_LISTS", 2)
    impression_buffer = buffer.ImpressionBuffer(engine)
    dropped_count = REGISTRY.get_sample_value("warmfm_impression_lists_dropped_total")
    lists = [make_list() for _ in range(5)]
    for shown_list in lists:
        impression_buffer.add_list(shown_list)
    assert REGISTRY.get_sample_value("warmfm_impression_lists_dropped_total") == dropped_count + 2

    def commit_and_fail(batch, _):
        write_lists(engine, *batch)
        raise Unavailable("the connection was lost")

    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(impression_buffer, "_write_batch", commit_and_fail)
        asyncio.run(impression_buffer.flush_lists())
    asyncio.run(impression_buffer.flush_lists())
    stored_ids = fetch_column(engine, "SELECT id::text FROM impressions ORDER BY position")
    assert stored_ids == [shown_list.id for shown_list in lists[:3]]
    impression_buffer.release_written_lists(2)
    assert impression_buffer.get_user_lists("u") == lists[2:3]


def test_cap_counts_each_impression_once_on_every_worker(engine, shop):
    first, second = ImpressionTracker(engine), ImpressionTracker(engine)
    write_lists(engine, make_list(item_ids="abcde", age=15 * DAY), make_list(None, "abcde"))
    recommend_items(first, shop, user_id="u", candidates=["a", "b"])
    asyncio.run(first.buffer.flush_lists())
    asyncio.run(first._follower.follow_to_head())  # the list is now in the buffer and in the ring
    assert list_capped_items(first, shop) == ""
    recommend_items(first, shop, "cart", user_id="u", candidates=["a", "c"])
    assert list_capped_items(first, shop) == "a"
    synchronize_trackers(first, second)
    assert list_capped_items(first, shop) == list_capped_items(second, shop) == "a"
    assert list_capped_items(second, shop, "someone") == ""


def test_cap_counts_lists_that_an_outage_kept_from_being_read_back(engine, shop, monkeypatch):
    tracker = ImpressionTracker(engine)
    for _ in range(2):
        recommend_items(tracker, shop, user_id="u", candidates=["a"])

    def refuse_connection(_):
        raise Unavailable("the database is down")

    monkeypatch.setattr(follower, "begin_snapshot", refuse_connection)
    synchronize_trackers(tracker)
    assert list_capped_items(tracker, shop) == "a"


def test_click_resets_the_cap(engine, shop):
    tracker = ImpressionTracker(engine)
    now = time.time()
    write_lists(engine, *(make_list(age=age) for age in (30, 20, 10)))
    synchronize_trackers(tracker)
    shop.add_batch(
        events=[
            make_event(item="a", type="click", timestamp=now - 15),
            make_event(item="b", type="click", timestamp=now - 25),
            make_event(item="c", type="rating", value=1, timestamp=now),
        ]
    )
    assert list_capped_items(tracker, shop) == "bc"
    recommend_items(tracker, shop, user_id="u", candidates=["a"], include_seen=True)
    assert list_capped_items(tracker, shop) == "abc"


def test_click_with_a_truncated_timestamp_resets_the_cap(engine, shop):
    tracker = ImpressionTracker(engine)
    second = int(time.time()) - 10
    write_lists(engine, *(make_list(now=second + delay) for delay in (0.1, 0.2)))
    synchronize_trackers(tracker)
    shop.add_batch(events=[make_event(item="a", type="click", timestamp=second)])
    assert list_capped_items(tracker, shop) == "bc"


def test_cap_follows_merges_and_erasures_also_after_a_restart(engine, shop):
    tracker = ImpressionTracker(engine)
    write_lists(engine, make_list("visitor", "ab", age=5), make_list("u", "ac", age=5))
    synchronize_trackers(tracker)
    late_list = make_list("visitor", "c", age=1)
    users.merge_users(engine, "visitor", "u")
    write_lists(engine, late_list, make_list("visitor", "b", age=-1))
    restarted = ImpressionTracker(engine)
    synchronize_trackers(tracker, restarted)
    for worker in tracker, restarted:
        assert list_capped_items(worker, shop) == "ac"
        assert list_capped_items(worker, shop, "visitor") == ""
    users.erase_user(engine, "u")
    synchronize_trackers(tracker)
    assert list_capped_items(tracker, shop) == ""


def test_older_lists_are_loaded_once_any_worker_uses_a_cap(engine, shop, monkeypatch):
    monkeypatch.setattr(follower, "STANDBY_CAPACITY", 3)
    write_lists(engine, make_list(age=2), make_list(age=1), *(make_list("v") for _ in range(3)))
    first, second = ImpressionTracker(engine), ImpressionTracker(engine)
    synchronize_trackers(first, second)
    assert list_capped_items(second, shop) == ""
    recommend_items(first, shop, user_id="w", frequency_cap=CAP)
    synchronize_trackers(first, second)
    assert list_capped_items(second, shop) == "abc"


def test_cap_is_reloaded_after_a_restore(engine, shop):
    tracker = ImpressionTracker(engine)
    write_lists(engine, make_list(age=2), make_list(age=1))
    synchronize_trackers(tracker)
    with begin_transaction(engine) as conn:
        conn.execute(text("UPDATE log SET token = gen_random_uuid()"))
        conn.execute(text("UPDATE impressions SET item_ids = '{e}'"))
    synchronize_trackers(tracker, tracker)
    assert list_capped_items(tracker, shop) == "e"


def test_readers_skip_positions_whose_lists_are_gone(engine, shop):
    lists = make_list(age=2), make_list(age=1)
    write_lists(engine, *lists)
    write_events(engine, make_event("other", "a", recommendation_id=lists[0].id))
    rollup.run_to_completion(engine)
    users.erase_user(engine, "u")
    update_penalties(engine)
    tracker = ImpressionTracker(engine)
    synchronize_trackers(tracker)
    assert list_capped_items(tracker, shop) == ""


def test_ignored_item_loses_rank_in_its_scenario_only(engine, shop):
    tracker = ImpressionTracker(engine)
    lists = [make_list(f"u{number}", "abcde") for number in range(200)]
    write_lists(engine, *lists, *(make_list(None, "abcde", "untracked") for _ in range(200)))
    clicks = [
        make_event(entry.user_id, "bcde"[index % 4], type="click", recommendation_id=entry.id)
        for index, entry in enumerate(lists)
    ]
    write_events(engine, *clicks)
    rollup.run_to_completion(engine)
    update_penalties(engine)
    synchronize_trackers(tracker)

    def list_items(scenario="home", **options):
        items = recommend_items(tracker, shop, scenario, **options)["items"]
        return "".join(item["id"] for item in items)

    assert list_items() == "bcdea"
    assert list_items("untracked") == list_items(strategy="popular") == "abcde"
    assert list_items(pins=[{"item_id": "a", "rank": 1}], explain=True) == "abcde"
    boost = [{"filter": {"id": "a"}, "factor": 2}]
    response = recommend_items(tracker, shop, explain=True, boost=boost, candidates=["a"])
    [item] = response["items"]
    signals = item["because"]["signals"]
    assert (signals["ignored"], signals["boost"]) == pytest.approx((-2.58, 0.693), abs=0.001)
    assert sum(signals.values()) == pytest.approx(item["score"], abs=0.001)


def test_cap_counts_no_list_past_the_retention(engine, shop):
    tracker = ImpressionTracker(engine)
    write_lists(engine, make_list(age=3 * DAY), make_list())
    synchronize_trackers(tracker)
    assert list_capped_items(tracker, shop) == "abc"
    shop.dataset.settings = Settings(impressions={"retention_days": 2})
    assert list_capped_items(tracker, shop) == ""


def test_cap_forgets_the_lists_that_a_failover_lost(engine, shop):
    tracker = ImpressionTracker(engine)
    write_lists(engine, make_list(age=2), make_list(age=1))
    synchronize_trackers(tracker)
    assert list_capped_items(tracker, shop) == "abc"
    with begin_transaction(engine) as conn:
        conn.execute(text("DELETE FROM impressions; UPDATE impression_log SET position = 0"))
    synchronize_trackers(tracker, tracker)
    assert list_capped_items(tracker, shop) == ""
