"""Browser tokens and CORS, over a real server."""

import time
import uuid

import pytest
from warmfm import limits
from warmfm.schemas.timestamps import parse_time

ORIGIN = "https://shop.example"
OTHER_ORIGIN = "https://other.example"
ITEM_IDS = [f"tokens-{index}" for index in range(12)]
PRIVATE_TEXT = "12 Mill Lane"
SCENARIOS = {
    "tokens-fields": {"fields": ["title", "tokens_price"], "details": True, "explain": True},
    "tokens-ids": {"details": True, "explain": True, "exclude": ITEM_IDS[:2]},
    "tokens-search": {"strategy": "search", "fields": ["title", "tokens_brand"]},
    "tokens-operand": {"filter": {"tokens_cost": {"$lt": {"$item": "tokens_cost"}}}},
}


@pytest.fixture(scope="module", autouse=True)
def shop(service):
    client = service.client
    client.add_items(
        {
            "id": item_id,
            "title": f"Tokenware {index}",
            "features": {
                "tokens_price": 10 + index,
                "tokens_cost": 3 + index,
                "tokens_brand": "Quillon",
                "tokens_factory": "Zarvex",
            },
            "attributes": {"tokens_supplier": PRIVATE_TEXT},
        }
        for index, item_id in enumerate(ITEM_IDS)
    )
    for name, options in SCENARIOS.items():
        client.put_scenario(name, options | {"candidates": ITEM_IDS})
    client.patch_settings({"allowed_origins": [ORIGIN]})
    yield
    client.patch_settings({"allowed_origins": None})
    for name in SCENARIOS:
        client.delete_scenario(name)


class Page:
    """Sends the requests of a page on `ORIGIN`, for a new user."""

    def __init__(self, service):
        self.user_id = f"tokens-{uuid.uuid4()}"
        self.token = service.client.create_token(self.user_id, list(SCENARIOS))["token"]
        self.origin = ORIGIN
        self._service = service

    def send_request(self, method, path, **options):
        headers = {"Authorization": f"Bearer {self.token}", "Origin": self.origin}
        return self._service.http.request(method, path, headers=headers, **options)

    def request_list(self, scenario="tokens-fields", **options):
        body = {"scenario": scenario, **options}
        return self.send_request("POST", "/v1/recommendations", json=body)

    def post_events(self, *events):
        batch = [{"item_id": ITEM_IDS[0]} | event for event in events]
        return self.send_request("POST", "/v1/interactions", json=batch)

    def list_stored_events(self):
        return list(self._service.client.interactions(self.user_id))


@pytest.fixture
def page(service):
    return Page(service)


def list_ids(response):
    return [item["id"] for item in response.json()["items"]]


def assert_readable_error(response, status, detail):
    assert response.status_code == status
    assert detail in response.json()["detail"]
    assert response.headers["Access-Control-Allow-Origin"] == ORIGIN


def get_cors_header_names(response):
    return [name for name in response.headers if name.startswith("access-control")]


def test_token_expires_after_default_ttl(service):
    start_time = time.time()
    expires_at = parse_time(service.client.create_token(7, ["tokens-ids"])["expires_at"])
    assert start_time - 0.01 <= expires_at - 3600 <= time.time() + 0.01


@pytest.mark.parametrize(
    ("fields", "status", "detail"),
    [
        ({"scenarios": ["tokens-ids", "tokens-typo"]}, 404, "tokens-typo"),
        ({"scenarios": []}, 422, "scenarios"),
        ({"scenarios": "tokens-ids"}, 422, "scenarios"),
        ({"scenarios": ["tokens-ids"] * 21}, 422, "20"),
        ({"ttl_seconds": 0}, 422, "ttl_seconds"),
        ({"ttl_seconds": 86_401}, 422, "86400"),
        ({"user_id": None}, 422, "user_id"),
    ],
)
def test_invalid_token_request_names_its_cause(service, fields, status, detail):
    body = {"user_id": "tokens-user", "scenarios": ["tokens-ids"]} | fields
    response = service.http.post("/v1/tokens", json=body)
    assert response.status_code == status
    assert detail in response.json()["detail"]


def test_click_changes_next_list_and_is_reported(service, page):
    first_list = page.request_list().json()
    item_id = first_list["items"][0]["id"]
    click = {
        "item_id": item_id,
        "type": "click",
        "event_id": "e1",
        "recommendation_id": first_list["recommendation_id"],
    }
    result = page.post_events(click).json()
    assert (result["accepted"], result["skipped"]) == (1, 0)
    assert page.post_events(click).json()["duplicates"] == 1
    assert list_ids(page.request_list(after=result["position"]))[0] != item_id

    def get_click_count():
        report = service.request_json("GET", "/v1/admin/reports", scenario="tokens-fields")
        return sum(scenario["clicks"] for scenario in report["scenarios"])

    assert service.wait_until(get_click_count, "the click") == 1


