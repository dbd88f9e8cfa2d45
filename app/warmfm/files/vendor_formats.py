"""The exports of shop systems, each as a table of column roles. `vendor_mapping` applies them.

A column pattern is a regular expression over `normalize_column_name` of a header name. In the SQL
expressions, `$name` is a cell of `sources`, `$parent_name` is that cell in the parent row, and
both are NULL if the file lacks the column. `first_filled` returns its first non-empty argument.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from warmfm.files.options import Subject


class OutputColumn(NamedTuple):
    name: str
    role: str
    expression: str


class OptionColumns(NamedTuple):
    """Numbered pairs of columns that hold the name and the value of a feature."""

    name_pattern: str  # captures the number of the pair
    value_pattern: str  # with {} for that number
    expression: str  # of `$value`


@dataclass(frozen=True)
class VendorFormat:
    name: str
    subject: Subject
    signatures: list[list[str]]  # the header matches every pattern of one of these
    sources: dict[str, str]  # column patterns by placeholder name
    outputs: list[OutputColumn]
    parent_keys: list[str] = field(default_factory=list)  # by which a row can be referenced
    parent_reference: str = "NULL"  # the key of a row's parent
    inherited_pattern: str = ""  # columns whose empty cells take the parent's value
    skipped_rows: dict[str, str] = field(default_factory=dict)  # conditions by description
    options: OptionColumns | None = None
    custom_field_pattern: str | None = None  # over the header name; captures a feature name


def _build_tag_list_sql(text: str, separator_pattern: str) -> str:
    """SQL for `text` as a JSON list. A backslash escapes a comma."""
    parts = rf"regexp_split_to_array(replace({text}, '\,', chr(1)), '{separator_pattern}')"
    tags = f"[replace(trim(part), chr(1), ',') FOR part IN {parts} IF trim(part) <> '']"
    return f"if({text} <> '', to_json({tags})::VARCHAR, {text})"


# Shopify puts an apostrophe before a numeric SKU, so that spreadsheets keep it as text.
_SHOPIFY_SKU = "regexp_replace($sku, '^''', '')"
_SHOPIFY_ON_SALE = """
    lower(first_filled($status, 'active')) = 'active'
    AND lower(first_filled($published, 'true')) = 'true'
    AND (
        coalesce($inventory_tracker = '', false)
        OR lower(first_filled($inventory_policy, 'deny')) IN ('continue', 'true')
        OR coalesce(try_cast($inventory_quantity AS DOUBLE) > 0, true)
    )"""
_SHOPIFY_PRODUCT = """CASE
    WHEN $option_value NOT IN ('', 'Default Title') OR count(*) OVER (PARTITION BY $handle) > 1
    THEN $handle WHEN $option_value IS NOT NULL THEN '' END"""

# Where a pattern has two names, they are Shopify's older and newer name for the column.
_SHOPIFY_PRODUCTS = VendorFormat(
    name="Shopify products",
    subject="items",
    signatures=[
        [
            "handle|urlhandle",
            "variantsku|variantprice|bodyhtml|option1value|publishedononlinestore|inventorytracker",
        ]
    ],
    sources={
        "handle": "handle|urlhandle",
        "title": "title",
        "description": "bodyhtml|description",
        "vendor": "vendor",
        "category": "productcategory|standard(ized)?producttype",
        "type": "type|customproducttype",
        "tags": "tags",
        "published": "published|publishedononlinestore",
        "status": "status",
        "sku": "variantsku|sku",
        "option_value": "option1value",
        "price": "variantprice|price",
        "inventory_tracker": "variantinventorytracker|inventorytracker",
        "inventory_quantity": "variantinventoryqty|inventoryquantity",
        "inventory_policy": "variantinventorypolicy|continuesellingwhenoutofstock",
        "image": "imagesrc|productimageurl",
        "variant_image": "variantimage|variantimageurl",
    },
    parent_keys=["$handle"],
    parent_reference="$handle",
    inherited_pattern=(
        r"title|bodyhtml|description|vendor|productcategory|.*type|tags|published.*|status"
        r"|imagesrc|productimageurl|option\dname|.*productmetafields.*"
    ),
    skipped_rows={
        "rows that only add an image": (
            "$image <> '' AND concat($title, $sku, $option_value, $price) = ''"
        )
    },
    outputs=[
        OutputColumn("id", "id", f"first_filled({_SHOPIFY_SKU}, $handle)"),
        OutputColumn("title", "title", "$title"),
        OutputColumn("description", "description", "$description"),
        OutputColumn("available", "available", _SHOPIFY_ON_SALE),
        OutputColumn("vendor", "category", "$vendor"),
        OutputColumn("type", "category", "$type"),
        OutputColumn("categories", "tags", _build_tag_list_sql("$category", ">")),
        OutputColumn("tags", "tags", _build_tag_list_sql("$tags", ",")),
        OutputColumn("price", "number", "$price"),
        OutputColumn("image", "attribute", "first_filled($variant_image, $image)"),
        OutputColumn("handle", "attribute", "$handle"),
        OutputColumn("variant_of", "attribute", _SHOPIFY_PRODUCT),
    ],
    options=OptionColumns(
        r"option(\d)name",
        "option{}value",
        "if($value <> 'Default Title', to_json([$value])::VARCHAR, NULL)",
    ),
    custom_field_pattern=r"(.+) \(product\.metafields\.(?:shopify|custom)\..+\)",
)

_SHOPIFY_ORDER_SIGNATURES = [["name", "lineitemquantity", "lineitemsku|lineitemname"]]
_SHOPIFY_ORDER_SOURCES = {
    "order_number": "name",
    "email": "email",
    "financial_status": "financialstatus",
    "cancelled_at": "cancell?edat",
    "created_at": "createdat",
    "quantity": "lineitemquantity",
    "title": "lineitemname",
    "price": "lineitemprice",
    "sku": "lineitemsku",
}
_SHOPIFY_IS_CANCELLED = """
    coalesce($cancelled_at <> '', false)
    OR coalesce(lower($financial_status) IN ('refunded', 'voided', 'expired'), false)"""

_SHOPIFY_ORDERS = VendorFormat(
    name="Shopify orders",
    subject="interactions",
    signatures=_SHOPIFY_ORDER_SIGNATURES,
    sources=_SHOPIFY_ORDER_SOURCES,
    parent_keys=["$order_number"],
    parent_reference="$order_number",
    inherited_pattern="email|financialstatus|cancell?edat|createdat",
    outputs=[
        OutputColumn("customer", "user_id", "$email"),
        OutputColumn(
            "item", "item_id", f"if($title <> '', concat({_SHOPIFY_SKU}), {_SHOPIFY_SKU})"
        ),
        OutputColumn("item title", "item_title", "$title"),
        OutputColumn("order number", "event_id", "$order_number"),
        OutputColumn("created at", "timestamp", "$created_at"),
        OutputColumn("quantity", "quantity", "$quantity"),
        OutputColumn("price", "value", "$price"),
        OutputColumn("cancelled", "cancelled", _SHOPIFY_IS_CANCELLED),
    ],
)

_SHOPIFY_ORDERED_ITEMS = VendorFormat(
    name="Shopify orders",
    subject="items",
    signatures=_SHOPIFY_ORDER_SIGNATURES,
    sources=_SHOPIFY_ORDER_SOURCES,
    skipped_rows={"order lines without a SKU": "$sku = ''"},
    outputs=[
        OutputColumn("id", "id", _SHOPIFY_SKU),
        OutputColumn("title", "title", "$title"),
        OutputColumn("price", "number", "$price"),
    ],
)

_WOOCOMMERCE_KEY = "first_filled($sku, 'id:' || $id)"
_WOOCOMMERCE_HAS_VARIATIONS = """
    coalesce(nullif($sku, '') IN (SELECT $parent FROM cells), false)
    OR coalesce('id:' || $id IN (SELECT $parent FROM cells), false)"""
# A variable product is sold as its variations, and a product without a price cannot be bought.
_WOOCOMMERCE_ON_SALE = f"""
    lower(first_filled($published, '1')) IN ('1', 'true')
    AND lower(first_filled($parent_published, '1')) IN ('1', 'true')
    AND NOT list_contains([lower($visibility), lower($parent_visibility)], 'hidden')
    AND lower(first_filled($in_stock, '1')) IN ('1', 'true', 'backorder')
    AND NOT ({_WOOCOMMERCE_HAS_VARIATIONS})
    AND NOT coalesce(
        regexp_matches($type, 'simple|variation') AND $regular_price || $sale_price = '', false
    )"""
_WOOCOMMERCE_PRICE = """if(
    coalesce(try_cast($sale_start AS TIMESTAMP)::DATE <= current_date, true)
    AND coalesce(try_cast($sale_end AS TIMESTAMP)::DATE >= current_date, true),
    first_filled($sale_price, $regular_price), $regular_price)"""
_WOOCOMMERCE_PRODUCT = f"""if(
    {_WOOCOMMERCE_HAS_VARIATIONS}, {_WOOCOMMERCE_KEY},
    first_filled($parent_sku, 'id:' || $parent_id, $parent))"""

_WOOCOMMERCE_PRODUCTS = VendorFormat(
    name="WooCommerce products",
    subject="items",
    signatures=[
        ["id|sku", "visibilityincatalog(ue)?|attribute1values"],
        ["id|sku", "type", "published", "instock", "regularprice"],
    ],
    sources={
        "id": "id",
        "type": "type",
        "sku": "sku",
        "name": "name",
        "published": "published",
        "visibility": "visibilityincatalog(ue)?",
        "short_description": "shortdescription",
        "description": "description",
        "in_stock": "instock",
        "sale_start": "datesalepricestarts",
        "sale_end": "datesalepriceends",
        "sale_price": "saleprice",
        "regular_price": "regularprice",
        "categories": "categories",
        "tags": "tags",
        "brands": "brands",
        "images": "images",
        "parent": "parent",
    },
    parent_keys=["$sku", "'id:' || $id"],
    parent_reference="$parent",
    inherited_pattern="name|(short)?description|categories|tags|brands|images",
    outputs=[
        # An order shows a variation without a SKU under the SKU of its product.
        OutputColumn("id", "id", "first_filled($sku, $parent_sku, $id)"),
        OutputColumn("title", "title", "if($sku = '' AND $parent_sku <> '', $parent_name, $name)"),
        OutputColumn(
            "description",
            "description",
            r"replace(first_filled($description, $short_description), '\n', chr(10))",
        ),
        OutputColumn("available", "available", _WOOCOMMERCE_ON_SALE),
        OutputColumn("categories", "tags", _build_tag_list_sql("$categories", "[,>]")),
        OutputColumn("tags", "tags", _build_tag_list_sql("$tags", ",")),
        OutputColumn("brands", "tags", _build_tag_list_sql("$brands", "[,>]")),
        OutputColumn("price", "number", _WOOCOMMERCE_PRICE),
        OutputColumn("image", "attribute", "split_part($images, ', ', 1)"),
        OutputColumn("variant_of", "attribute", _WOOCOMMERCE_PRODUCT),
    ],
    options=OptionColumns(
        r"attribute(\d+)name", "attribute{}values", _build_tag_list_sql("$value", ",")
    ),
)


def _build_sale_bound_sql(index: int, default_clock: str) -> str:
    """SQL for one end of Merchant's `START/END`, in which the time or its seconds are optional."""
    text = f"trim(split_part($sale_period, '/', {index}))"
    text = f"if(length({text}) = 10, {text} || 'T{default_clock}', {text})"
    text = rf"regexp_replace({text}, '([T ]\d\d:\d\d)([-+Z])', '\1:00\2')"
    return f"try_cast({text} AS TIMESTAMPTZ)"


