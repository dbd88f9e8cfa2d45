import pytest

from tests.files import read_file, write_workbook


def format_items(texts):
    return "id\ttitle\tprice\n" + "".join(f"{n:02}\t{text}\t1\n" for n, text in enumerate(texts))


def test_null_markers_are_empty_cells(parse_content):
    markers = ["NULL", "null", "\\N", "(null)", "<NA>", "NaN", "N/A", "-", "—", " – "]
    result = parse_content(format_items(markers), "items")
    assert result.get_column("title") == [None] * len(markers)
    assert "read as empty (rows: 10)" in result.notes


def test_words_that_can_be_values_stay_text(parse_content):
    titles = ["NA", "None", "Null", "Nan", "NULL and void", "A-Z"]
    assert parse_content(format_items(titles), "items").get_column("title") == titles


def test_empty_missing_option_keeps_markers_as_text(parse_content):
    result = parse_content(format_items(["NULL", "-", "?"]), "items", missing=["", "?"])
    assert result.get_column("title") == ["NULL", "-", None]


def test_json_strings_are_not_null_markers(parse_content):
    result = parse_content('{"id": "NULL", "title": "-", "price": "—"}\n', "items")
    assert result.rows == [{"id": "NULL", "title": "-", "features": {"price": None}}]


def test_exported_text_is_not_a_null_marker(parse_content):
    result = parse_content("id,description,features,attributes\nNULL,N/A,,\n", "users")
    assert result.rows == [{"id": "NULL", "description": "N/A"}]


def test_null_marker_is_not_an_item_id(parse_content):
    assert parse_content("user_id,item_id\nu,\\N\n").row_errors == {2: "item_id: is empty"}


def test_workbook_cells_can_be_null_markers(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", Items=[["id", "title"], ["a", "NULL"]])
    assert read_file(path, "items").get_column("title") == [None]


@pytest.mark.parametrize("name", ["price", "published_at", "available"])
def test_placeholders_in_typed_columns_are_empty(parse_content, name):
    placeholders = ["—", "–", "$ -", "- €", "----", "NA", "None", "n.a.", "\\N"]
    rows = "".join(f"{n}\t{text}\n" for n, text in enumerate(placeholders))
    result = parse_content(f"id\t{name}\n{rows}", "items")
    assert not result.row_errors
    assert [row.get("features", row).get(name) for row in result.rows] == [None] * 9
