"""Exports of Shopify and WooCommerce are read with no options."""

import pytest
from warmfm.errors import InvalidInput
from warmfm.files.duckdb_session import DuckDbSession

OLDER_SHOPIFY_HEADER = (
    "Handle,Title,Body (HTML),Vendor,Product Category,Tags,Published,Option1 Name,Option1 Value,"
    "Variant SKU,Variant Inventory Tracker,Variant Inventory Qty,Variant Inventory Policy,"
    "Variant Price,Image Src,Cost per item,Fabric (product.metafields.shopify.fabric),Status\n"
)
NEWER_SHOPIFY_HEADER = (
    "URL handle,Title,Description,Vendor,Product category,Tags,Published on online store,"
    "Option1 name,Option1 value,SKU,Inventory tracker,Inventory quantity,"
    "Continue selling when out of stock,Price,Product image URL,Cost per item,"
    "Fabric (product.metafields.shopify.fabric),Status\n"
)
SHOPIFY_PRODUCTS = """\
tee,Tee,<p>Soft &amp; <b>li</b>ght</p><p>Boxy</p>,Fir,Wear > Tops,"new, eco",TRUE,Size,S,T-S,\
shopify,3,deny,20.00,https://s.example/1.jpg,7,linen,active
tee,,,,,,,,M,T-M,shopify,0,deny,22.00,,7,,
tee,,,,,,,,L,'0071,shopify,-2,CONTINUE,22.00,,7,,
tee,,,,,,,,,,,,,,https://s.example/2.jpg,,,
cap,Cap,,Fir,,,TRUE,Color,Red,,shopify,4,deny,9.00,,,,Active
cap,,,,,,,,Blue,,shopify,0,deny,9.00,,,,
cap,,,,,,,,Grey,,shopify,0,deny,9.00,,,,
zine,Zine,,Fir,,,true,Title,Default Title,ZINE,,0,deny,5.00,,,,active
draft,Draft,,Fir,,,TRUE,Size,S,D-S,,,deny,5.00,,,,draft
draft,,,,,,,,M,D-M,,,deny,5.00,,,,
hidden,Hidden,,Fir,,,FALSE,Title,Default Title,HID,,,deny,5.00,,,,active
old,Old,,Fir,,,TRUE,Title,Default Title,OLD,,,deny,5.00,,,,archived
"""
WOOCOMMERCE_PRODUCTS = r"""ID,Type,SKU,Name,Published,Visibility in catalog,Short description,Description,Date sale price ends,In stock?,Sale price,Regular price,Categories,Images,Parent,Attribute 1 name,Attribute 1 value(s),Attribute 2 name,Attribute 2 value(s),Meta: _api_key
1,variable,tee,Tee,1,visible,,<p>Soft</p>\n<p>Boxy</p>,,1,,,"Wear > Tops, Big\, bold","https://s.example/1.jpg, https://s.example/2.jpg",,Fabric,Linen,Size,"S, M, L",k
2,variation,tee-s,Tee - S,1,visible,,,,1,15,20,,,tee,Size,S,,,
3,variation,tee-m,Tee - M,1,visible,,,,0,,20,,,tee,Size,M,,,
4,"variation, virtual",tee-l,Tee - L,1,visible,,,2020-01-31 23:59:59,backorder,15,20,,,id:1,Size,L,,,
5,variable,cap,Cap,1,visible,A cap,,,1,,,,,,Color,"Red, Blue",,,
6,variation,,Cap - Red,1,visible,,,,1,,9,,,cap,Color,Red,,,
7,variable,,Private,0,visible,,,,1,,,,,,,,,,
8,variation,private-s,Private - S,1,visible,,,,1,,9,,,id:7,,,,,
9,simple,draft,Draft,-1,visible,,,,1,,9,,,,,,,,
10,simple,hidden,Hidden,1,hidden,,,,1,,9,,,,,,,,
11,simple,unpriced,Unpriced,1,visible,,,,1,,,,,,,,,,
12,simple,,No SKU,1,catalog,,,,1,,9,,,,,,,,
"""  # noqa: E501
SHOPIFY_ORDERS = """\
Name,Email,Financial Status,Total,Created at,Lineitem quantity,Lineitem name,Lineitem price,\
Lineitem sku,Billing Street,Cancelled at
#1,a@s.example,paid,31.00,2024-05-01 09:00:00 -0400,1,Tee - S,20.00,T-S,1 Main St,
#1,,,,,2,Zine,5.50,ZINE,,
#2,b@s.example,paid,25.00,2024-05-02 09:00:00 -0400,1,Tee - S,20.00,T-S,,2024-05-02 10:00:00 -0400
#2,b@s.example,,,2024-05-02 09:00:00 -0400,1,Zine,5.00,ZINE,,
#3,c@s.example,refunded,5.00,2024-05-03 09:00:00 -0400,1,Zine,5.00,ZINE,,
#4,,partially_refunded,5.00,2024-05-04 09:00:00 -0400,1,Zine,5.00,ZINE,,
"""


def index_by_id(result):
    assert not result.row_errors
    return {record["id"]: record for record in result.rows}


def get_available_ids(records):
    return {id for id, record in records.items() if record["available"]}


