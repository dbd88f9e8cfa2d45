"""Words that two items share by coincidence must not make them similar."""

import numpy as np
import pytest
from warmfm.schemas.requests import ItemListRequest

from tests.in_memory_service import InMemoryService

HORROR_TITLES = ["The Shining", "Misery", "Psycho", "Carrie", "Halloween", "Poltergeist"]
ROMANCE_TITLES = ["Casablanca", "Atonement", "Titanic", "Amelie", "Ghost", "Notorious"]
COMEDY_TITLES = ["Airplane", "Clerks", "Ghostbusters", "Sleeper", "Zoolander", "Elf"]
FILMS = {"horror": HORROR_TITLES, "romance": ROMANCE_TITLES, "comedy": COMEDY_TITLES}


def make_item(title, **features):
    return {"id": title, "title": title, "features": features}


def score_similar_items(service, item_id):
    entries = service.recommender.find_similar_items(item_id, ItemListRequest(n=100))
    return {entry["id"]: entry["score"] for entry in entries}


def list_similar_ids(service, item_id, count):
    return list(score_similar_items(service, item_id))[:count]


@pytest.mark.parametrize("user_count", [0, 40])
def test_shared_word_relates_films_only_within_a_genre(user_count):
    rng = np.random.default_rng(0)
    items = [make_item(title, genre=[genre]) for genre in FILMS for title in FILMS[genre]]
    items += [
        make_item("Shining Through", genre=["romance"]),
        make_item("Psycho II", genre=["horror"]),
    ]
    events = [
        {"user_id": f"{genre}{user}", "item_id": str(title)}
        for genre, titles in FILMS.items()
        for user in range(user_count)
        for title in rng.choice(titles, 4, replace=False)
    ]
    service = InMemoryService(items, events)
    assert "Shining Through" not in list_similar_ids(service, "The Shining", 6)
    assert set(list_similar_ids(service, "Shining Through", 5)) <= set(ROMANCE_TITLES)
    assert list_similar_ids(service, "Psycho II", 1) == ["Psycho"]


def test_function_words_of_another_language_relate_no_items():
    titles = ["Bougie à la vanille", "Mug à la française", "Bougie parfumée", "Travel mug"]
    titles += [f"{color} {noun}" for color in ("Red", "Blue") for noun in ("towel", "lamp", "vase")]
    service = InMemoryService([make_item(title) for title in titles])
    scores = score_similar_items(service, "Bougie à la vanille")
    assert next(iter(scores)) == "Bougie parfumée"
    assert scores["Mug à la française"] < 0.3 * scores["Bougie parfumée"]
    assert list_similar_ids(service, "Mug à la française", 1) == ["Travel mug"]


def test_shared_word_relates_items_of_different_brands():
    items = [
        make_item(f"{adjective} {noun}", brand=brand)
        for brand, adjective in (("Aster", "Steel"), ("Birch", "Glass"))
        for noun in ("kettle", "teapot", "jug", "bowl")
    ]
    scores = score_similar_items(InMemoryService(items), "Steel kettle")
    assert scores["Glass kettle"] > max(0.3, scores["Glass teapot"] + 0.3)
