import gzip

import duckdb
import pytest
from warmfm.errors import InvalidInput
from warmfm.files.duckdb_session import open_session

from tests.files import read_file, write_workbook

CSV = 'user_id,item_id\n007,"a,b"\nZoë,NA\n'
EXPECTED_ROWS = [
    {"user_id": "007", "item_id": "a,b", "type": "view"},
    {"user_id": "Zoë", "item_id": "NA", "type": "view"},
]
JSON_RECORDS = '{"user_id": "007", "item_id": "a,b"}', '{"item_id": "NA", "user_id": "Zoë"}'
EQUIVALENT_CONTENTS = {
    "gzip": gzip.compress(CSV.encode()),
    "byte order mark": CSV.encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "windows": CSV.replace("\n", "\r\n").encode("cp1252"),
    "old mac line ends": CSV.replace("\n", "\r"),
    "semicolons": "sep=;\nCustomer ID;Product ID\n007;a,b\nZoë;NA",
    "tabs": "uid\tmid\n007\ta,b\nZoë\tNA\n",
    "pipes": "userId|StockCode\n007|a,b\nZoë|NA\n",
    "titles and gaps": 'Sales, by item\n\nuser_id,item_id,\n\n007, "a,b",\n  \n,\nZoë ,NA,\n,,\n',
    "joined files": 'user_id,item_id\n007,"a,b"\nuser_id,item_id\nZoë,NA\n',
    "json lines": "{}\n\n{}\n".format(*JSON_RECORDS),
    "json": "[\n{},\n{}\n]".format(*JSON_RECORDS),
    "json in an envelope": '{{"next": null, "events": [{}, {}]}}'.format(*JSON_RECORDS),
}


@pytest.mark.parametrize("format_name", EQUIVALENT_CONTENTS)
def test_equivalent_formats_parse_to_same_rows(parse_content, format_name):
    result = parse_content(EQUIVALENT_CONTENTS[format_name])
    assert (result.rows, result.row_errors) == (EXPECTED_ROWS, {})


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Crème brûlée", "cp1252"),
        ("niño São – £5", "cp1252"),
        ("Zażółć gęślą jaźń", "cp1250"),
        ("Шёлковая юбка", "cp1251"),
        ("プリーツスカート 靴", "cp932"),
        ("百褶半身裙 靴子", "gb18030"),
        ("96 ℃, 29 ㎡", "utf-8"),
    ],
)
def test_common_encodings_are_detected(parse_content, text, encoding):
    result = parse_content(f"id;title\n1;{text}\n".encode(encoding), "items")
    assert result.get_column("title") == [text]
    assert ("--encoding" in result.notes) == (encoding != "utf-8")


def test_encoding_is_detected_from_late_non_ascii_bytes(parse_content):
    rows = b"user_id,item_id,note\n" + b"1,2," + b"x" * 300_000 + b"\n" + "é,1,\n".encode("cp1252")
    assert parse_content(rows).get_column("user_id") == ["1", "é"]


def test_row_errors_report_physical_line_numbers(parse_content):
    result = parse_content(
        'Title\nuser_id,item_id\n\n1,"two\n\n3,lines"\n4\n5,6,7\n,8\n"9"x,1\n2,3\n"a\nb"\n'
    )
    assert [row["item_id"] for row in result.rows] == ["two\n\n3,lines", "3"]
    assert sorted(result.row_errors) == [7, 8, 9, 10, 12]
    assert "fewer cells" in result.row_errors[7]
    assert "more cells" in result.row_errors[8]


def test_malformed_json_lines_are_row_errors(parse_content):
    result = parse_content(
        '{"user_id": 1, "item_id": 2}\n{"user_id": 1,\n\n[3]\n{"item_id": {"a": 1}}\n'
    )
    assert len(result.rows) == 1
    assert sorted(result.row_errors) == [2, 4, 5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ('user_id,item_id\n1,"2\n3,4\n5,6\n', "near line 2"),
        ('user_id,item_id\n1,"a\n\n\n\nb"\n3,"cut sho', "never closed"),
        (gzip.compress(CSV.encode())[:-12], "cut short"),
        ('[{"user_id": 1,', "not valid JSON"),
        (b"PAR1 and no more", "Parquet"),
        (b"PK\x03\x04 and no more", "workbook"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0", "not CSV"),
        ("1,2\n3,4\n", "--header"),
    ],
)
def test_unreadable_file_is_rejected_with_cause(parse_content, content, message):
    with pytest.raises(InvalidInput, match=message):
        parse_content(content)


def test_a_file_without_a_header_keeps_its_first_row(parse_content):
    result = parse_content("1\t2\t5\n3\t4\t1\n", header=["user_id", "item_id", "rating"])
    assert result.get_column("value") == [5, 1]


def test_parquet_keeps_ids_times_and_lists(tmp_path):
    path = tmp_path / "items"
    duckdb.sql("""SELECT 17850.0::DOUBLE AS id, ['a', 'b,c'] AS tag, 'nan'::DOUBLE AS price,
        TIMESTAMPTZ '2024-01-02 10:00:00+08' AS published_at""").write_parquet(str(path))
    assert read_file(path, "items").rows == [
        {
            "id": "17850",
            "published_at": "2024-01-02T02:00:00Z",
            "features": {"tag": ["a", "b,c"], "price": None},
        }
    ]


def test_a_workbook_is_read_from_the_sheet_that_has_the_table(tmp_path):
    table = [None, [None, "Sales"], None, [None, "User", "Item"], [None, 17850.0, "007"]]
    table.append([None, 1234567890123456789, "x"])
    result = read_file(write_workbook(tmp_path / "a.xlsx", Notes=[["Read me"]], Data=table))
    assert result.rows == [{"user_id": "17850", "item_id": "007", "type": "view"}]
    assert "lost digits" in result.row_errors[6]


def test_two_matching_sheets_are_rejected_as_ambiguous(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", A=[["id"], ["a"]], B=[["id"], ["b"]])
    with pytest.raises(InvalidInput, match="--sheet"):
        read_file(path, "items")
    assert read_file(path, "items", sheet="B").get_column("id") == ["b"]


def test_duckdb_fetches_no_extensions():
    with open_session() as session:
        for setting in ("autoinstall_known_extensions", "autoload_known_extensions"):
            assert session.fetch_value(f"SELECT current_setting('{setting}')") is False


@pytest.mark.parametrize(
    "repeated_text", ["3," + "4" * 1000 + "\n", "4" * 1000], ids=["rows", "one line"]
)
def test_oversized_row_raises_with_line_number(parse_content, repeated_text):
    with pytest.raises(InvalidInput, match="line 3"):
        parse_content('user,item\n0,0\n1,"2' + repeated_text * 40_000 + "\n5,6\n")


def test_quoted_multiline_cells_parse_in_large_file(parse_content):
    note = '"' + "1,2,3\n" * 20_000 + '"'
    result = parse_content("user,item,note\n" + "".join(f"{n},i,{note}\n" for n in range(100)))
    assert result.get_column("user_id") == [str(n) for n in range(100)]
