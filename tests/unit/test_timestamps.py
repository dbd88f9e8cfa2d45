import pytest
from pydantic import TypeAdapter, ValidationError
from warmfm.errors import InvalidInput
from warmfm.schemas.jobs import PurgeRequest
from warmfm.schemas.records import Interaction, Item, format_validation_error
from warmfm.schemas.timestamps import format_time, parse_time
from warmfm.serving import batch_export

from tests.files import make_content_parser
from tests.in_memory_service import InMemoryService

UNAMBIGUOUS_TIMES = {
    "2024-01-31T00:00:00Z": [
        *("20240131", "2024-01-31", "2024/1/31", "31/01/2024", "1/31/2024", "31.01.24"),
        *("Jan 31, 2024", "31 January 2024", "2024年1月31日", "31 Jan 2024 12:00 AM"),
    ],
    "2024-01-31T14:05:00Z": [
        *("20240131140500", "2024-01-31t14:05z", "2024-01-31 14:05:00.000 UTC"),
        *("2024-01-31 09:05:00 -0500", "2024-01-31T22:05:00+08:00", "2024-01-31 2:05 PM"),
        *("January 31st, 2024 at 2:05pm", "Wed, 31 Jan 2024 14:05:00 GMT", "31-Jan-24 14:05"),
        *("1706709900", "1706709900000", "1706709900000000", "1.7067099e9"),
        "20240131T140500Z",
    ],
    "2024-03-03T00:00:00Z": ["03/03/2024"],
    "1938-04-24T22:13:20Z": ["-1000000000"],
}
AMBIGUOUS_TIMES = [
    ("2028", "a year"),
    ("45323", "a spreadsheet's day number"),
    ("01/02/2024", "day-first or month-first"),
    ("24-01-02", "year-first"),
    ("0", "a placeholder"),
    ("-1", "a placeholder"),
    ("86400", "a duration"),
    ("31122027", "a date without separators"),
    ("202712311405", "YYYYMMDDhhmm"),
]
INVALID_TIMES = ["20240230", "2024-02-30", "2024-01-01 25:00", "2024-01-01 10:00 CET", "soon"]
TIME_FIELDS = [
    (Interaction, {"user_id": "u", "item_id": "i"}, "timestamp"),
    (Item, {"id": "i"}, "published_at"),
    (Item, {"id": "i"}, "expires_at"),
    (PurgeRequest, {"received_to": "2026-01-01"}, "received_from"),
    (PurgeRequest, {"received_from": "1950-01-01"}, "received_to"),
]


def import_expiry(directory, text):
    """Return `expires_at` as a file import reads it, or None if the import rejects it."""
    try:
        result = make_content_parser(directory)(f"id\texpires_at\ni\t{text}\n", "items")
    except InvalidInput:
        return None
    return None if result.row_errors else result.rows[0]["expires_at"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [(text, expected) for expected, texts in UNAMBIGUOUS_TIMES.items() for text in texts],
)
def test_http_and_files_parse_a_time_identically(tmp_path, text, expected):
    assert format_time(parse_time(text)) == expected
    assert import_expiry(tmp_path, text) == expected


@pytest.mark.parametrize(("text", "cause"), AMBIGUOUS_TIMES)
def test_http_and_files_reject_an_ambiguous_time(tmp_path, text, cause):
    with pytest.raises(ValueError, match=f"{text} is ambiguous: it could be .*{cause}"):
        parse_time(text)
    assert import_expiry(tmp_path, text) is None


@pytest.mark.parametrize("text", INVALID_TIMES)
def test_http_and_files_reject_an_invalid_time(tmp_path, text):
    with pytest.raises(ValueError, match=r"expected a time|not a valid date"):
        parse_time(text)
    assert import_expiry(tmp_path, text) is None


@pytest.mark.parametrize("number", [20240131, 20240131.0, 20240131000000])
def test_json_number_is_parsed_like_its_text(number):
    assert format_time(parse_time(number)) == "2024-01-31T00:00:00Z"


@pytest.mark.parametrize(("schema", "required_fields", "field"), TIME_FIELDS)
def test_every_time_field_uses_the_shared_rule(schema, required_fields, field):
    validate = TypeAdapter(schema).validate_python
    compact = validate(required_fields | {field: "20240131"})
    assert compact == validate(required_fields | {field: "2024-01-31T00:00:00Z"})
    for value in ("2028", 2028, 0, 0.0):
        with pytest.raises(ValidationError) as raised:
            validate(required_fields | {field: value})
        assert format_validation_error(raised.value).startswith(
            f"{field}: {float(value):g} is ambiguous"
        )


@pytest.fixture(scope="module")
def service_with_dates():
    dates = {"old": "1970-01-01T00:33:48Z", "new": "2024-06-01T00:00:00Z"}
    items = [
        {"id": id, "published_at": date, "attributes": {"released": date, "year": int(date[:4])}}
        for id, date in dates.items()
    ]
    return InMemoryService(items, train=False)


@pytest.mark.parametrize("field", ["published_at", "released"])
def test_filter_bounds_use_the_shared_rule(service_with_dates, field):
    for bound in ("20240131", 20240131, "31/01/2024", 1706709900):
        assert service_with_dates.recommend_ids(filter={field: {"$gt": bound}}) == ["new"]
        assert service_with_dates.recommend_ids(filter={field: {"$lt": bound}}) == ["old"]
    for bound in ("2024", 2024, 0, "01/02/2024"):
        with pytest.raises(InvalidInput, match=rf"filter.{field}.\$gt: {bound} is ambiguous"):
            service_with_dates.recommend_ids(filter={field: {"$gt": bound}})


def test_filter_equality_rejects_an_ambiguous_time(service_with_dates):
    with pytest.raises(InvalidInput, match=r"filter\.published_at: 2028 is ambiguous"):
        service_with_dates.recommend_ids(filter={"published_at": 2028})


def test_export_options_reject_an_ambiguous_time(service_with_dates):
    options = {"filter": {"published_at": {"$gt": "2028"}}}
    with pytest.raises(InvalidInput, match="2028 is ambiguous"):
        list(batch_export.export_recommendations(service_with_dates.recommender, ["u"], options))


def test_numeric_attribute_is_still_compared_as_a_number(service_with_dates):
    assert service_with_dates.recommend_ids(filter={"year": {"$gt": "2000"}}) == ["new"]
