"""Search by meaning, and the loading of its text model."""

import asyncio
import threading

import numpy as np
import pytest
from warmfm.dataset.sketches import compute_sketches, decode_sketches
from warmfm.errors import InvalidInput
from warmfm.features.text_model import TextModel
from warmfm.recommender.option_checks import check_option_references
from warmfm.schemas.scenarios import parse_options
from warmfm.schemas.settings import Settings
from warmfm.search import meaning, text_models

from tests.in_memory_service import InMemoryService
from tests.text_model import save_text_model

TITLES = "sofa", "settee", "mug", "lamp", "pouch"


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def cache(monkeypatch):
    cache = text_models.TextModelCache()
    monkeypatch.setattr(meaning, "text_model_cache", cache)
    return cache


@pytest.fixture
def service(model_directory, cache):
    model = TextModel(model_directory)
    vectors = model._model.encode(TITLES)
    items = [
        {"id": f"{title}-id", "title": title, "vectors": {model.vector_name: vector}}
        for title, vector in zip(TITLES, vectors, strict=True)
    ]
    service = InMemoryService(items, train=False)
    service.dataset.settings = Settings(text_model=model_directory)
    return service


def search_titles(service, query):
    return [id.removesuffix("-id") for id in service.recommend_ids(strategy="search", query=query)]


def test_meaning_ranks_after_words_and_before_a_doubtful_correction(service):
    assert search_titles(service, "sofa") == ["sofa", "settee"]
    assert search_titles(service, "Beaker") == ["mug"]
    assert search_titles(service, "couch")[2:] == ["pouch"]
    [item] = service.get_response(strategy="search", query="lantern", explain=True)["items"]
    assert item["because"]["matches"] == [{"kind": "meaning", "cosine": pytest.approx(1, abs=0.1)}]


def test_text_vector_cannot_be_named_in_a_request_or_a_scenario(service):
    [vector_name] = service.dataset.items.vector_names
    options = {"strategy": "similar", "vector": vector_name}
    with pytest.raises(InvalidInput, match="the items have none"):
        service.recommend_ids(item_ids=["sofa-id"], **options)
    with pytest.raises(InvalidInput, match="the items have none"):
        check_option_references(service.dataset, parse_options(options))


@pytest.mark.parametrize("query", ["xqzvw", "xqzvw lantern", "?"])
def test_nonsense_has_no_meaning(service, query):
    assert search_titles(service, query) == []


@pytest.mark.parametrize("model_state", ["off", "missing", "other weights"])
def test_words_match_without_the_model(service, tmp_path, model_state):
    settings = {"missing": str(tmp_path / "none"), "other weights": save_text_model(tmp_path, 1)}
    service.dataset.settings = Settings(text_model=settings.get(model_state))
    assert search_titles(service, "sofa") == ["sofa"]


def test_requests_do_not_wait_for_a_background_load(service, cache, monkeypatch):
    load_started, load_allowed = threading.Event(), threading.Event()

    def load_when_allowed(setting):
        load_started.set()
        assert load_allowed.wait(30)
        return TextModel(setting)

    monkeypatch.setattr(text_models, "TextModel", load_when_allowed)

    async def search_during_load():
        task = asyncio.create_task(cache.load_in_background(lambda: service.dataset))
        async with asyncio.timeout(30):
            await asyncio.to_thread(load_started.wait, 30)
            assert search_titles(service, "sofa") == ["sofa"]
            load_allowed.set()
            while search_titles(service, "sofa") != ["sofa", "settee"]:
                await asyncio.sleep(0.01)
        task.cancel()

    asyncio.run(search_during_load())


def test_close_items_equal_those_of_an_exact_scan():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(20, 256))[np.arange(600) % 20] + rng.normal(0, 1, (600, 256))
    items = [{"id": str(index), "vectors": {"v": vector}} for index, vector in enumerate(vectors)]
    catalog = InMemoryService([{"id": "no vector"}, *items], train=False).dataset.items
    [(_, sketches)] = catalog.iterate_sketches()
    [codes] = compute_sketches(vectors[:1])
    cosines = decode_sketches(sketches, np.arange(601)) @ codes / np.linalg.norm(codes)
    matches = meaning.find_close_items(sketches, codes)
    assert matches.item_indices.tolist() == np.flatnonzero(cosines >= meaning.MIN_COSINE).tolist()
    assert matches.cosines == pytest.approx(cosines[matches.item_indices], abs=1e-5)
