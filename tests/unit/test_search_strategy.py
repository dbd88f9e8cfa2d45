"""The strategy `search`, as a shop uses it."""

import unicodedata

import pytest
from warmfm import limits
from warmfm.errors import InvalidInput

from tests.in_memory_service import InMemoryService, make_events, make_items

TITLES = [
    "Crème brûlée torch",
    "Cafe table",
    "Straße map",
    "Smørrebrød board",
    "LEGO™ castle",
    "ＵＳＢ hub",
    "Paper lanterns",
    "Wooden box",
    "Batteries",
    "Kitchen knives",
    "Striped T-shirt",
    "Tea cup",
    "Doormat",
    "Children's apron",
    "L’Oréal shampoo",
    "Bottle 500ml",
    "Jar 0,5 l",
    "Puzzle 1,000 pieces",
    "The Who",
    "It",
    "绿茶礼盒",
    "红色 连衣裙",
    "子猫の本",
    unicodedata.normalize("NFD", "ガラス"),
    "Чайная ложка",
    "किताब",
    "Christmas wreath",
    "Umbrella",
    "Rocky II",
    "Catalogue 2003",
    "R.E.M. poster",
]


def make_service(items, events=()):
    return InMemoryService(items, events, train=False)


def make_titled_service(*titles):
    return make_service(
        [{"id": f"i/{index}", "title": title} for index, title in enumerate(titles)]
    )


def search_ids(service, query, **options):
    return service.recommend_ids(strategy="search", query=query, **options)


def search_titles(service, query, **options):
    response = service.get_response(strategy="search", query=query, details=True, **options)
    return [item["title"] for item in response["items"]]


@pytest.fixture(scope="module")
def shop():
    return make_titled_service(*TITLES)


@pytest.mark.parametrize(
    ("query", "expected_title"),
    [
        ("creme brulee", "Crème brûlée torch"),
        ("CAFÉ", "Cafe table"),
        ("strasse", "Straße map"),
        ("smorrebrod", "Smørrebrød board"),
        ("lego ", "LEGO™ castle"),
        ("usb", "ＵＳＢ hub"),
        ("ｃａｓｔｌｅ", "LEGO™ castle"),
        ("lantern ", "Paper lanterns"),
        ("boxes", "Wooden box"),
        ("battery", "Batteries"),
        ("knife", "Kitchen knives"),
        ("tshirts", "Striped T-shirt"),
        ("t shirt", "Striped T-shirt"),
        ("tsh", "Striped T-shirt"),
        ("teacups", "Tea cup"),
        ("door mats", "Doormat"),
        ("door ma", "Doormat"),
        ("childrens", "Children's apron"),
        ("child ", "Children's apron"),
        ("loreal", "L’Oréal shampoo"),
        ("l'oreal", "L’Oréal shampoo"),
        ("500 ml", "Bottle 500ml"),
        ("0.5l", "Jar 0,5 l"),
        ("1000 piece", "Puzzle 1,000 pieces"),
        ("the who", "The Who"),
        ("the", "The Who"),
        ("it", "It"),
        ("绿茶", "绿茶礼盒"),
        ("盒", "绿茶礼盒"),
        ("红色连衣裙", "红色 连衣裙"),
        ("猫", "子猫の本"),
        ("ｶﾞﾗｽ", unicodedata.normalize("NFD", "ガラス")),
        ("がらす", unicodedata.normalize("NFD", "ガラス")),
        ("ложки", "Чайная ложка"),
        ("किताब", "किताब"),
        ("2", "Rocky II"),
        ("200", "Catalogue 2003"),
        ("rem", "R.E.M. poster"),
        ("r.e.m", "R.E.M. poster"),
        ("umb", "Umbrella"),
        ("umbrela", "Umbrella"),
        ("umbrelas", "Umbrella"),
        ("chrsitmsa", "Christmas wreath"),
        ("chirstm", "Christmas wreath"),
        ("bxo", "Wooden box"),
        ("a wreath for my porch", "Christmas wreath"),
        ("xqzvw", None),
        ("fox", None),
        ("qwjk tablx", None),
        ("the zzzzzz", None),
        ("犬", None),
        ("501ml", None),
        ("?! 🙂", None),
        (" ", None),
        ("\0", None),
    ],
)
def test_query_finds_only_its_item(shop, query, expected_title):
    assert search_titles(shop, query) == ([expected_title] if expected_title else [])