def test_items_have_only_listed_fields(page):
    for rank, item in enumerate(page.request_list().json()["items"], 1):
        index = ITEM_IDS.index(item["id"])
        assert item == {
            "id": item["id"],
            "score": pytest.approx(1 / rank, abs=1e-6),
            "title": f"Tokenware {index}",
            "features": {"tokens_price": 10 + index},
            "attributes": {},
        }
    response = page.send_request("GET", "/v1/recommendations?scenario=tokens-ids")
    assert [set(item) for item in response.json()["items"]] == [{"id", "score"}] * 10


def test_experiment_variant_cannot_turn_on_details(service, page):
    variant = {"weight": 1, "options": {"fields": None, "details": True}}
    definition = {"scenario": "tokens-search", "variants": {"a": variant, "b": variant}}
    path = "/v1/admin/experiments/tokens-experiment"
    service.request_json("PUT", path, definition)
    result = page.request_list("tokens-search", query="tokenware").json()
    service.request_json("POST", f"{path}/stop")
    service.client.delete_experiment("tokens-experiment")
    assert result["variant"] in "ab"
    assert [set(item) for item in result["items"]] == [{"id", "score"}] * 10


@pytest.mark.parametrize(
    "option",
    [
        {"user_id": "tokens-other"},
        {"scenario": None},
        {"scenario": "tokens-unlisted"},
        {"filter": {"tokens_cost": {"$lt": 5}}},
        {"boost": [{"filter": {"tokens_cost": 5}, "factor": 9}]},
        {"fields": ["tokens_cost"]},
        {"distinct": "tokens_supplier"},
        {"details": True},
        {"explain": True},
        {"strategy": "popular"},
        {"features": {"plan": "pro"}},
        {"candidates": ITEM_IDS},
        {"include_seen": False},
    ],
    ids=str,
)
def test_other_options_are_forbidden(page, option):
    assert_readable_error(page.request_list(**option), 403, f"{next(iter(option))}: ")


@pytest.mark.parametrize("parameter", ["details=true", "filter={}", "user_id=tokens-other"])
def test_other_query_parameters_are_forbidden(page, parameter):
    response = page.send_request("GET", f"/v1/recommendations?scenario=tokens-ids&{parameter}")
    assert_readable_error(response, 403, parameter.partition("=")[0])


def test_page_size_is_limited_and_cursor_continues(page):
    assert_readable_error(page.request_list(n=101), 422, "n: at most 100")
    assert_readable_error(page.request_list(cursor="e30"), 422, "cursor")
    first_page = page.request_list(n=6, user_id=page.user_id)
    second_page = page.request_list(n=6, cursor=first_page.json()["next"])
    assert {*list_ids(first_page), *list_ids(second_page)} == set(ITEM_IDS)


def test_exclude_adds_to_that_of_scenario(page):
    for exclude in [], ITEM_IDS[2:4]:
        item_ids = list_ids(page.request_list("tokens-ids", n=20, exclude=exclude))
        assert set(item_ids) == set(ITEM_IDS[2:]) - set(exclude)


def test_placeholder_user_id_gets_no_token(service):
    response = service.http.post(
        "/v1/tokens", json={"user_id": "Guest", "scenarios": ["tokens-ids"]}
    )
    assert response.status_code == 422
    assert "'Guest' is a placeholder" in response.json()["detail"]


def test_search_matches_neither_attributes_nor_unlisted_features(service, page):
    assert service.recommend_ids(scenario="tokens-search", query="zarvex")
    assert not list_ids(page.request_list("tokens-search", query="zarvex"))
    assert list_ids(page.request_list("tokens-search", query="quillon"))
    assert list_ids(page.request_list("tokens-search", query="tokenware"))
    assert not list_ids(page.request_list("tokens-search", query="Mill Lane"))
    assert_readable_error(page.request_list("tokens-search"), 422, "query: required")


def test_error_does_not_quote_stored_options(service, page):
    key_response = service.http.post("/v1/recommendations", json={"scenario": "tokens-operand"})
    assert "tokens_cost" in key_response.text
    response = page.request_list("tokens-operand")
    assert_readable_error(response, 422, "item_ids")
    assert "tokens_cost" not in response.text
    assert list_ids(page.request_list("tokens-operand", item_ids=[ITEM_IDS[1]])) == ITEM_IDS[:1]