@pytest.mark.parametrize("header", [OLDER_SHOPIFY_HEADER, NEWER_SHOPIFY_HEADER])
def test_shopify_variants_inherit_and_only_those_on_sale_are_available(parse_content, header):
    records = index_by_id(parse_content(header + SHOPIFY_PRODUCTS, "items"))
    assert set(records) == {"T-S", "T-M", "0071", "cap", "ZINE", "D-S", "D-M", "HID", "OLD"}
    assert get_available_ids(records) == {"T-S", "0071", "cap", "ZINE"}
    assert records["T-M"] == {
        "id": "T-M",
        "title": "Tee",
        "description": "Soft & light Boxy",
        "available": False,
        "features": {
            "vendor": "Fir",
            "categories": ["Wear", "Tops"],
            "tags": ["new", "eco"],
            "price": 22,
            "Size": ["M"],
            "Fabric": "linen",
        },
        "attributes": {"image": "https://s.example/1.jpg", "handle": "tee", "variant_of": "tee"},
    }
    assert records["cap"]["features"]["Color"] == ["Red", "Blue", "Grey"]
    assert records["ZINE"]["attributes"]["variant_of"] is None


def test_a_column_option_overrides_the_vendor_format(parse_content):
    roles = {"Handle": "id", "Vendor": "ignore", "Cost per item": "attribute"}
    records = index_by_id(
        parse_content(OLDER_SHOPIFY_HEADER + SHOPIFY_PRODUCTS, "items", roles=roles)
    )
    assert get_available_ids(records) == {"tee", "cap", "zine"}
    assert "vendor" not in records["tee"]["features"]
    assert records["tee"]["attributes"]["Cost per item"] == 7


def test_a_partial_shopify_export_changes_only_its_columns(parse_content):
    [record] = parse_content("Handle,Variant SKU,Variant Price\ntee,T-S,18\n", "items").rows
    assert record == {"id": "T-S", "features": {"price": 18}, "attributes": {"handle": "tee"}}


def test_woocommerce_variations_inherit_and_only_those_on_sale_are_available(parse_content):
    records = index_by_id(parse_content(WOOCOMMERCE_PRODUCTS, "items"))
    assert get_available_ids(records) == {"tee-s", "tee-l", "cap", "12"}
    assert records["tee-s"] == {
        "id": "tee-s",
        "title": "Tee - S",
        "description": "Soft Boxy",
        "available": True,
        "features": {
            "categories": ["Wear", "Tops", "Big, bold"],
            "price": 15,
            "Fabric": ["Linen"],
            "Size": ["S"],
        },
        "attributes": {"image": "https://s.example/1.jpg", "variant_of": "tee"},
    }
    assert records["tee-l"]["features"]["price"] == 20
    assert {records[id]["attributes"]["variant_of"] for id in ("tee", "tee-l")} == {"tee"}
    assert (records["cap"]["title"], records["cap"]["description"]) == ("Cap", "A cap")


def test_woocommerce_export_in_british_english_hides_the_same_products(parse_content):
    content = WOOCOMMERCE_PRODUCTS.replace("in catalog", "in catalogue")
    records = index_by_id(parse_content(content, "items"))
    assert get_available_ids(records) == {"tee-s", "tee-l", "cap", "12"}


def test_woocommerce_time_without_a_leading_zero_ends_a_sale(parse_content):
    records = index_by_id(parse_content(WOOCOMMERCE_PRODUCTS.replace(" 23:", " 0:"), "items"))
    assert records["tee-l"]["features"]["price"] == 20


def test_sql_of_an_option_does_not_grow_with_the_attribute_columns(parse_content, monkeypatch):
    header = "SKU" + "".join(f",Attribute {n} name,Attribute {n} value(s)" for n in range(1, 21))
    rows = [f"s{row}" + "".join(f",trait {row} {n},v{n}" for n in range(20)) for row in range(2)]
    sql_lengths = []
    execute_sql = DuckDbSession.execute_sql

    def record_length(session, sql):
        sql_lengths.append(len(sql))
        execute_sql(session, sql)

    monkeypatch.setattr(DuckDbSession, "execute_sql", record_length)
    records = index_by_id(parse_content("\n".join([header, *rows]), "items"))
    assert records["s1"]["features"]["trait 1 19"] == ["v19"]
    assert max(sql_lengths) < 40 * 2_000  # for 40 option names


def test_shopify_orders_give_a_purchase_for_each_line_that_was_not_cancelled(parse_content):
    result = parse_content(SHOPIFY_ORDERS)
    assert set(result.get_column("type")) == {"purchase"}
    assert [(r["user_id"], r["item_id"], r["value"], r["event_id"]) for r in result.rows] == [
        ("a@s.example", "T-S", 20, "#1"),
        ("a@s.example", "ZINE", 5.5, "#1"),
        ("guest-#4", "ZINE", 5, "#4"),
    ]
    assert result.get_column("timestamp")[:2] == ["2024-05-01T13:00:00Z"] * 2
    assert set(result.get_column("attributes")) == {None}
    assert "Left out 3 rows of cancelled orders" in result.notes


def test_shopify_orders_as_a_catalogue_hold_no_customer_data(parse_content):
    assert parse_content(SHOPIFY_ORDERS, "items").rows == [
        {"id": "T-S", "title": "Tee - S", "features": {"price": 20}},
        {"id": "ZINE", "title": "Zine", "features": {"price": 5}},
    ]


def test_orders_without_any_sku_ask_for_the_products(parse_content):
    with pytest.raises(InvalidInput, match="Import the products first"):
        parse_content(SHOPIFY_ORDERS.replace("T-S", "").replace("ZINE", ""))