@pytest.mark.parametrize(
    ("query", "expected_titles"),
    [
        ("mug", ["Mug", "Red mug", "Mug tree with six hooks", "Mugwort"]),
        ("mug ", ["Mug", "Red mug"]),
        ("blue vase", ["Tall blue vase", "Vase, tall, blue", "Vase"]),
        ("star s", ["Star stencil", "Star"]),
        ("lamp ", ["Lamp"]),
        ("run", ["Run club", "Running club"]),
    ],
)
def test_relevance_orders_results(query, expected_titles):
    service = make_titled_service(*reversed(expected_titles), "Lamb", "Unrelated")
    assert search_titles(service, query) == expected_titles


def test_popularity_outweighs_title_length_but_not_an_exact_title():
    titles = {"exact": "Space saga", "short": "Space saga: the cartoon"}
    titles["popular"] = "Space saga: episode four, in which the empire returns"
    items = [{"id": id, "title": title} for id, title in titles.items()]
    assert search_ids(make_service(items), "space saga") == ["exact", "short", "popular"]
    events = [{"user_id": f"u{n}", "item_id": "popular"} for n in range(50)]
    events += [{"user_id": "u0", "item_id": id} for id in ("exact", "short")]
    assert search_ids(make_service(items, events), "space saga") == ["exact", "popular", "short"]


def test_rare_spelling_also_finds_the_common_one():
    service = make_titled_service(*["Moisturiser"] * 3, *["Moisturizer"] * 60)
    assert search_titles(service, "moisturiser", n=4) == ["Moisturiser"] * 3 + ["Moisturizer"]
    assert set(search_titles(service, "moisturizer", n=100)) == {"Moisturizer"}


def test_rare_word_ranks_before_common_word():
    service = make_titled_service("Red hat", "Red cap", "Red tie", "Old teapot")
    assert search_titles(service, "red teapot")[0] == "Old teapot"


def test_title_ranks_before_features_and_description_and_attributes_are_private():
    items = [
        {"id": "1", "title": "Throw", "description": "Pure linen"},
        {"id": "2", "title": "Napkin", "features": {"material": "Linen", "organic": True}},
        {"id": "3", "title": "A very long tablecloth of washed linen with a hem and tassels"},
        {"id": "4", "title": "Rug", "attributes": {"supplier": "linen"}},
    ]
    service = make_service(items, [{"user_id": f"u{n}", "item_id": "1"} for n in range(50)])
    assert search_ids(service, "linen") == ["3", "2", "1"]
    assert search_ids(service, "organic") == ["2"]


def test_id_finds_its_item():
    titles = {"SKU-9/b": "Vase", "x": "Case for SKU 9 B", "1984": "Jaws", "y": "1984"}
    service = make_service([{"id": id, "title": title} for id, title in titles.items()])
    assert search_ids(service, "SKU-9/b") == search_ids(service, "sku 9 b") == ["SKU-9/b", "x"]
    assert search_ids(service, "1984") == ["y", "1984"]


def test_writes_are_searchable_at_once():
    service = make_titled_service("Teapot")
    service.add_batch([{"id": "new", "title": "Zither"}], learn=False)
    assert search_ids(service, "zither") == search_ids(service, "zithre") == ["new"]
    service.add_batch([{"id": "new", "title": "Banjo"}], learn=False)
    assert search_ids(service, "zither") == search_ids(service, "zi") == []
    assert search_ids(service, "banjo") == ["new"]
    service.add_batch([{"id": "new", "title": "Banjo", "available": False}], learn=False)
    assert search_ids(service, "banjo") == search_ids(service, "new") == []


