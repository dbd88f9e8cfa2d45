"""Options survive the round trip through the dashboard's form inputs."""

import asyncio

import pytest
from warmfm.dashboard.conditions import split_conditions
from warmfm.dashboard.form_choices import FormChoices, _compute_choices
from warmfm.dashboard.option_form import OptionForm
from warmfm.dashboard.pin_rows import PinRow, apply_pin_action
from warmfm.dashboard.rendering import _TEMPLATES, ItemCard
from warmfm.errors import InvalidInput
from warmfm.schemas.vectors import TEXT_VECTOR_PREFIX

from tests.dashboard import XSS_ITEM_ID, parse_form_fields
from tests.in_memory_service import InMemoryService

FILTERS = [
    {"brand": "Aster"},
    {"size": 42, "on_sale": True, "colour": None},
    {"price": {"$gte": 9.5, "$lt": {"$item": "price"}}, "brand": {"$item": "maker"}},
    {"tag": {"$in": ["a, b", "c"], "$all": [], "$nin": [1, "x"]}},
    {"note": " padded\nlines ", "stock.eu": {"$exists": False}},
    {"$or": [{"brand": "Aster"}, {"$not": {"tag": "sale"}}], "tag": {"$not": {"$eq": "x"}}},
]
OPTIONS = [
    {},
    {"strategy": "personal", "n": 10, "filter": {}, "pins": [], "explore": 0, "distinct": None},
    {"strategy": "popular", "rank_by": "revenue", "window_days": 30, "include_seen": False},
    {"strategy": "similar", "vector": "image", "distinct": "brand", "diversity": 1 / 3},
    {"pins": [{"item_id": "two\nlines%20", "rank": 5}, {"item_id": XSS_ITEM_ID, "rank": 2}]},
    {"frequency_cap": {"impressions": 5, "days": 14}, "distinct": {"brand": 2, "tag": 4}},
    {"candidates": [], "include_seen": ["view"], "details": True},
    *({"filter": filter, "boost": [{"filter": filter, "factor": 1e-9}]} for filter in FILTERS),
]


def submit_form(options, **changed_fields):
    """Render the form of `options`, and return the options of its submission."""
    html = _TEMPLATES.get_template("option_form.html").module.render_options(
        OptionForm.from_options(options, "b-"),
        FormChoices(["brand"], {"brand": []}, []),
        lambda item_id: ItemCard(item_id, item_id, None, {}),
    )
    fields = parse_form_fields(html) | {f"b-{key}": text for key, text in changed_fields.items()}
    return OptionForm.from_fields(fields, "b-").build_options()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_edit_of_one_option_leaves_the_others_identical(options):
    assert submit_form(options) == options
    assert submit_form(options, n="7") == options | {"n": 7}


@pytest.mark.parametrize("filter", FILTERS, ids=str)
def test_new_condition_leaves_the_others_identical(filter):
    new_row = {"field": "rating", "operator": "$gt", "value": " 4 "}
    fields = {f"filter.99.{key}": text for key, text in new_row.items()}
    edited_filter = submit_form({"filter": filter}, **fields)["filter"]
    assert split_conditions(edited_filter) == [*split_conditions(filter), {"rating": {"$gt": 4}}]


def test_change_of_strategy_drops_its_settings():
    options = {"strategy": "popular", "rank_by": "revenue", "window_days": 30}
    assert submit_form(options, strategy="similar") == {"strategy": "similar"}


@pytest.mark.parametrize(
    ("action", "expected_options"),
    [
        ("remove_filter:0", {"distinct": "brand", "exclude": ["x"]}),
        ("remove_cap:0", {"filter": {"tag": "a"}, "exclude": ["x"]}),
        ("remove_option:exclude", {"filter": {"tag": "a"}, "distinct": "brand"}),
    ],
)
def test_remove_buttons(action, expected_options):
    options = {"filter": {"tag": "a"}, "distinct": "brand", "exclude": ["x"]}
    assert submit_form(options, action=action) == expected_options


@pytest.mark.parametrize(
    ("verb", "argument", "expected_pins"),
    [
        ("add_pin", "1:c", "a1 b2 c3"),
        ("add_pin", "7:a", "b2 a7"),
        ("move_pin", "1:b", "b1 a2"),
        ("move_pin", "3:b", "a1 b3"),
        ("remove_pin", ":a", "b2"),
    ],
)
def test_pin_buttons_keep_ranks_unique(verb, argument, expected_pins):
    rows = apply_pin_action([PinRow("a", "1"), PinRow("b", "2")], verb, argument)
    assert " ".join(map("".join, rows)) == expected_pins


def test_choices_omit_the_vector_of_the_text_model():
    vectors = {"image": [1, 0], f"{TEXT_VECTOR_PREFIX}0": [0, 1]}
    service = InMemoryService([{"id": "a", "vectors": vectors}], train=False)
    assert asyncio.run(_compute_choices(service)).vector_names == ["image"]


def test_second_cap_on_one_field_is_refused():
    new_row = {"distinct.99.field": "brand", "distinct.99.count": "3"}
    with pytest.raises(InvalidInput, match="only one cap"):
        submit_form({"distinct": "brand"}, **new_row)
