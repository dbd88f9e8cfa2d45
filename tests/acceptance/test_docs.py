"""Runs the examples in the docs unmodified."""

import csv
import json
import re
import time

import pytest
from warmfm.cli import demo_data
from warmfm.config import Config

from tests.markdown import ROOT, read_code_blocks, run_shell_script
from tests.service import Service

DOC_PAGES = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOC_PAGES]


def convert_heading_to_anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def get_ids(items):
    return [item["id"] for item in items]


@pytest.fixture(scope="module")
def demo_service():
    data = demo_data.generate_demo_data(time.time(), user_count=300)
    with Service() as service:
        service.client.patch_settings({"retrain": {"automatic": False}})
        service.client.add_items(data.items)
        service.client.add_users(data.users)
        service.client.add_interactions(data.interactions)
        service.retrain()
        yield service


def test_documented_python_examples_return_expected_results(demo_service, monkeypatch):
    monkeypatch.setenv("WARMFM_URL", demo_service.url)
    monkeypatch.setenv("WARMFM_KEY", demo_service.key)
    monkeypatch.setenv("no_proxy", "*")
    namespace = {}
    exec("\n".join(read_code_blocks("docs/recipes.md", "python")), namespace)

    def get_feature_values(items, field):
        return [demo_service.client.item(id)["features"][field] for id in get_ids(items)]

    assert len(set(get_feature_values(namespace["home"], "brand"))) == 6
    assert [set(get_feature_values(row, "category")) for row in namespace["rows"].values()] == [
        {category} for category in namespace["rows"]
    ]
    assert len(namespace["rows"]) == 3
    assert namespace["home"][1]["id"] == "sku-9"
    own_events = list(demo_service.client.interactions("u1"))
    for list_name, type_name in ("buy_again", "purchase"), ("recently_viewed", "view"):
        own_ids = {event["item_id"] for event in own_events if event["type"] == type_name}
        assert namespace[list_name]
        assert set(get_ids(namespace[list_name])) <= own_ids
    assert namespace["bestsellers"]["basis"] == "popular"
    pages = namespace["first_page"]["items"] + namespace["second_page"]["items"]
    assert len(set(get_ids(pages))) == 24
    assert set(get_feature_values(pages, "category")) == {"dress"}
    assert sorted(get_ids(namespace["results"])) == sorted(namespace["matches"])
    assert "sku-new" in get_ids(namespace["arrivals"])
    assert namespace["welcome"]["basis"] == "personal"


def test_documented_email_campaign_exports_rows_for_each_user(demo_service, tmp_path):
    run_shell_script(demo_service, *read_code_blocks("docs/recipes.md", "sh"), tmp_path)
    with (tmp_path / "campaign.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["user_id"] for row in rows] == sorted(["u1", "u2", "u3"] * 4)
    assert all(row["title"] and float(row["price"]) < 100 for row in rows)
    with (tmp_path / "audience.csv").open() as file:
        assert len({row["user_id"] for row in csv.DictReader(file)}) == 50


@pytest.mark.parametrize("page", ["README.md", "docs/recommendations.md"])
def test_documented_request_returns_documented_response_shape(demo_service, tmp_path, page):
    request = next(block for block in read_code_blocks(page, "sh") if block.startswith("curl"))
    response = json.loads(run_shell_script(demo_service, request, tmp_path))
    documented_response = json.loads(read_code_blocks(page, "json")[0])
    assert response.keys() == documented_response.keys()
    assert response["basis"] == documented_response["basis"]
    assert [item.keys() for item in response["items"]] == [
        item.keys() for item in documented_response["items"]
    ]


def test_documented_scenario_returns_the_listed_fields(demo_service, tmp_path):
    output = run_shell_script(demo_service, *read_code_blocks("docs/scenarios.md", "sh"), tmp_path)
    _, scenario_length = json.JSONDecoder().raw_decode(output)
    items = json.loads(output[scenario_length:])["items"]
    max_price = demo_service.client.item("sku-7")["features"]["price"]
    assert [list(item["features"]) for item in items] == [["price"]] * 4
    assert all(item["features"]["price"] <= max_price for item in items)


def test_documented_browser_token_returns_the_listed_fields(demo_service, tmp_path):
    output = run_shell_script(demo_service, *read_code_blocks("docs/browser.md", "sh"), tmp_path)
    assert [list(item["features"]) for item in json.loads(output)["items"]] == [["price"]] * 4


def test_documented_experiment_starts(demo_service, tmp_path):
    demo_service.client.put_scenario("home", {})
    script = read_code_blocks("docs/experiments.md", "sh")[0]
    assert json.loads(run_shell_script(demo_service, script, tmp_path))["state"] == "running"
    demo_service.client.stop_experiment("bestsellers")


def test_documented_hybrid_model_example_ranks_all_items():
    namespace = {}
    exec(*read_code_blocks("docs/lightfm.md", "python"), namespace)
    assert sorted(namespace["best_first"]) == list(range(101))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in map(convert_heading_to_anchor, headings), f"{path}#{anchor}"


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in DOC_PAGES if f"(docs/{page.name})" not in readme] == []


def test_documented_environment_variables_match_config():
    page = (ROOT / "docs/configuration.md").read_text()
    documented_names = re.findall(r"^\| `WARMFM_(\w+)`", page, re.MULTILINE)
    assert sorted(documented_names) == sorted(map(str.upper, Config.model_fields))
