"""A vendor's export with arbitrary cells gives valid records, bad rows or InvalidInput."""

import csv
import io
import random
from xml.sax.saxutils import escape

import pytest
from warmfm.errors import InvalidInput

from tests.unit.files.test_merchant_feeds import make_feed
from tests.unit.files.test_vendor_formats import (
    OLDER_SHOPIFY_HEADER,
    SHOPIFY_ORDERS,
    SHOPIFY_PRODUCTS,
    WOOCOMMERCE_PRODUCTS,
)

CELLS = ["", "x" * 600, "NaN", "1e400", "-1", "1,5", "$", "'", '"', "\\", "${x}", "[1", "<p>", ">"]
CELLS += ["id:1", "price", "infinity", "0001-01-01", "5877642-06-25", "2027-01-01/2026", "😀"]
MERCHANT_NAMES = ["title", "price", "sale_price", "sale_price_effective_date", "availability"]
MERCHANT_NAMES += ["color", "size", "product_type", "item_group_id"]
EXPORTS = {
    "shopify-products": (OLDER_SHOPIFY_HEADER + SHOPIFY_PRODUCTS, "items"),
    "shopify-orders": (SHOPIFY_ORDERS, "interactions"),
    "woocommerce": (WOOCOMMERCE_PRODUCTS, "items"),
    "merchant": (None, "items"),
}


def mutate_table(generator, content):
    header, *rows = csv.reader(io.StringIO(content))
    for row in generator.choices(rows, k=len(rows)):
        row[generator.randrange(len(row))] = generator.choice(CELLS)
    output = io.StringIO()
    csv.writer(output).writerows([header, *rows])
    return output.getvalue()


def make_random_feed(generator):
    names = generator.choices(MERCHANT_NAMES, k=10)
    products = [f"<g:{name}>{escape(generator.choice(CELLS))}</g:{name}>" for name in names]
    return make_feed(*(f"{product}<g:price>3 EUR</g:price>" for product in products))


@pytest.mark.parametrize("name", EXPORTS)
def test_mutated_export_raises_only_invalid_input(parse_content, name):
    generator = random.Random(0)
    content, subject = EXPORTS[name]
    record_count = 0
    for _ in range(6):
        mutant = mutate_table(generator, content) if content else make_random_feed(generator)
        try:
            record_count += len(parse_content(mutant, subject).rows)
        except InvalidInput:
            continue
    assert record_count
