"""Replicas that read the same log from Postgres."""

import time

import pytest
from warmfm.ingest import interactions, users
from warmfm.ranking.model import get_input_columns
from warmfm.schemas.requests import RecommendationRequest

from tests.integration.replicas import catch_up, load_from_postgres
from tests.integration.storage.queries import make_event, write_events


def get_scores(replica):
    response = replica.recommender.recommend_items(RecommendationRequest(n=100))
    return {item["id"]: item["score"] for item in response["items"]}


def get_trend(replica):
    inputs = replica.recommender.rank_items(RecommendationRequest(candidates=["a"])).items.inputs
    return inputs[0, get_input_columns()["trending_short"]]


def test_future_timestamp_does_not_stop_the_activity_clock(engine):
    write_events(engine, make_event("ahead", "a", timestamp=time.time() + 59 * 60))
    replica = load_from_postgres(engine)
    trend_before = get_trend(replica)
    time.sleep(0.5)
    write_events(engine, make_event("on time", "b"))
    catch_up(replica)
    assert get_trend(replica) < trend_before


def test_running_and_fresh_replicas_agree_after_an_erasure_and_a_deletion(engine):
    start = time.time() - 30 * 86_400
    write_events(
        engine,
        *(make_event(f"u{n % 7}", f"i{n % 20}", timestamp=start + 900 * n) for n in range(60)),
    )
    running = load_from_postgres(engine)
    crawl = [
        make_event("crawler", f"i{n % 25}", timestamp=start + 1e5 + 600 * n) for n in range(200)
    ]
    write_events(engine, *crawl, make_event("u0", "i22", timestamp=start + 2e5))
    catch_up(running)
    users.erase_user(engine, "crawler")
    interactions.delete_pair(engine, "u0", "i0")
    catch_up(running)
    assert get_scores(running) == pytest.approx(get_scores(load_from_postgres(engine)), abs=1e-4)
