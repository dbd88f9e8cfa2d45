import csv
import io
import random

import pytest
from warmfm.errors import InvalidInput

SEPARATORS = ["\t", ",", ";", "|", "::"]


def format_items(titles, separator):
    rows = [("id", "title", "genre"), *((f"g{n}", title, "x") for n, title in enumerate(titles))]
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize("separator", SEPARATORS)
@pytest.mark.parametrize(
    "titles",
    [
        ['"Rook and Pawn', "Plain game", 'Saw blade 12"', "Last game"],
        ['"Never closed', "Plain game"],
        ['"First', '"Second', '"Weird Al" Yankovic', 'A 12" by 14" frame', '"'],
    ],
    ids=["balanced", "unclosed", "mixed"],
)
def test_stray_quotes_are_text(parse_content, titles, separator):
    result = parse_content(format_items(titles, separator), "items")
    assert result.get_column("title") == titles
    assert "Unmatched quotes are read as text, as in line 2" in result.notes


def test_stray_quotes_in_last_column_are_text(parse_content):
    result = parse_content('id,title\n1,"Rook\n2,Plain\n3,Saw 12"\n', "items")
    assert result.get_column("title") == ['"Rook', "Plain", 'Saw 12"']


def test_stray_quotes_in_first_or_only_column_are_text(parse_content):
    titles = ['"Rook', "Plain", 'Saw 12"']
    content = "title\tid\n" + "".join(f"{title}\t{n}\n" for n, title in enumerate(titles))
    assert parse_content(content, "items").get_column("title") == titles
    assert parse_content('id\n"a\nb\nc"\n', "items").get_column("id") == ['"a', "b", 'c"']


def test_bad_row_between_stray_quotes_does_not_hide_the_others(parse_content):
    result = parse_content(format_items(['"Rook', "a\tb", "Plain", 'Saw 12"'], "\t"), "items")
    assert [row["id"] for row in result.rows] == ["g0", "g2", "g3"]
    assert list(result.row_errors) == [3]


def test_missing_closing_quote_rejects_only_its_row(parse_content):
    result = parse_content(format_items(['"Rook, Pawn', "Plain", '"Saw, blade"'], ","), "items")
    assert [row["title"] for row in result.rows] == ["Plain", "Saw, blade"]
    assert "quote" in result.row_errors[2]


@pytest.mark.parametrize("separator", SEPARATORS)
def test_multiline_cells_and_stray_quotes_share_a_file(parse_content, separator):
    titles = ['"Rook', "Plain", 'Saw 12"', '"Two\nlines, ""quoted"""']
    result = parse_content(format_items(titles, separator), "items")
    assert result.get_column("title") == [*titles[:3], 'Two\nlines, "quoted"']


def test_prose_with_commas_stays_one_cell(parse_content):
    result = parse_content(
        'id,brand,description\na,x,"Shirt\nSoft, warm, blue\nCheap, new, nice"\n', "items"
    )
    assert result.get_column("description") == ["Shirt\nSoft, warm, blue\nCheap, new, nice"]


@pytest.mark.parametrize("separator", ",;\t")
def test_indented_or_hard_wrapped_text_stays_one_cell(parse_content, separator):
    text = f"Parts:\n{separator}screws\nnuts{separator}\nbolts{separator}"
    result = parse_content(f'user_id{separator}item_id\nu{separator}"{text}."\n')
    assert result.get_column("item_id") == [text + "."]


def test_earlier_multiline_cell_resolves_ambiguous_span(parse_content):
    result = parse_content('id,title\n1,"Two\nlines"\n2,"Sizes\nS,M"\n', "items")
    assert result.get_column("title") == ["Two\nlines", "Sizes\nS,M"]
    assert "Lines 4 to 5 are read as one row" in result.notes


def test_thousands_separators_in_prose_do_not_split_a_cell(parse_content):
    texts = ["Two\nlines", "Rated for\nover 10,000 uses"]
    content = "id,title\n" + "".join(f'{n},"{text}"\n' for n, text in enumerate(texts))
    assert parse_content(content, "items").get_column("title") == texts


def test_ambiguous_span_requires_multiline_option(parse_content):
    content = 'id,title\n1,"Sizes\n38,40"\n'
    with pytest.raises(InvalidInput, match=r"lines 2 to 3 .* --multiline or --no-multiline"):
        parse_content(content, "items")
    assert parse_content(content, "items", multiline=True).get_column("title") == ["Sizes\n38,40"]
    assert parse_content(content, "items", multiline=False).get_column("title") == ['"Sizes', '40"']


def test_backslash_escaped_quotes_are_unescaped(parse_content):
    result = parse_content(
        '"id";"title"\n"1";"Saw 12\\""\n"2";"The \\"Best\\""\n"3";"C:\\"\n', "items"
    )
    assert result.get_column("title") == ['Saw 12"', 'The "Best"', "C:\\"]


def test_stray_quote_in_header_is_reported(parse_content):
    with pytest.raises(InvalidInput, match="header has a quote"):
        parse_content('id,"title\n1,Saw 12"\n2,Plain\n', "items")


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("separator", ",;\t|")
def test_valid_csv_round_trips(parse_content, separator, quoting):
    rng = random.Random(0)
    fragments = ["word", "12", '"', '""', "\n", "\n\n", ", ", "; ", " ", "\\", "é"]
    texts = ["a" + "".join(rng.choices(fragments, k=rng.randrange(8))) + "z" for _ in range(600)]
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, quoting=quoting)
    writer.writerow(["user_id", "item_id"])
    writer.writerows(zip(texts[::2], texts[1::2], strict=True))
    result = parse_content(buffer.getvalue())
    assert result.get_column("user_id") == texts[::2]
    assert result.get_column("item_id") == texts[1::2]
