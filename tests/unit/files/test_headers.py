import pytest
from warmfm.errors import InvalidInput
from warmfm.files.duckdb_session import open_session
from warmfm.files.options import ImportOptions
from warmfm.files.readers.formats import read_table

MOVIES = [("007", "Train: Return, The", "Crime|Drama"), ("008", "Door", "Comedy|War")]
NAMES = ["id", "title", "genres"]


def format_rows(rows, separator):
    return "".join(separator.join(row) + "\n" for row in rows)


def assert_movies(result):
    assert result.get_column("id") == ["007", "008"]
    assert result.get_column("title") == ["Train: Return, The", "Door"]
    assert result.get_column("features")[0] == {"genres": ["Crime", "Drama"]}


@pytest.mark.parametrize("separator", ["::", "||", "|~|", "<SEP>", "\x01", "^"])
def test_separator_is_detected_with_and_without_header(parse_content, separator):
    assert_movies(parse_content(format_rows([NAMES, *MOVIES], separator), "items"))
    assert_movies(parse_content(format_rows(MOVIES, separator), "items", header=NAMES))


@pytest.mark.parametrize("separator", ["::", " +++$+++ ", "¦", "_1_."])
def test_separator_option_accepts_any_separator(parse_content, separator):
    assert_movies(
        parse_content(format_rows(MOVIES, separator), "items", header=NAMES, separator=separator)
    )


def test_headerless_file_lists_its_real_columns(parse_content):
    with pytest.raises(InvalidInput, match=r"'007', 'Train: Return, The', .*--header"):
        parse_content(format_rows(MOVIES, "::"), "items")


def test_separator_inside_values_is_not_chosen(parse_content):
    rows = [("1", "Home::Shoes"), ("2", "Home::Hats")]
    titles = ["Home::Shoes", "Home::Hats"]
    assert (
        parse_content(format_rows(rows, ","), "items", header=NAMES[:2]).get_column("title")
        == titles
    )
    assert (
        parse_content(format_rows([NAMES[:2], *rows], ","), "items").get_column("title") == titles
    )


def test_spaces_separate_if_header_names_both_ids(parse_content):
    assert parse_content("user item\n1 2\n").get_column("item_id") == ["2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no separator was detected in line 1.*--separator"),
        ({"header": ["id", "title"]}, "no separator was detected in line 2.*--separator"),
        ({"header": NAMES, "separator": ";"}, "--separator ';' does not occur in line 1"),
    ],
)
def test_undetected_separator_is_named(parse_content, options, message):
    first_line = "1=>Train=>Crime|Drama\n" if options else "1=>Train=>Crime\n"
    with pytest.raises(InvalidInput, match=message):
        parse_content(first_line + "2=>Door=>Comedy\n", "items", **options)


@pytest.mark.parametrize("separator", ["", "abc", '"', "\n", ":" * 17])
def test_invalid_separator_is_rejected(separator):
    with pytest.raises(InvalidInput, match="--separator"):
        ImportOptions("items", separator=separator)


def test_typed_header_names_roles(parse_content):
    header = "user_id:token\titem_id:token\trating:float\ttimestamp:float\n"
    result = parse_content(header + "u\ti\t1\t881250949\n" + header)
    assert result.get_column("value") == [1]
    assert result.get_column("timestamp") == ["1997-12-04T15:55:49Z"]


@pytest.mark.parametrize("name", ["who", "who:token"])
def test_column_option_accepts_name_with_or_without_type(parse_content, name):
    result = parse_content("who:token\titem_id:token\nu\ti\n", roles={name: "user_id"})
    assert result.get_column("user_id") == ["u"]


def test_declared_types_are_recorded(tmp_path):
    path = tmp_path / "shop.item"
    path.write_text("item_id:token\tgenres:token_seq\tg:price\n1\ta b\t2\n")
    with open_session() as session:
        table = read_table(session, path, ImportOptions("items"))
    assert table.column_names == ["item_id", "genres", "g:price"]
    assert [table.declared_types.get(column) for column in table.columns] == [
        "token",
        "token_seq",
        None,
    ]
