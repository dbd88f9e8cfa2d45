"""The first-run guide, pagination and keyboard navigation."""

import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect
from warmfm.dashboard.rendering import build_url

from tests.dashboard import click_button, submit_sign_in_form
from tests.service import COMMAND, Service

ITEM_COUNT = 230


@pytest.fixture(scope="module")
def catalog_service():
    """An untrained service that the tests only read. Only item `i1` has interactions."""
    with Service("--no-trainer") as service:
        add_catalog(service)
        service.client.add_interactions([{"user_id": f"u{n}", "item_id": "i1"} for n in range(20)])
        yield service


@pytest.fixture
def open_page(browser):
    """Return a function that opens a signed-in page of a service."""
    with ExitStack() as stack:

        def open_signed_in_page(service):
            page = stack.enter_context(browser.new_context(base_url=service.url)).new_page()
            page.goto("/")
            submit_sign_in_form(page, service.key)
            return page

        yield open_signed_in_page


def add_catalog(service):
    items = [
        {"id": f"i{n}", "title": f"Lamp {n}", "features": {"brand": f"brand{n}"}}
        for n in range(ITEM_COUNT)
    ]
    service.client.add_items(items)


def run_curl_example(service, page):
    """Run the first visible example that creates a key and calls the API."""
    script = page.locator("#guide pre:visible", has_text="curl").first.inner_text()
    path = f"{Path(COMMAND).parent}:{service.env['PATH']}"
    env = service.env | {"PATH": path, "no_proxy": "127.0.0.1"}
    subprocess.run(["bash", "-ec", script], env=env, check=True, capture_output=True, timeout=60)


def collect_all_pages(page, selector):
    texts = page.locator(selector).all_text_contents()
    while page.get_by_role("link", name="Next").count():
        with page.expect_navigation():
            page.get_by_role("link", name="Next").click()
        texts += page.locator(selector).all_text_contents()
    return texts


def test_guide_commands_work_and_guide_stays_until_last_step(make_service, open_page):
    service = make_service("--no-trainer").start()
    page = open_page(service)
    completed_steps = page.locator("#guide .badge")
    run_curl_example(service, page)
    page.reload()
    expect(completed_steps).to_have_count(1)
    add_catalog(service)
    assert service.http.get("/v1/recommendations?n=0").status_code == 422
    page.reload()
    expect(completed_steps).to_have_count(2)

    click_button(page, "Hide the guide")
    expect(page.locator("#guide")).to_have_count(0)
    page.context.clear_cookies(name="warmfm_guide_dismissed")
    page.reload()

    run_curl_example(service, page)
    page.reload()
    expect(page.locator("#guide")).to_have_count(0)
    page.get_by_role("link", name="Getting started").click()
    expect(completed_steps).to_have_count(3)


def test_checks_warn_of_cold_items_and_list_every_match(catalog_service, open_page):
    page = open_page(catalog_service)
    page.goto(build_url("checks"))
    expect(page.locator("#cold-start .badge")).to_have_text("look at this")
    page.get_by_role("link", name=f"Show all {ITEM_COUNT - 1}").click()
    page.locator("#matches").wait_for()
    expected_ids = [f"i{n}" for n in range(ITEM_COUNT) if n != 1]
    assert sorted(collect_all_pages(page, "#matches code")) == sorted(expected_ids)


def test_explorer_reaches_every_field_value_and_search_result(catalog_service, open_page):
    page = open_page(catalog_service)
    page.goto(build_url("explorer"))
    with page.expect_navigation():
        page.get_by_role("link", name=f"and {ITEM_COUNT - 12} more").click()
    assert len(set(collect_all_pages(page, ".chip"))) == ITEM_COUNT
    page.goto(build_url("explorer", q="lamp"))
    titles = collect_all_pages(page, ".tile .title")
    assert len(titles) == len(set(titles)) == ITEM_COUNT


def test_map_list_has_every_item_and_works_by_keyboard(page):
    page.goto(build_url("map"))
    expect(page.locator("#map-list li")).to_have_count(page.locator(".map circle").count())
    page.locator(".chip.legend-entry").last.focus()
    for key in "Tab", "Enter", "Tab", "Enter":
        page.keyboard.press(key)
    expect(page.get_by_role("heading", name="Similar items")).to_be_visible()