@pytest.mark.parametrize(
    "field",
    [
        {"user_id": "tokens-other"},
        {"type": "purchase"},
        {"type": "dislike"},
        {"type": "like"},
        {"timestamp": "2026-01-01"},
        {"value": 1e9},
        {"quantity": 1e6},
        {"attributes": {"note": "x"}},
        {"authorized_at": 4e9},
    ],
    ids=str,
)
def test_other_event_fields_are_forbidden(page, field):
    assert_readable_error(page.post_events({}, field), 403, f"record 1: {next(iter(field))}: ")
    assert not page.list_stored_events()


def test_unknown_and_deleted_items_are_skipped(service, page):
    service.client.add_items([{"id": "tokens-deleted"}])
    service.client.delete_item("tokens-deleted")
    unknown_events = {"item_id": "tokens-unknown"}, {"item_id": "tokens-deleted"}
    assert page.post_events(*unknown_events).json()["skipped"] == 2
    result = page.post_events(*unknown_events, {"type": "cart"}).json()
    assert (result["accepted"], result["duplicates"], result["skipped"]) == (1, 0, 2)
    assert service.http.get("/v1/items/tokens-unknown").status_code == 404
    assert page.post_events().json()["accepted"] == 0


def test_event_id_does_not_suppress_event_of_back_end(service, page):
    event = {"user_id": page.user_id, "item_id": ITEM_IDS[0], "type": "cart", "event_id": "cart-7"}
    assert page.post_events(event).json()["accepted"] == 1
    assert service.client.add_interactions([event | {"quantity": 3}])["accepted"] == 1
    assert_readable_error(page.post_events({"event_id": "e" * 249}), 422, "248 characters")


def test_recommendation_id_of_another_user_is_dropped(service, page):
    own_id, anonymous_id, other_id = (
        service.client.recommend(user_id, scenario="tokens-ids")["recommendation_id"]
        for user_id in (page.user_id, None, "tokens-other")
    )
    page.post_events(*({"recommendation_id": id} for id in (own_id, anonymous_id, other_id)))
    stored_ids = [event["recommendation_id"] for event in page.list_stored_events()]
    assert stored_ids == [own_id, anonymous_id, None]


def test_token_from_before_erasure_stores_no_events(service, page):
    page.post_events({})
    service.client.delete_user(page.user_id)
    assert page.post_events({}).json()["accepted"] == 0
    assert not page.list_stored_events()
    page.token = service.client.create_token(page.user_id, ["tokens-ids"])["token"]
    assert page.post_events({}).json()["accepted"] == 1


def test_token_from_before_erasure_logs_no_list_and_no_exposure(service, page):
    variants = {name: {"weight": 1, "options": {}} for name in "ab"}
    service.client.start_experiment("tokens-erasure", "tokens-ids", variants)
    service.client.delete_user(page.user_id)
    assert page.request_list("tokens-ids").status_code == 200
    later_page = Page(service)
    later_page.request_list("tokens-ids")

    def count_logged_rows(user_id):
        export = service.client.export_user(user_id)
        return len(export["impressions"]), len(export["experiments"])

    # One connection reaches one worker, whose buffers are written in order.
    service.wait_until(lambda: count_logged_rows(later_page.user_id) == (1, 1), "the later list")
    service.client.stop_experiment("tokens-erasure")
    service.client.delete_experiment("tokens-erasure")
    assert count_logged_rows(page.user_id) == (0, 0)


def test_token_of_merged_visitor_does_not_reach_account(service, page):
    account_page = Page(service)
    page.post_events({})
    service.client.merge_users(page.user_id, account_page.user_id)
    assert ITEM_IDS[0] in list_ids(page.request_list(n=20))
    page.post_events({"item_id": ITEM_IDS[1]})
    assert [event["item_id"] for event in account_page.list_stored_events()] == ITEM_IDS[:1]


def test_event_rate_is_limited_per_user(service, page):
    batch = [{}] * limits.MAX_TOKEN_BATCH_RECORDS
    assert_readable_error(page.post_events(*batch, {}), 422, "at most 50")
    assert [page.post_events(*batch).status_code for _ in range(2)] == [200, 200]
    page.token = service.client.create_token(page.user_id, ["tokens-ids"])["token"]
    response = page.post_events(*batch)
    assert_readable_error(response, 429, "100 interactions")
    assert 1 < int(response.headers["Retry-After"]) <= 50
    assert response.headers["Access-Control-Expose-Headers"] == "Retry-After"
    assert Page(service).post_events({}).status_code == 200