_MERCHANT_PRICE = f"""regexp_replace(if(
    coalesce($sale_period, '') = '' OR now() BETWEEN {_build_sale_bound_sql(1, "00:00:00")}
        AND {_build_sale_bound_sql(2, "23:59:59")},
    first_filled($sale_price, $price), $price), '^[A-Z]{{3}} *| *[A-Z]{{3}}$$', '')"""
_MERCHANT_CATEGORIES = "concat_ws('>', $product_type, $google_product_category)"
_MERCHANT_CATEGORY_NAMES = "brand", "condition", "gender", "age_group"
_MERCHANT_TAG_NAMES = "color", "material", "pattern"  # a slash separates up to three values

# `readers.merchant_xml` gives every column the prefix `g:`.
_MERCHANT_PRODUCTS = VendorFormat(
    name="Google Merchant products",
    subject="items",
    signatures=[["gid", "g(title|description|availability|(sale)?price|link|imagelink|brand)"]],
    sources={
        name: "g" + name.replace("_", "")
        for name in (
            *("id", "title", "description", "availability", "price", "sale_price", "size"),
            *("product_type", "google_product_category", "image_link", "link", "item_group_id"),
            *_MERCHANT_CATEGORY_NAMES,
            *_MERCHANT_TAG_NAMES,
        )
    }
    | {"sale_period": "gsalepriceeffectivedate"},
    outputs=[
        OutputColumn("id", "id", "$id"),
        OutputColumn("title", "title", "$title"),
        OutputColumn("description", "description", "$description"),
        OutputColumn("available", "available", "$availability"),
        OutputColumn("price", "number", _MERCHANT_PRICE),
        OutputColumn("categories", "tags", _build_tag_list_sql(_MERCHANT_CATEGORIES, ">")),
        *(OutputColumn(name, "category", f"${name}") for name in _MERCHANT_CATEGORY_NAMES),
        *(
            OutputColumn(name, "tags", _build_tag_list_sql(f"${name}", "/"))
            for name in _MERCHANT_TAG_NAMES
        ),
        OutputColumn("size", "tags", "if($size <> '', to_json([$size])::VARCHAR, $size)"),
        OutputColumn("image", "attribute", "$image_link"),
        OutputColumn("link", "attribute", "$link"),
        OutputColumn("variant_of", "attribute", "$item_group_id"),
    ],
)

VENDOR_FORMATS = [
    _SHOPIFY_PRODUCTS,
    _SHOPIFY_ORDERS,
    _SHOPIFY_ORDERED_ITEMS,
    _WOOCOMMERCE_PRODUCTS,
    _MERCHANT_PRODUCTS,
]
