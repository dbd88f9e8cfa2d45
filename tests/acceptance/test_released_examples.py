"""Runs the examples in the docs of release 0.1.0 unmodified."""

import csv
import json
import re
import time
from pathlib import Path

import pytest
from warmfm.cli import demo_data

from tests.markdown import run_shell_script

EXAMPLES_PATH = Path(__file__).parents[1] / "fixtures/examples-0.1.0.md"


def read_examples(heading):
    section = EXAMPLES_PATH.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


def run_python_examples(heading):
    namespace = {}
    exec("\n".join(read_examples(heading)), namespace)
    return namespace


def run_shell_examples(service, heading, directory):
    return [run_shell_script(service, script, directory) for script in read_examples(heading)]


def get_ids(items):
    return [item["id"] for item in items]


def assert_recipe_results(client, results):
    def get_feature_values(items, field):
        return [client.item(id)["features"][field] for id in get_ids(items)]

    assert len(set(get_feature_values(results["home"], "brand"))) == 6
    assert len(results["rows"]) == 3
    for category, row in results["rows"].items():
        assert set(get_feature_values(row, "category")) == {category}
    assert len(set(get_ids(results["related"])) - {"sku-7"}) == 4
    assert [price < 40 for price in get_feature_values(results["extras"], "price")] == [True] * 3
    pages = results["first_page"]["items"] + results["second_page"]["items"]
    assert len(set(get_ids(pages))) == 24
    assert sorted(get_ids(results["results"])) == sorted(results["matches"])
    assert "sku-new" in get_ids(results["arrivals"])
    assert results["welcome"]["basis"] == "personal"
    user_ids = [f"u{number}" for number in range(1, 60)]
    bases = {(results["in_holdout"](id), results["list_for"](id)["basis"]) for id in user_ids}
    assert bases == {(True, "trending"), (False, "personal")}


@pytest.mark.slow
def test_service_examples_of_0_1_0_return_the_documented_results(
    make_service, monkeypatch, tmp_path
):
    service = make_service().start()
    client = service.client
    client.patch_settings({"retrain": {"automatic": False}})
    monkeypatch.setenv("WARMFM_URL", service.url)
    monkeypatch.setenv("WARMFM_KEY", service.key)
    monkeypatch.setenv("no_proxy", "*")
    assert get_ids(run_python_examples("client")["answer"]["items"]) == ["sku/2"]
    client.delete_item("sku/1")
    client.delete_item("sku/2")

    data = demo_data.generate_demo_data(time.time(), user_count=300)
    client.add_items(data.items)
    client.add_users(data.users)
    client.add_interactions(data.interactions)
    service.wait_until_trained()
    assert_recipe_results(client, run_python_examples("recipes"))

    run_shell_examples(service, "email", tmp_path)
    with (tmp_path / "campaign.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["user_id", "rank", "item_id", "score", "basis"]
    assert [row["user_id"] for row in rows] == sorted(["u1", "u2", "u3"] * 4)

    outputs = run_shell_examples(service, "curl", tmp_path)
    *lists, write_result, settings, purge_job = map(json.loads, outputs)
    for response in lists:
        assert response.keys() == {"items", "basis", "next", "model"}
        assert [item.keys() for item in response["items"]] == [{"id", "score"}] * 2
    assert (write_result["accepted"], write_result["duplicates"]) == (1, 0)
    assert settings["types"]["share"]["weight"] == 3
    assert purge_job["kind"] == "purge"


def test_hybrid_model_example_of_0_1_0_ranks_all_items():
    assert sorted(run_python_examples("lightfm")["best_first"]) == list(range(101))
