import pytest
from warmfm.errors import InvalidInput


def make_table_text(name, *cells, separator="\t"):
    rows = [("user_id", "item_id", name), *(("u", "i", cell) for cell in cells)]
    return "".join(separator.join(row) + "\n" for row in rows)


def test_timestamp_formats_parse_to_same_instant(parse_content):
    timestamp_texts = [
        *("2024-01-31T14:05:00Z", "2024-01-31 14:05:00", "2024-01-31t14:05z", "2024/1/31 14:05"),
        *("2024-01-31T22:05:00+08:00", "2024-01-31 09:05:00 -0500", "2024-01-31 14:05:00.000 UTC"),
        *("31/01/2024 14:05", "31.01.24 14:05:00", "31 Jan 2024 2:05 PM", "31-Jan-24 14:05"),
        *("January 31st, 2024 at 2:05pm", "Wed, 31 Jan 2024 14:05:00 GMT", "2024年1月31日 14:05"),
        *("1706709900", "1706709900000", "1706709900000000"),
    ]
    times = parse_content(make_table_text("Date", *timestamp_texts)).get_column("timestamp")
    assert dict(zip(timestamp_texts, times, strict=True)) == dict.fromkeys(
        timestamp_texts, timestamp_texts[0]
    )


@pytest.mark.parametrize(
    ("cells", "options", "expected_first"),
    [
        (["01/02/2024", "13/02/2024"], {}, "2024-02-01T00:00:00Z"),
        (["1/2/2024 12:30 AM", "2/13/2024"], {}, "2024-01-02T00:30:00Z"),
        (["01/02/2024"], {"date_format": "month-first"}, "2024-01-02T00:00:00Z"),
        (["24-02-01"], {"date_format": "%y-%m-%d"}, "2024-02-01T00:00:00Z"),
        (["45323.5"], {"date_format": "serial"}, "2024-02-01T12:00:00Z"),
        (["20240201"], {}, "2024-02-01T00:00:00Z"),
        (["1706709900.25"], {}, "2024-01-31T14:05:00.250000Z"),
        (["2024-07-01 12:00:00"], {"timezone": "Europe/Paris"}, "2024-07-01T10:00:00Z"),
        (["1 Jul 2024 12:00"], {"timezone": "Europe/Paris"}, "2024-07-01T10:00:00Z"),
        (["2024-07-01 12:00Z"], {"timezone": "Europe/Paris"}, "2024-07-01T12:00:00Z"),
        (["", "2024-07-01"], {}, None),
    ],
)
def test_date_format_is_inferred_from_column_or_option(
    parse_content, cells, options, expected_first
):
    assert (
        parse_content(make_table_text("Date", *cells), **options).get_column("timestamp")[0]
        == expected_first
    )


@pytest.mark.parametrize(
    "cells", [["01/02/2024"], ["13/01/2024", "01/13/2024"], ["24-01-02"], ["45323"], ["2019"]]
)
def test_ambiguous_date_is_rejected(parse_content, cells):
    with pytest.raises(InvalidInput, match=r"line 2: Date: .* --date-format"):
        parse_content(make_table_text("Date", *cells))


def test_invalid_dates_are_row_errors(parse_content):
    cells = ["2024-02-30", "2024-01-01 25:00", "2099-01-01", "0001-01-01", "soon", "45323"]
    cells += ["2024-01-01 10:00 CET", "1e400", "infinity"]
    result = parse_content(make_table_text("Date", *cells))
    assert (result.rows, len(result.row_errors)) == ([], len(cells))
    assert result.row_errors[4] == 'Date: "2099-01-01" is in the future'


def test_a_date_and_a_time_column_are_joined(parse_content):
    result = parse_content("user,item,Date,Time\nu,i,2024-01-31,14:05\n")
    assert result.get_column("timestamp") == ["2024-01-31T14:05:00Z"]


