"""Filters against a reference evaluator, and a request's other constraints and re-rankers."""

import operator
import time
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from warmfm.errors import InvalidInput
from warmfm.schemas.timestamps import format_time

from tests.in_memory_service import InMemoryService, count_with_prefix, make_events, make_items

FIELD_VALUES = {
    "brand": ["Aster", "Birch", "Cove"],
    "tag": ["red", "wool", "sale", "new"],
    "price": [-1.5, 0, 9.99, 10, 250],
    "seller": ["u1", "U1", "u2"],
    "stock": [0, 1, 7],
    "depot.eu": [0, 1, 7],
    "depot.us.east": [0, 1, 7],
    "offers.size": ["S", "M", "m"],
    "id": ["0", "7", "bare", "other-bare", "unknown"],
}
NUMERIC_FIELDS = ("price", "stock", "depot.eu", "depot.us.east")
COMPARISON_OPERATORS = {
    "$lt": operator.lt,
    "$lte": operator.le,
    "$gt": operator.gt,
    "$gte": operator.ge,
}


def make_random_item(rng, id):
    def sample_value(field):
        return FIELD_VALUES[field][rng.integers(len(FIELD_VALUES[field]))]

    features = {"brand": sample_value("brand"), "price": sample_value("price")}
    features["tag"] = [tag for tag in FIELD_VALUES["tag"] if rng.random() < 0.4]
    attributes = {"seller": sample_value("seller"), "stock": sample_value("stock")}
    attributes["depot.eu"] = sample_value("depot.eu")
    depots = [("eu", sample_value("depot.eu")), ("us", {"east": sample_value("depot.us.east")})]
    attributes["depot"] = dict(depots[index] for index in rng.permutation(2)[: rng.integers(3)])
    attributes["offers"] = [{"size": sample_value("offers.size")} for _ in range(rng.integers(3))]
    sections = {"features": features, "attributes": attributes}
    sparse_sections = {
        section: {field: value for field, value in fields.items() if rng.random() < 0.8}
        for section, fields in sections.items()
    }
    return {"id": id, **sparse_sections}


def get_field_values(item, name):
    fields = item["features"] | item["attributes"] | {"id": item["id"]}
    value = fields.get(name, [])
    values = list(value) if isinstance(value, list) else [value]
    if "." in name:
        nested_values = [fields]
        for key in name.split("."):
            children = [parent[key] for parent in nested_values if key in parent]
            nested_values = [
                element
                for child in children
                for element in (child if isinstance(child, list) else [child])
            ]
        values += nested_values
    return values


def matches_filter(item, filter, context_item):
    def matches_clause(name, condition):
        if name in ("$and", "$or"):
            combine = all if name == "$and" else any
            return combine(matches_filter(item, branch, context_item) for branch in condition)
        if name == "$not":
            return not matches_filter(item, condition, context_item)
        return matches_condition(get_field_values(item, name), condition, context_item)

    return all(matches_clause(name, condition) for name, condition in filter.items())


def matches_comparison(compare, item_values, operands):
    return any(compare(value, operand) for value in item_values for operand in operands)


def expand_operand(operand, context_item):
    if isinstance(operand, list):
        return [value for element in operand for value in expand_operand(element, context_item)]
    if isinstance(operand, dict):
        return get_field_values(context_item, operand["$item"])
    return [operand]


def matches_condition(item_values, condition, context_item):
    def matches_operator(name, operand):
        if name == "$not":
            return not matches_condition(item_values, operand, context_item)
        if name == "$exists":
            return bool(item_values) == operand
        operands = expand_operand(operand, context_item)
        if name == "$all":
            return bool(operands) and all(value in item_values for value in operands)
        compare = COMPARISON_OPERATORS.get(name, operator.eq)
        return matches_comparison(compare, item_values, operands) != (name in ("$ne", "$nin"))

    if not isinstance(condition, dict) or "$item" in condition:
        condition = {"$eq": condition}
    return all(matches_operator(name, operand) for name, operand in condition.items())


