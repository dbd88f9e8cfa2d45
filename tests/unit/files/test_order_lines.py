import pytest

UNIT_PRICES = "1,u,a,1,2.5\n1,u,b,2,4\n2,v,a,4,2.5\n"
LINE_TOTALS = "1,u,a,1,2.5\n1,u,b,2,8\n2,v,a,4,10\n"
UNCLEAR = "1,u,a,1,2.5\n1,u,b,2,8\n"


@pytest.mark.parametrize(
    ("column", "lines", "role", "expected_values"),
    [
        ("Price", UNIT_PRICES, None, [2.5, 4, 2.5]),
        ("Amount", UNIT_PRICES, None, [2.5, 4, 2.5]),
        ("Price", LINE_TOTALS, None, [2.5, 4, 2.5]),
        ("Total", LINE_TOTALS, None, [2.5, 4, 2.5]),
        ("value", UNCLEAR, None, [2.5, 8]),
        ("Revenue", UNCLEAR, None, [2.5, 4]),
        ("Line Total", UNCLEAR, "value", [2.5, 4]),
        ("Revenue", UNCLEAR, "unit_price", [2.5, 8]),
        ("Summe", UNCLEAR, "line_total", [2.5, 4]),
        ("Total", "1,u,a,1,12\n1,u,b,2,12\n2,v,a,4,10\n", None, [4, 4, 2.5]),
        ("Amount", "1,u,a,1,5\n1,u,b,1,5\n2,v,a,3,5\n", None, [5, 5, 5]),
    ],
)
def test_value_becomes_a_unit_price(parse_content, column, lines, role, expected_values):
    roles = {column: role} if role else {}
    result = parse_content(f"order_id,user,item,qty,{column}\n{lines}", roles=roles)
    assert result.get_column("value") == expected_values


def test_lines_of_one_item_keep_their_revenue(parse_content):
    result = parse_content(
        "order_id,user,item,qty,price\n1,u,a,3,10\n1,u,b,1,4\n1,u,a,1,6\n2,u,a,1,10\n1,u,b,1,4\n"
    )
    assert [(row["item_id"], row["quantity"], row["value"]) for row in result.rows] == [
        ("a", 4, 9),
        ("b", 2, 4),
        ("a", 1, 10),
    ]
    assert "2 lines repeat an item" in result.notes


def test_a_repeated_event_id_is_a_retry(parse_content):
    result = parse_content("event_id,user,item,qty\n1,u,a,3\n1,u,a,3\n")
    assert result.get_column("quantity") == [3, 3]


def test_quantity_has_a_limit_and_recommendation_id_is_kept(parse_content):
    result = parse_content("user,item,qty,recommendationId\nu,a,0.5,r1\nu,b,5012345678900,\n")
    assert [(row["quantity"], row["recommendation_id"]) for row in result.rows] == [(0.5, "r1")]
    assert "larger than 1000000000" in result.row_errors[3]


@pytest.mark.parametrize(
    ("lines", "expected_orders"),
    [
        (["1,u,a,5,01", "2,u,a,-5,02"], []),
        (["2,u,a,-5,01", "1,u,a,5,01"], []),
        (["1,u,a,2,01", "1,u,a,3,01", "2,u,a,-5,02"], []),
        (["1,u,a,5,01", "2,u,a,5,02", "3,u,a,-5,03"], ["1"]),
        (["1,u,a,5,01", "2,u,a,-5,02", "3,u,a,5,03"], ["3"]),
        (["1,u,a,5,01", "2,u,a,-1,02"], ["1"]),
        (["1,u,a,5,01", "2,u,a,9,02", "3,u,a,-5,03"], ["1", "2"]),
        (["1,u,a,5,02", "2,u,a,-5,01"], ["1"]),
        (["1,u,a,5,01", "2,v,a,-5,02", "3,u,b,-5,02"], ["1"]),
        (["1,,a,5,01", "2,,a,-5,02"], ["1"]),
    ],
)
def test_a_return_cancels_the_previous_purchase_of_that_quantity(
    parse_content, lines, expected_orders
):
    rows = "".join(f"{line[:-2]}2024-01-{line[-2:]}\n" for line in lines)
    result = parse_content(f"order_id,customer,sku,quantity,date\n{rows}")
    assert result.get_column("event_id") == expected_orders


def test_the_return_of_a_refunded_order_cancels_no_earlier_one(parse_content):
    result = parse_content(
        "order_id,customer,sku,quantity,date,status\n1,u,a,5,2024-01-01,paid\n"
        "2,u,a,5,2024-01-02,refunded\n3,u,a,-5,2024-01-03,paid\n"
    )
    assert result.get_column("event_id") == ["1"]


def test_undated_returns_cancel_nothing(parse_content):
    result = parse_content("order_id,customer,sku,quantity\n1,u,a,5\n2,u,a,-5\n")
    assert result.get_column("event_id") == ["1"]


def test_charges_in_order_lines_become_unavailable_items(parse_content):
    charges = ["POSTAGE", "Express shipping", "Shipping & Handling", "Bank Charges", "Discount"]
    products = ["Baby carriage", "Postage stamp album", "Shipping box", "Entry fee"]
    rows = [f"{title},{title}" for title in charges + products] * 2 + ["Entry fee,postage"]
    content = "order_id,customer,quantity,sku,description\n" + "".join(
        f"{index},u,1,{row}\n" for index, row in enumerate(rows)
    )
    result = parse_content(content, "items")
    assert {row["id"] for row in result.rows if row.get("available") is False} == set(charges)
    assert not any("available" in row for row in result.rows if row["id"] in products)
    assert "5 in all: Bank Charges (Bank Charges), " in result.notes


def test_a_catalogue_keeps_a_product_that_is_named_like_a_charge(parse_content):
    [record] = parse_content("sku,title\na,Delivery\n", "items").rows
    assert "available" not in record