@pytest.mark.parametrize(
    ("cells", "expected_numbers"),
    [
        (["1,234.5", "1,234", "$12", "1e3", "n/a"], [1234.5, 1234, 12, 1000, None]),
        (["12,5", "1.234", "1\u00a0234,50 €", "−3"], [12.5, 1234, 1234.5, -3]),
        (["1.234", "12.00 EUR"], [1.234, 12]),
        (["0,125"], [0.125]),
    ],
)
def test_decimal_separator_is_inferred_from_column(parse_content, cells, expected_numbers):
    assert parse_content(make_table_text("value", *cells)).get_column("value") == expected_numbers


@pytest.mark.parametrize(("cell", "separator"), [("1,234", "\t"), ("1.234", ";")])
def test_ambiguous_number_is_rejected(parse_content, cell, separator):
    text = make_table_text("value", cell, separator=separator)
    with pytest.raises(InvalidInput, match=r"line 2: value: .* --decimal"):
        parse_content(text)
    assert parse_content(text, decimal=cell[1]).get_column("value") == [1.234]


def test_invalid_numbers_are_row_errors(parse_content):
    result = parse_content(
        make_table_text("value", "1.5", "2.5", "1,5", "38 40", "inf", "1e39", "about 3", "1_000")
    )
    assert sorted(result.row_errors) == [4, 5, 6, 7, 8, 9]


def test_float_suffix_is_stripped_from_integer_ids_only(parse_content):
    result = parse_content("user_id,item_id\n17850.0,1.0\nu7,1.5\n")
    assert result.get_column("user_id") == ["17850", "u7"]
    assert result.get_column("item_id") == ["1.0", "1.5"]


def test_na_is_an_id_unless_declared_missing(parse_content):
    text = "user_id,item_id\nNA,1\n"
    assert "--missing 'NA'" in parse_content(text).notes
    assert parse_content(text, missing=["NA"]).row_errors == {2: "user_id: is empty"}


def test_corrupted_ids_are_row_errors(parse_content):
    result = parse_content(
        f"user_id,item_id\n1,5.01235E+12\n1,#N/A\n1,a\0\n1,{'é' * 257}\n1,{'é' * 256}\n"
    )
    assert sorted(result.row_errors) == [2, 3, 4, 5]


def test_spreadsheet_formula_escape_is_stripped(parse_content):
    assert parse_content("user,item\n=\"007\",'=1\n'a,=1\n").get_column("user_id") == ["007", "'a"]


@pytest.mark.parametrize("cells", [["2028"], ["0"], ["-1"], ["1", "2"], ["202712"], ["31122027"]])
def test_column_of_ambiguous_numbers_is_rejected_with_cause(parse_content, cells):
    content = make_table_text("Date", *cells)
    with pytest.raises(InvalidInput, match=r"line 2: Date: .* could be .* or Unix time"):
        parse_content(content)


@pytest.mark.parametrize("valid_cell", ["1706709900", "2024-01-31", "20240131"])
def test_ambiguous_numbers_among_valid_times_are_bad_rows(parse_content, valid_cell):
    result = parse_content(make_table_text("Date", valid_cell, "0", "2028", "202401311405"))
    assert list(result.row_errors) == [3, 4, 5]
    assert all("is ambiguous" in row_error for row_error in result.row_errors.values())


@pytest.mark.parametrize("other_cell", ["1706709900", "2024-01-31"])
def test_compact_dates_are_read_in_mixed_columns(parse_content, other_cell):
    cells = ["20240131", "20240131.0", "20240131000000", "20240131T000000Z"]
    result = parse_content(make_table_text("Date", *cells, other_cell))
    assert result.get_column("timestamp")[:4] == ["2024-01-31T00:00:00Z"] * 4


def test_unix_date_format_accepts_small_numbers(parse_content):
    result = parse_content(make_table_text("Date", "86400"), date_format="unix")
    assert result.get_column("timestamp") == ["1970-01-02T00:00:00Z"]
