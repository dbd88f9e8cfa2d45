"""Titles, availability, repeated ids and sensitive columns in files of items and users."""

import json

import pytest
from warmfm.files.converters.markup import strip_markup
from warmfm.files.sensitive import is_personal, is_secret


@pytest.mark.parametrize("name", ["Book-Title", "track_name", "primaryTitle", "original_title"])
def test_a_prefixed_title_is_the_title(parse_content, name):
    [record] = parse_content(
        f"ISBN,{name},SEO Title,Book-Author\n019,Salt,Buy,Anon\n", "items"
    ).rows
    assert record["title"] == "Salt"
    assert record["features"] == {"SEO Title": "Buy", "Book-Author": "Anon"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<ul><li>Red</li><li>Blue</li></ul><style>p {top: 0}</style>", "Red Blue"),
        ("One<br>two&nbsp;<!-- note --><em>th</em>ree", "One two three"),
        ("size <b and R&D,\n 3 > 2", "size <b and R&D,\n 3 > 2"),
    ],
)
def test_markup_is_stripped_and_plain_text_is_unchanged(text, expected):
    assert strip_markup(text) == expected


def test_declared_types_determine_field_types(parse_content):
    header = "item_id:token\tmovie_title:token_seq\tyear:token\tclass:token_seq\n"
    assert parse_content(header + "1\tBlue Door\t1995\tCrime Drama\n", "items").rows == [
        {"id": "1", "title": "Blue Door", "features": {"year": "1995", "class": ["Crime", "Drama"]}}
    ]


def test_a_column_of_vectors_is_an_attribute(parse_content):
    vector = [index / 32 for index in range(1, 32)]
    [record] = parse_content(f'{{"id": "a", "embedding": {vector}}}\n', "items").rows
    assert record == {"id": "a", "attributes": {"embedding": vector}}


def test_drafts_in_any_catalogue_are_unavailable(parse_content):
    text = "id,status,is_hidden,in_stock\na,active,0,1\nb,Draft,0,1\nc,active,1,1\nd,used,0,0\n"
    assert parse_content(text, "items").get_column("available") == [True, False, False, False]
    assert parse_content("id,status,published\na,used,1999\n", "items").get_column("available") == [
        None
    ]


def test_a_parent_column_groups_variants(parse_content):
    result = parse_content("sku,parent_sku\na,\na-1,a\nb,\n", "items")
    assert [attributes["variant_of"] for attributes in result.get_column("attributes")] == [
        "a",
        "a",
        None,
    ]


def test_order_lines_as_a_catalogue_take_the_modal_values(parse_content):
    result = parse_content(
        "InvoiceNo,StockCode,Description,Quantity,UnitPrice,CustomerID,Country\n"
        "1,a,MUG,1,2.5,u,FR\n2,a,MUG,1,2.5,v,FR\n3,a,MUG OLD,99,2.0,w,DE\n4,b,POT,1,4,,FR\n"
        "5,b,damaged,-1,0.0,,FR\n6,b,damaged,-3,0.0,,FR\n7,c,lost,-1,0,,FR\n",
        "items",
    )
    assert result.rows == [
        {"id": "a", "title": "MUG", "description": "MUG", "features": {"UnitPrice": 2.5}},
        {"id": "b", "title": "POT", "description": "POT", "features": {"UnitPrice": 4}},
        {"id": "c"},
    ]


def test_secrets_are_not_imported_and_personal_columns_are_not_features(parse_content):
    result = parse_content(
        "ID,user_pass,api_token,ssn,street_address,Billing Phone,contact,city,email_verified\n"
        "u,p,t,1,1 Main St,555 0100,a@s.example,Lyon,true\n",
        "users",
    )
    assert result.rows == [
        {
            "id": "u",
            "attributes": {
                "street_address": "1 Main St",
                "Billing Phone": "555 0100",
                "contact": "a@s.example",
            },
            "features": {"city": "Lyon", "email_verified": True},
        }
    ]


