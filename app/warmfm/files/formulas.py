"""Guards against CSV injection: a spreadsheet evaluates a cell that starts like a formula."""

from warmfm.files.duckdb_session import build_match_sql, quote_literal

# Leading apostrophes match too, so that escaping is reversible for every text.
_FORMULA_PATTERN = r"(?s)'*(\s*[-=+@]|[\t\r\n]).*"
# how some programs keep a spreadsheet from reading 007 as a number
_STRING_FORMULA_PATTERN = '="[^"]*"'


def escape_formula(text: str) -> str:
    """Return SQL that prefixes the SQL expression `text` with an apostrophe if necessary."""
    return f"if({build_match_sql(text, _FORMULA_PATTERN)}, '''' || {text}, {text})"


def unescape_formula(text: str) -> str:
    """Return SQL that reverses `escape_formula`, and unwraps `="007"`."""
    apostrophe = quote_literal("'")
    unescaped = f"if({build_match_sql(text, _FORMULA_PATTERN)}, {text}[2:], {text})"
    unwrapped = f"if({build_match_sql(text, _STRING_FORMULA_PATTERN)}, {text}[3:-2], {text})"
    return f"""CASE WHEN prefix({text}, {apostrophe}) THEN {unescaped}
        WHEN prefix({text}, '=') THEN {unwrapped} ELSE {text} END"""
