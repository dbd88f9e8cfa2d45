"""Any filter or cursor gives a result or InvalidInput, and never another exception."""

import math
import random
from base64 import urlsafe_b64encode

import pytest
from warmfm.errors import InvalidInput
from warmfm.retrieval.filters import FilterEvaluator

from tests.in_memory_service import InMemoryService

FIELD_NAMES = ["price", "tag", "mixed", "depot", "depot.eu", "id", "published_at", "", "$x", "x."]
OPERATORS = ["$eq", "$ne", "$in", "$nin", "$all", "$lt", "$gte", "$exists", "$not", "$item", "x"]
OPERANDS = [None, True, 0, -1.5, 1e308, 10**400, math.nan, math.inf, [], [[]], {}, {"$item": 1}]
OPERANDS += ["", "\0", "a", "NaN", "1e400", "²", "9" * 79, "2027-02-30", "0001-01-01T00:00+23:59"]
OPERANDS += [{"$item": name} for name in FIELD_NAMES]


@pytest.fixture(scope="module")
def shop():
    items = [
        {
            "id": str(index),
            "features": {"price": index, "tag": ["a", "b"][: index % 3]},
            "attributes": {"mixed": [1, "a", "2020-01-01", True][index % 4], "depot": {"eu": 1}},
        }
        for index in range(30)
    ]
    return InMemoryService(items, train=False)


def make_filter(generator):
    if generator.random() < 0.2:
        inner_filter = generator.choice([make_filter(generator), generator.choice(OPERANDS)])
        operand = generator.choice([inner_filter, [inner_filter]])
        return {generator.choice(["$and", "$or", "$not"]): operand}
    condition = generator.choice([generator.choice(OPERANDS), generator.choices(OPERANDS, k=2)])
    for _ in range(generator.choice([0, 1, 1, 1, 2])):
        condition = {generator.choice(OPERATORS): condition}
    return {generator.choice(FIELD_NAMES): condition}


@pytest.mark.parametrize("is_stored", [False, True])
def test_random_filter_is_rejected_with_its_path_or_evaluated(shop, is_stored):
    generator = random.Random(0)
    messages = []
    for _ in range(10_000):
        evaluator = FilterEvaluator(shop.dataset.items, ["3"], is_stored)
        try:
            evaluator.evaluate_filter(make_filter(generator))
        except InvalidInput as error:
            messages.append(str(error))
    assert 1_000 < len(messages) < 9_000
    assert all(message.startswith("filter.") for message in messages)


def test_random_cursor_is_rejected_or_gives_a_full_page(shop):
    generator = random.Random(0)
    messages = []
    for _ in range(1_000):
        data = generator.choice([b"", b"\x01"]) + generator.randbytes(generator.randrange(13))
        suffix = generator.choice(["", "", "=", "A", "é", "\0", " "])
        cursor = urlsafe_b64encode(data).decode().rstrip("=") + suffix
        try:
            assert len(set(shop.recommend_ids(n=5, cursor=cursor))) == 5
        except InvalidInput as error:
            messages.append(str(error))
    assert 100 < len(messages) < 980
    assert all(message.startswith("cursor: ") for message in messages)