def test_daily_event_quota_counts_browser_events_of_last_day(service, page):
    def add_events(count, age_seconds, prefix):
        event = {"user_id": page.user_id, "item_id": ITEM_IDS[0]}
        service.client.add_interactions(
            event | {"timestamp": time.time() - age_seconds, "event_id": f"{prefix}{index}"}
            for index in range(count)
        )

    add_events(300, 90_000, "browser:yesterday-")
    add_events(300, 60, "back-end-")
    add_events(298, 80_000, "browser:today-")
    assert page.post_events({}, {}).json()["accepted"] == 2
    response = page.post_events({})
    assert_readable_error(response, 429, "300 interactions in 24 hours")
    assert 6_000 < int(response.headers["Retry-After"]) <= 6_400


def test_impression_rate_is_limited(page):
    responses = (page.request_list("tokens-ids", n=100) for _ in range(200))
    response = next(response for response in responses if response.status_code != 200)
    assert_readable_error(response, 429, "items of lists")


def test_request_rate_is_limited(page):
    responses = (page.send_request("GET", "/v1/status") for _ in range(1000))
    response = next(response for response in responses if response.status_code != 403)
    assert_readable_error(response, 429, "300 requests")


def test_body_size_is_limited(page):
    response = page.send_request("POST", "/v1/interactions", content=b" " * (2**16 + 1))
    assert_readable_error(response, 413, "65,536 bytes")


def test_expired_token_is_refused(service, page):
    page.token = service.client.create_token(page.user_id, ["tokens-fields"], 1)["token"]
    service.wait_until(lambda: page.request_list().status_code == 401, "the expiry")
    assert_readable_error(page.post_events({}), 401, "expired")


def test_claims_of_another_token_are_refused(service, page):
    other_token = Page(service).token
    page.token = f"{other_token.rpartition('.')[0]}.{page.token.rpartition('.')[2]}"
    assert_readable_error(page.request_list(), 401, "signature")


def test_revoking_key_ends_its_tokens_only(service, page):
    admin_page = Page(service)
    body = {"user_id": page.user_id, "scenarios": ["tokens-fields"]}
    key = service.create_key("write")
    with service.create_http_client(key) as client:
        page.token = client.post("/v1/tokens", json=body).json()["token"]
    assert page.request_list().status_code == 200
    service.revoke_key(key)
    service.wait_until(lambda: page.request_list().status_code == 401, "the revocation")
    assert_readable_error(page.post_events({}), 401, "revoked")
    assert admin_page.request_list().status_code == 200
    assert page.token not in service.read_logs()


def send_preflight(service, origin, path):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    request = service.http.build_request("OPTIONS", path, headers=headers)
    del request.headers["Authorization"]
    return service.http.send(request)


def test_preflight_is_answered_for_allowed_origin_and_token_routes_only(service):
    for path in "/v1/recommendations", "/v1/interactions":
        response = send_preflight(service, ORIGIN, path)
        assert response.status_code == 204
        assert response.headers["Access-Control-Allow-Origin"] == ORIGIN
        assert "Authorization" in response.headers["Access-Control-Allow-Headers"]
        assert response.headers["Access-Control-Max-Age"] == "7200"
        assert response.headers["Vary"] == "Origin"
        assert "Access-Control-Allow-Credentials" not in response.headers
    for origin, path in (OTHER_ORIGIN, "/v1/interactions"), (ORIGIN, "/v1/tokens"):
        response = send_preflight(service, origin, path)
        assert response.is_client_error
        assert not get_cors_header_names(response)


@pytest.mark.parametrize("origin", [OTHER_ORIGIN, "null", "http://shop.example", f"{ORIGIN}.org"])
def test_other_origin_is_refused_without_effect(page, origin):
    page.origin = origin
    for response in page.request_list(), page.post_events({}):
        assert response.status_code == 403
        assert "allowed_origins" in response.json()["detail"]
        assert response.headers["Vary"] == "Origin"
        assert not get_cors_header_names(response)
    assert not page.list_stored_events()


def test_own_origin_needs_no_setting(service, page):
    page.origin = service.url
    assert page.request_list().status_code == 200


def test_key_gets_no_cors_headers_from_allowed_origin(service):
    response = service.http.get("/v1/recommendations", headers={"Origin": ORIGIN})
    assert response.status_code == 200
    assert not get_cors_header_names(response)


def test_setting_takes_effect_without_restart(service, page):
    page.origin = OTHER_ORIGIN
    service.client.patch_settings({"allowed_origins": [ORIGIN, OTHER_ORIGIN]})
    assert page.request_list().headers["Access-Control-Allow-Origin"] == OTHER_ORIGIN
    service.client.patch_settings({"allowed_origins": [ORIGIN]})
    assert page.request_list().status_code == 403
