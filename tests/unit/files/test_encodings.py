import pytest
from warmfm.errors import InvalidInput

TITLES = {
    "cp1250": ["Stół dębowy", "Krzesło składane", "Łóżko dziecięce"],
    "cp1252": ["Crème fraîche", "Chaise à bascule", "Men’s café set"],
    "cp1251": ["Дубовый стол", "Складной стул", "Детская кровать"],
    "cp1254": ["Meşe yemek masası", "Katlanır sandalye", "Çocuk yatağı"],
    "shift_jis": ["木製のテーブル", "折りたたみ椅子", "子供用ベッド"],
    "gbk": ["橡木餐桌", "折叠椅子", "儿童床上用品"],
    "utf-16": ["Stół dębowy", "儿童床上用品", "Table"],
    "utf-8-sig": ["Stół", "Chair", "Bed"],
    "cp932": ["①木製のテーブル", "㈱折りたたみ椅子", "子供用ベッド"],
    "cp949": ["원목 식탁", "접이식 의자", "어린이 침대"],
    "cp874": ["โต๊ะไม้", "เก้าอี้พับ", "เตียงเด็ก"],
    "cp1253": ["Τραπέζι κουζίνας", "Πτυσσόμενη καρέκλα", "Παιδικό κρεβάτι"],
    "cp1255": ["שולחן עץ אלון", "כיסא מתקפל", "מיטת ילדים"],
    "cp1256": ["طاولة خشبية", "كرسي قابل للطي", "سرير أطفال"],
    "koi8-r": ["Дубовый стол", "Складной стул", "Детская кровать"],
    "euc-jp": ["木製のテーブル", "折りたたみ椅子", "子供用ベッド"],
    "big5": ["實木餐桌", "折疊椅子", "兒童床上用品"],
    "iso8859-2": ["Stół dębowy", "Świeca pachnąca", "Książka kucharska"],
}


def format_items(titles):
    return "id,title\n" + "".join(f"{n:03},{title}\n" for n, title in enumerate(titles))


@pytest.mark.parametrize("repeat_count", [1, 30])
@pytest.mark.parametrize("encoding", TITLES)
def test_encoding_is_detected(parse_content, encoding, repeat_count):
    titles = TITLES[encoding] * repeat_count
    assert (
        parse_content(format_items(titles).encode(encoding), "items").get_column("title") == titles
    )


@pytest.mark.parametrize("title", ["Table", "A+B-C ~{x~}", "a\x1b$Bb", "a\0b"])
def test_ascii_file_has_no_encoding_note(parse_content, title):
    assert "Read as" not in parse_content(format_items([title]), "items").notes


def test_big_endian_utf16_is_detected(parse_content):
    content = ("\ufeff" + format_items(TITLES["utf-16"])).encode("utf-16-be")
    assert parse_content(content, "items").get_column("title") == TITLES["utf-16"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_undetected_unicode_encoding_requires_option(parse_content, encoding):
    titles = ["Stół", "Chair", "Bed"]
    content = format_items(titles).encode(encoding)
    with pytest.raises(InvalidInput, match="use --encoding"):
        parse_content(content, "items")
    assert parse_content(content, "items", encoding=encoding).get_column("title") == titles


def test_cp1252_with_mixed_languages_is_detected(parse_content):
    titles = ["Amélie", "Léon", "Y tu mamá también", "Tränen", "La cité perdue", "Ocean’s 8"]
    assert (
        parse_content(format_items(titles).encode("cp1252"), "items").get_column("title") == titles
    )


@pytest.mark.parametrize("repeat_count", [1, 30])
@pytest.mark.parametrize(
    "titles",
    [
        ["Table", "Men’s jacket"],
        ["Sofa – grey"],
        ["Gift card €50"],
        ["£2.95"],
        ["Mug (£)", "“Classic” mug £12", "Café table £90"],
    ],
)
def test_english_cp1252_with_symbols_is_detected(parse_content, titles, repeat_count):
    titles = titles * repeat_count
    content = format_items(titles).encode("cp1252")
    assert parse_content(content, "items").get_column("title") == titles


def test_meta_charset_in_cell_is_ignored(parse_content):
    titles = ["<meta charset=windows-1251>Crème fraîche"]
    assert parse_content(format_items(titles).encode(), "items").get_column("title") == titles


@pytest.mark.parametrize("invalid_byte", [b"\xe9", b"\x92", b"\xff"])
@pytest.mark.parametrize("line_number", [2, 5])
@pytest.mark.parametrize("title_encoding", ["cp1250", "cp1251", "cp1252", "shift_jis", "gbk"])
def test_stray_byte_in_small_utf8_file_rejects_only_its_row(
    parse_content, title_encoding, line_number, invalid_byte
):
    titles = TITLES[title_encoding]
    lines = format_items(titles).encode().splitlines(keepends=True)
    lines.insert(line_number - 1, b"x,caf" + invalid_byte + b"\n")
    result = parse_content(b"".join(lines), "items")
    assert [row["title"] for row in result.rows] == titles
    assert list(result.row_errors) == [line_number]


def test_stray_byte_in_utf8_rejects_only_its_row(parse_content):
    titles = TITLES["cp1250"] * 10
    result = parse_content(
        format_items(titles).encode() + b"x,caf\xe9\n" + "y,żółć\n".encode(), "items"
    )
    assert [row["title"] for row in result.rows] == [*titles, "żółć"]
    assert list(result.row_errors) == [32]
    assert "is not utf-8 text" in result.row_errors[32]


def test_invalid_byte_in_json_lines_rejects_only_its_record(parse_content):
    result = parse_content(b'{"id": "a"}\n{"id": "\xe9"}\n', "items", encoding="utf-8")
    assert result.rows == [{"id": "a"}]
    assert "--encoding" in result.row_errors[2]


@pytest.mark.parametrize("content", [b"id,caf\xe9\n1,2\n", b'[{"id": "\xe9"}]'])
def test_invalid_byte_in_header_or_json_document_names_line(parse_content, content):
    with pytest.raises(InvalidInput, match="line 1 is not utf-8 text"):
        parse_content(content, "items", encoding="utf-8")
