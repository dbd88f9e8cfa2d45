"""Runs the code blocks of docs/tutorial.md on an empty installation."""

import pytest

from tests.markdown import DOCUMENTED_URL, read_code_blocks, run_shell_script

PAGE = "docs/tutorial.md"


@pytest.mark.slow
def test_tutorial_goes_from_exports_to_an_applied_winner(make_service, monkeypatch):
    service = make_service()
    monkeypatch.chdir(service.directory)
    monkeypatch.setenv("no_proxy", "*")
    set_environment, import_and_train, serve = read_code_blocks(PAGE, "sh")
    generate_exports, *client_blocks, read_result, apply_winner = read_code_blocks(PAGE, "python")

    exec(generate_exports, {})
    run_shell_script(service, set_environment + import_and_train, service.directory)
    assert serve == "warmfm serve\n"
    service.start()
    namespace = {}
    exec("\n".join(client_blocks).replace(DOCUMENTED_URL, service.url), namespace)

    def count_exposed_users():
        variants = service.client.experiment("home-test")["variants"]
        return sum(variant["users"] for variant in variants.values())

    def get_features(response_name, field):
        items = namespace[response_name]["items"]
        return [service.client.item(item["id"])["features"][field] for item in items]

    def get_titles_without_brand(response_name):
        return [item["title"].split(" ", 1)[1] for item in namespace[response_name]["items"]]

    with namespace["client"]:
        service.wait_until(lambda: count_exposed_users() == 600, "all exposures")
        # The assignment's seed is random, but the simulated lift is about 300%.
        assert service.client.experiment("home-test")["winner"] == "personal"
        exec(read_result + apply_winner, namespace)

    assert get_features("home", "Category") == ["coffee"] * 4
    assert len(set(get_features("home", "Brand"))) == 4
    assert get_features("visitor_home", "Category") == ["camping"] * 4
    max_price = service.client.item("alder-french-press")["features"]["Price"]
    assert get_features("alternatives", "Category") == ["coffee"] * 3
    assert max(get_features("alternatives", "Price")) <= max_price
    assert get_titles_without_brand("extras") == ["Coffee beans"] * 3
    assert get_titles_without_brand("matches") == ["Espresso cup"] * 3
    assert namespace["low"] > 0
    experiment = service.client.experiment("home-test")
    assert (experiment["state"], experiment["applied"]) == ("stopped", "personal")
