import time
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect
from warmfm.dashboard.rendering import build_url

from tests.dashboard import MOBILE_VIEWPORT, XSS_PAYLOAD, click_button


def assert_fits_viewport(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= MOBILE_VIEWPORT["width"]


def test_an_experiment_is_started_stopped_and_applied_from_forms(trained_service, page):
    client = trained_service.client
    client.put_scenario("tested", {"n": 4})
    page.set_viewport_size(MOBILE_VIEWPORT)
    page.goto(build_url("experiments"))
    page.get_by_role("link", name="New experiment").click()
    page.get_by_label("Name", exact=True).fill("bestsellers")
    page.locator("[name=scenario]").select_option("tested")
    variant = page.get_by_role("region", name="Variant 2")
    variant.get_by_label("Strategy").first.select_option("popular")
    variant.get_by_label("Number of items").fill("0")
    click_button(page, "Add a variant")
    click_button(page, "Start")
    expect(page.get_by_role("alert")).to_contain_text("variant 'b': Number of items")
    assert_fits_viewport(page)
    variant.get_by_label("Number of items").fill("")
    click_button(page, "Remove")
    click_button(page, "Start")
    expect(page.locator("#outcome h2")).to_have_text("Not enough data yet")
    variants = client.experiment("bestsellers")["variants"]
    assert [entry["options"] for entry in variants.values()] == [{}, {"strategy": "popular"}]

    user_ids = {"control": [], "b": []}
    for user_id in (f"shopper-{number}" for number in range(160)):
        user_ids[client.recommend(user_id, scenario="tested")["variant"]].append(user_id)
    client.add_interactions(
        {"user_id": user_id, "item_id": "a1", "type": "purchase", "value": 10}
        for user_id in user_ids["control"][:4] + user_ids["b"]
    )
    trained_service.wait_until(lambda: client.experiment("bestsellers")["winner"], "a winner")
    page.reload()
    expect(page.locator("#outcome h2")).to_have_text("b wins")
    expect(page.locator("#revenue_per_user .interval.positive")).to_be_visible()
    assert_fits_viewport(page)

    page.get_by_label("Variant to apply").select_option("b")
    click_button(page, "Stop")
    expect(page.locator("h1 .badge")).to_have_text("stopped")
    assert client.scenario("tested")["options"] == {"n": 4, "strategy": "popular"}
    expect(page.locator("#variants")).to_contain_text("Personal → Bestsellers")
    page.get_by_text("Delete this experiment").click()
    click_button(page, "Delete it and its results")
    assert "bestsellers" not in [entry["name"] for entry in client.experiments()]
    for user_id in user_ids["control"][:4] + user_ids["b"]:
        client.delete_user(user_id)  # other tests count the log's interactions
    client.delete_scenario("tested")


def test_a_variants_options_are_escaped(trained_service, admin_client):
    trained_service.client.put_scenario("escaped", {})
    variants = {"a": {}, "b": {"options": {"filter": {"tag": XSS_PAYLOAD}}}}
    trained_service.client.start_experiment("escaped", "escaped", variants)
    html = admin_client.get(build_url("experiment", name="escaped")).text
    trained_service.client.stop_experiment("escaped")
    trained_service.client.delete_scenario("escaped")
    assert "&lt;img src=x" in html and XSS_PAYLOAD not in html


@pytest.mark.usefixtures("single_utc_day")
def test_the_report_shows_the_funnel_of_a_period(trained_service, page):
    client = trained_service.client
    client.put_scenario("reported", {"n": 4})
    response = client.recommend("reported-user", scenario="reported")
    event = {"user_id": "reported-user", "item_id": response["items"][0]["id"]}
    click = event | {"recommendation_id": response["recommendation_id"], "timestamp": time.time()}
    client.add_interactions([click, event | {"type": "purchase", "value": 12.5}])

    def has_revenue():
        page.goto(build_url("reports", scenario="reported"))
        return "12.50" in page.locator("#scenarios").text_content()

    trained_service.wait_until(has_revenue, "the rollup")
    client.delete_user("reported-user")
    client.delete_scenario("reported")
    expect(page.locator("#funnel dt + dd")).to_have_text(["4", "1", "1", "12.50"])
    bars = page.locator("#revenue rect title").all_text_contents()
    assert (len(bars), bars[-1]) == (30, f"{datetime.now(UTC):%d %b %Y}: 12.5")
    page.get_by_label("From").fill("2020-01-01")
    page.get_by_label("To", exact=True).fill("2020-01-31")
    click_button(page, "Show")
    expect(page.locator("main")).to_contain_text("No list was served in this period for reported")


@pytest.mark.parametrize(
    ("target", "expected_status"),
    [
        ("reports?from=yesterday", 422),
        ("reports?from=2021-01-01&to=2020-01-01", 422),
        ("reports?from=1900-01-01&to=9999-12-31", 200),
        ("reports?scenario=missing", 404),
        ("experiment?name=missing", 404),
        ("experiment?name=%00", 422),
    ],
)
def test_bad_parameters_get_an_error_page(admin_client, target, expected_status):
    assert admin_client.get(f"/dashboard/{target}").status_code == expected_status