def test_bought_items_are_found_and_disliked_items_are_not():
    items = [{"id": id, "title": "Mug"} for id in ("bought", "disliked", "other")]
    events = [
        {"user_id": "u", "item_id": "bought", "type": "purchase"},
        {"user_id": "u", "item_id": "disliked", "type": "dislike"},
    ]
    service = make_service(items, events)
    assert set(search_ids(service, "mug", user_id="u")) == {"bought", "other"}
    assert search_ids(service, "mug", user_id="u", include_seen=False) == ["other"]


def test_best_matching_variant_represents_its_product():
    service = make_service(
        [
            {"id": color, "title": f"{color} shirt", "attributes": {"variant_of": "shirt"}}
            for color in ("red", "blue", "green")
        ]
    )
    assert search_ids(service, "blue shirt") == ["blue"]
    assert len(search_ids(service, "shirt")) == 1


@pytest.fixture(scope="module")
def trained_shop():
    """It has more equal titles than are scored without retrieval."""
    items = [item | {"title": "Plain mug"} for item in make_items(200)]
    items.append({"id": "best", "title": "Mug", "features": {"tag": ["c"]}})
    service = InMemoryService(items, make_events(60, 30, 8), train=False)
    service.retrain()
    return service


@pytest.mark.parametrize("group", "ab")
@pytest.mark.parametrize("candidates", [None, ["best", "a1", "a2", "a3", "b1", "b2", "b3"]])
def test_user_score_only_breaks_ties(trained_shop, group, candidates):
    ids = search_ids(trained_shop, "mug", user_id=f"u{group}0", n=3, candidates=candidates)
    assert ids[0] == "best"
    assert [id[0] for id in ids[1:]] == [group, group]


def test_pages_hold_every_match_once(trained_shop):
    ids, cursor = [], None
    for _ in range(3):
        page = trained_shop.get_response(strategy="search", query="mug", n=150, cursor=cursor)
        ids += [item["id"] for item in page["items"]]
        cursor = page["next"]
    assert len(ids) == len(set(ids)) == 401
    assert cursor is None


def test_filter_and_boost_apply(trained_shop):
    assert {id[0] for id in search_ids(trained_shop, "mug", filter={"tag": "a"})} == {"a"}
    boost = [{"filter": {"tag": "a"}, "factor": 2}]
    assert {id[0] for id in search_ids(trained_shop, "mug", boost=boost)} == {"a"}


@pytest.mark.parametrize("signals", [None, {"counts": 1}])
def test_explained_signals_sum_to_the_score(trained_shop, signals):
    request = {"query": "mug", "user_id": "ua0", "signals": signals, "explain": True}
    response = trained_shop.get_response(strategy="search", **request)
    assert response["basis"] == "search"
    for item in response["items"]:
        assert sum(item["because"]["signals"].values()) == pytest.approx(item["score"], abs=1e-3)


def test_explanation_names_each_match():
    item = {"id": "1", "title": "Red tea cup", "features": {"material": "porcelain"}}
    service = make_service([item | {"description": "With saucer and handle"}])
    query = "red teacup porcelian saucers han"
    [item] = service.get_response(strategy="search", query=query, explain=True)["items"]
    assert [tuple(match.values()) for match in item["because"]["matches"]] == [
        ("exact", "red", "red", "title"),
        ("compound", "teacup", "tea cup", "title"),
        ("spelling", "porcelian", "porcelain", "features"),
        ("inflection", "saucers", "saucer", "description"),
        ("prefix", "han", "handle", "description"),
    ]


def test_query_with_too_many_words_is_refused(shop):
    words = [f"w{index}" for index in range(limits.MAX_QUERY_WORDS + 1)]
    assert search_ids(shop, " ".join(words[1:])) == []
    with pytest.raises(InvalidInput, match="query: more than 64 words"):
        search_ids(shop, " ".join(words))


def test_trailing_space_ends_the_completion_of_a_known_word():
    service = make_titled_service("Tea", "Teak table")
    assert search_titles(service, "tea") == ["Tea", "Teak table"]
    assert search_titles(service, "tea ") == ["Tea"]