def make_condition_strategy(field):
    referenced_fields = NUMERIC_FIELDS if field in NUMERIC_FIELDS else [field]
    reference = st.fixed_dictionaries({"$item": st.sampled_from(referenced_fields)})
    value = st.sampled_from(FIELD_VALUES[field]) | reference
    range_operators = COMPARISON_OPERATORS if field in NUMERIC_FIELDS else ()
    operands = dict.fromkeys(["$eq", "$ne", *range_operators], value)
    operands |= dict.fromkeys(["$in", "$nin", "$all"], st.lists(value, max_size=4) | reference)
    operands["$exists"] = st.booleans()
    single_operator = st.one_of(
        [st.fixed_dictionaries({name: operand}) for name, operand in operands.items()]
    )
    two_operators = st.builds(operator.or_, single_operator, single_operator)
    negation = st.fixed_dictionaries({"$not": single_operator})
    return st.fixed_dictionaries({field: value | single_operator | two_operators | negation})


FILTERS = st.recursive(
    st.one_of([make_condition_strategy(field) for field in FIELD_VALUES]),
    lambda inner: (
        st.builds(operator.or_, inner, inner)
        | st.fixed_dictionaries({"$not": inner})
        | st.dictionaries(st.sampled_from(["$and", "$or"]), st.lists(inner, max_size=3))
    ),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def random_catalog():
    """Every item is written twice, so that the columns hold replaced values too."""
    rng = np.random.default_rng(0)
    service = InMemoryService()
    for _ in range(2):
        items = [make_random_item(rng, str(id)) for id in range(150)]
        service.add_batch(items)
    bare_ids = "bare", "other-bare"  # items without a record
    service.add_batch(events=[{"user_id": "u", "item_id": id} for id in bare_ids])
    return service, [*items, *({"id": id, "features": {}, "attributes": {}} for id in bare_ids)]


@pytest.fixture(scope="module")
def trained_service():
    items = [
        item | {"attributes": {"style": f"{item['id'][0]}{int(item['id'][1:]) % 7}"}}
        for item in make_items()
    ]
    return InMemoryService(items, make_events())


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(FILTERS, st.integers(-8, 8))
def test_filters_agree_with_reference_evaluator(random_catalog, filter, context_index):
    service, items = random_catalog
    context_item = items[context_index]
    expected = {item["id"] for item in items if matches_filter(item, filter, context_item)}
    ids = service.recommend_ids(filter=filter, n=1000, item_ids=[context_item["id"]])
    assert set(ids) == expected - {context_item["id"]}


def test_paths_that_share_a_column_do_not_match_each_other():
    def make_item(index, offset):
        return {"id": str(index), "attributes": {"stores": {f"s{index + offset}": 1, "all": index}}}

    service = InMemoryService([make_item(index, 0) for index in range(600)], train=False)
    service.add_batch([make_item(index, 1) for index in range(600)])
    assert len(service.dataset.items.attribute_index) < 600
    for index in range(0, 600, 7):
        assert service.recommend_ids(filter={f"stores.s{index + 1}": 1}) == [str(index)]
    assert service.recommend_ids(filter={"stores.s0": {"$exists": True}}) == []


def test_item_operand_can_name_another_field_and_ignores_values_of_another_type():
    service = InMemoryService(
        [
            {"id": "a", "features": {"size": 2}, "attributes": {"parts": ["b", 3, "gone", None]}},
            {"id": "b", "features": {"size": 3, "tag": {"red": 1, "old": 0}}},
            {"id": "3", "features": {"size": 4, "tag": "old"}},
            {"id": "d", "features": {"tag": "Red"}},
        ],
        train=False,
    )
    for item_id, filter, expected_ids in (
        ("a", {"id": {"$in": {"$item": "parts"}}}, ["3", "b"]),
        ("a", {"size": {"$item": "parts"}}, ["b"]),
        ("a", {"size": {"$gt": {"$item": "parts"}}}, ["3"]),
        ("b", {"tag": {"$item": "tag"}}, ["d"]),
    ):
        assert sorted(service.recommend_ids(item_ids=[item_id], filter=filter)) == expected_ids


def make_nested_filter(depth):
    return {"$not": make_nested_filter(depth - 1)} if depth else {"brand": "Aster"}


@pytest.mark.parametrize(
    ("filter", "expected_text"),
    [
        ({"brnad": "Aster"}, "brnad"),
        ({"price": {"$less": 3}}, r"\$less"),
        ({"price": {"$lt": "cheap"}}, r"price.\$lt: expected a number"),
        ({"price": "cheap"}, "price: expected a number"),
        ({"brand": {"$gt": 3}}, "no order"),
        ({"brand": ["Aster"]}, r"\$in"),
        ({"tag": {"$in": "red"}}, "expected a list"),
        ({"id": {"$gt": 3}}, "no order"),
        ({"price": 10**400}, "expected a number"),
        ({"brand.eu": 3}, "brand.eu"),
        ({"price": {"$item": "price"}}, "item_ids: required"),
        ({"price": {"$item": "prize"}}, "prize"),
        ({"price": {"$item": 3}}, "name of a field"),
        ({"$or": [3]}, "an object"),
        ({"$nor": []}, r"\$nor"),
        ({"published_at": {"$gt": "soon"}}, "expected a time"),
        (make_nested_filter(20), "nested"),
        ({"$or": [{"brand": "Aster"}] * 500}, "conditions"),
        ({"$or": [{}] * 500}, "conditions"),
        ({"brand": {"$in": ["x"] * 20_000}}, "values"),
    ],
)
def test_invalid_filter_is_rejected_with_cause(random_catalog, filter, expected_text):
    with pytest.raises(InvalidInput, match=expected_text):
        random_catalog[0].recommend_ids(filter=filter)


def test_feature_filter_ignores_case_and_matches_integer_as_text(random_catalog):
    def get_matching_ids(filter):
        return random_catalog[0].recommend_ids(filter=filter, n=1000)

    assert get_matching_ids({" BRAND": "aster "}) == get_matching_ids({"brand": "Aster"}) != []
    assert get_matching_ids({"stock": "7"}) == get_matching_ids({"stock": 7}) != []
    assert get_matching_ids({"stock": "07"}) == []


def test_filter_finds_single_low_ranked_match():
    service = InMemoryService(make_items(3000), make_events())
    service.add_batch([{"id": "needle", "features": {"tag": ["b"]}, "attributes": {"rare": True}}])
    assert "needle" not in service.recommend_ids(user_id="ua0", n=1000)
    assert service.recommend_ids(user_id="ua0", filter={"rare": True}) == ["needle"]


def test_filter_on_removed_field_matches_nothing():
    service = InMemoryService([{"id": "x", "features": {"on_sale": True}}])
    service.add_batch([{"id": "x"}])
    assert service.recommend_ids(filter={"on_sale": True}) == []


def test_availability_window_applies_without_writes(monkeypatch):
    now = time.time()
    window = {"published_at": format_time(now + 100), "expires_at": format_time(now + 200)}
    service = InMemoryService([{"id": "x", **window}])
    for current_time, expected_ids in (now, []), (now + 150, ["x"]), (now + 250, []):
        monkeypatch.setattr("time.time", partial(float, current_time))
        assert service.recommend_ids() == expected_ids
        assert service.recommend_ids(filter={"published_at": {"$gt": now}}) == expected_ids


def test_candidates_and_exclude(trained_service):
    assert trained_service.recommend_ids(user_id="ua0", candidates=[]) == []
    ranked = trained_service.recommend_ids(
        history=["a0"], candidates=["b1", "a1", "a1", "a2", "?"], exclude=["a2"]
    )
    assert ranked == ["a1", "b1"]


def test_boost_is_monotonic_for_positive_and_negative_scores(trained_service):
    def get_scores(factor):
        boost = [{"filter": {"tag": "b"}, "factor": factor}]
        request = {"user_id": "ua0", "n": 100, "boost": boost, "signals": {"model": 1}}
        items = trained_service.get_response(**request)["items"]
        return {item["id"]: item["score"] for item in items}

    base_scores = get_scores(1)
    boosted_scores = get_scores(2)
    demoted_scores = get_scores(0.5)
    assert min(base_scores.values()) < 0 < max(base_scores.values())
    for id, score in base_scores.items():
        if id.startswith("b"):
            assert demoted_scores[id] < score < boosted_scores[id]
        else:
            assert demoted_scores[id] == boosted_scores[id]
    max_boost = [{"filter": {"tag": "b"}, "factor": 1e9}]
    boosted_ids = trained_service.recommend_ids(user_id="ua0", boost=max_boost)
    assert count_with_prefix("b", boosted_ids) == 10


def test_distinct_keeps_the_best_of_each_value_over_all_pages(trained_service):
    all_items = trained_service.get_response(user_id="ua0", n=100, details=True)["items"]
    best_by_style = {}
    for item in all_items:
        best_by_style.setdefault(item["attributes"]["style"], item["id"])
    request = {"user_id": "ua0", "n": 8, "distinct": "style"}
    first = trained_service.get_response(**request)
    second = trained_service.get_response(**request, cursor=first["next"])
    assert [item["id"] for item in first["items"] + second["items"]] == list(best_by_style.values())
    assert second["next"] is None
    assert len(trained_service.recommend_ids(user_id="ua0", distinct="tag")) == 2


def test_diversity_adds_items_from_other_group(trained_service):
    assert count_with_prefix("b", trained_service.recommend_ids(user_id="ua0")) == 0
    diverse_ids = trained_service.recommend_ids(user_id="ua0", diversity=0.9)
    assert 0 < count_with_prefix("b", diverse_ids) < 10


def test_explore_reserves_fraction_for_relevant_cold_items():
    service = InMemoryService(make_items(), make_events())
    service.add_batch(
        [{"id": f"new-{t}{i}", "features": {"tag": [t]}} for t in "ab" for i in range(20)]
    )
    ids = service.recommend_ids(user_id="ua0", explore=0.3, signals={"counts": 1, "content": 1})
    assert (len(set(ids)), count_with_prefix("new-a", ids)) == (10, 3)


def test_pagination_ends_at_limit_and_invalid_cursor_is_rejected():
    service = InMemoryService(make_items(600))
    ids = []
    cursor = None
    for _ in range(4):
        response = service.get_response(n=300, cursor=cursor)
        ids = ids + [item["id"] for item in response["items"]]
        cursor = response["next"]
    assert (len(ids), len(set(ids)), cursor) == (1000, 1000, None)
    for invalid_cursor in "x", "é", "AAAA":
        with pytest.raises(InvalidInput, match="cursor"):
            service.get_response(cursor=invalid_cursor)


@pytest.mark.parametrize(
    "option", [{"signals": {"luck": 1}}, {"include_seen": ["luck"]}, {"distinct": "luck"}]
)
def test_unknown_option_value_is_rejected(trained_service, option):
    with pytest.raises(InvalidInput, match="luck"):
        trained_service.get_response(**option)


@pytest.mark.parametrize(
    "option", [{"distinct": "Price"}, {"fields": ["Price"]}, {"filter": {"Price": 1}}]
)
def test_unknown_field_error_lists_the_closest_names_first(option):
    features = {"UnitPrice": 2.5} | {f"field{index}": "a" for index in range(9)}
    service = InMemoryService([{"id": "a", "features": features}], train=False)
    with pytest.raises(InvalidInput, match=r"closest names are 'unitprice'(, 'field\d'){4}$"):
        service.get_response(**option)