def test_sensitive_keys_in_json_and_long_files_are_handled_like_columns(parse_content):
    expected = {"id": "u", "features": {"plan": "pro"}, "attributes": {"phone": "555 0100"}}
    text = '{"id": "u", "features": {"plan": "pro", "phone": "555 0100", "apiToken": "t"}}\n'
    assert parse_content(text, "users").rows == [expected]
    text = "id,field,value\nu,plan,pro\nu,phone,555 0100\nu,password,p\n"
    assert parse_content(text, "users").rows == [expected]
    [record] = parse_content(
        '{"id": "u", "account": {"login": {"pwd": "p", "n": 1}}}\n', "users"
    ).rows
    assert record["attributes"] == {"account": {"login": {"n": 1}}}


def test_sensitive_names_are_matched_by_whole_words():
    secrets = ["PasswordHash", "user_activation_key", "refreshToken", "CC Number", "IBAN", "salt"]
    assert [name for name in secrets if not is_secret(name)] == []
    personal = ["E-Mail", "firstName", "address1", "last_ip", "user_login", "date_of_birth"]
    assert [name for name in personal if not is_personal(name)] == []
    ordinary = ["compass", "season_pass", "smartphone", "zip", "address_country", "last_login"]
    assert [name for name in ordinary if is_secret(name) or is_personal(name)] == []
    product_fields = ["salt", "pin", "phone model", "address", "display_name"]
    assert [
        name for name in product_fields if is_secret(name, "items") or is_personal(name, "items")
    ] == []


@pytest.mark.parametrize(
    ("name", "on_sale", "not_on_sale"),
    [
        ("is_in_stock", "1", "0"),
        ("product_online", "1", "0"),
        ("For Sale", "yes", "no"),
        ("post_status", "publish", "pending"),
        ("deleted_at", "", "2024-01-31 10:00"),
    ],
)
def test_availability_is_found_under_other_names(parse_content, name, on_sale, not_on_sale):
    result = parse_content(f"id,{name}\na,{on_sale}\nb,{not_on_sale}\n", "items")
    first, second = result.get_column("available")
    assert first is not False
    assert second is False


def test_an_item_must_be_both_active_and_in_stock(parse_content):
    result = parse_content("id,in_stock,active\na,1,1\nb,1,0\nc,0,1\n", "items")
    assert result.get_column("available") == [True, False, False]
    result = parse_content("id,available,in_stock\na,1,1\nb,1,0\n", "items")
    assert result.get_column("available") == [True, False]


@pytest.mark.parametrize("name", ["post_content", "Body"])
def test_an_html_body_is_the_description(parse_content, name):
    result = parse_content(f"id,{name}\na,<p>Cup &amp; saucer</p>\n", "items")
    assert result.rows == [{"id": "a", "description": "Cup & saucer"}]


def test_secrets_and_personal_data_are_recognized_by_value(parse_content):
    bcrypt_hash = "$2y$10$" + "a1B2" * 13
    expected = {
        "id": "u",
        "features": {"plan": "pro"},
        "attributes": {"reach": "+49 30 5550100", "contact": "a@s.example", "seen": "192.0.2.7"},
    }
    text = (
        "id,plan,digest,reach,contact,seen\n"
        f"u,pro,{bcrypt_hash},+49 30 5550100,a@s.example,192.0.2.7\n"
    )
    assert parse_content(text, "users").rows == [expected]
    features = {"plan": "pro", "digest": bcrypt_hash, **expected["attributes"]}
    text = json.dumps({"id": "u", "features": features}) + "\n"
    assert parse_content(text, "users").rows == [expected]


def test_a_wordpress_meta_table_is_a_long_file(parse_content):
    text = (
        "umeta_id,user_id,meta_key,meta_value\n"
        "1,7,session_tokens,t\n2,7,billing_phone,555 0100\n3,7,billing_country,DE\n"
    )
    assert parse_content(text, "users").rows == [
        {
            "id": "7",
            "features": {"billing_country": "DE"},
            "attributes": {"billing_phone": "555 0100"},
        }
    ]


def test_sensitive_names_include_abbreviations_and_other_languages():
    secrets = ["pwhash", "login_hash", "session_tokens", "senha", "CPF", "hasło"]
    assert [name for name in secrets if not is_secret(name)] == []
    personal = ["Vorname", "Nachname", "Telefon", "Straße", "prénom", "apellido", "twitter_handle"]
    personal += ["stripe_customer_id", "session_id"]
    assert [name for name in personal if not is_personal(name)] == []
