import ssl
import traceback
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from warmfm.errors import InvalidInput
from warmfm.files.queries.mysql_options import build_connection_options
from warmfm.files.queries.urls import parse_source_url

PASSWORDS = st.text(":/?#@&=%+[], '\"\\aé1", min_size=1, max_size=8)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgres://u:p@h/d", ("postgres", "u", "p", "h", "d")),
        ("POSTGRESQL+asyncpg://u@a:1,[::1]:2/d", ("postgres", "u", "", "a:1,[::1]:2", "d")),
        ("postgresql:///d?host=/run/postgresql", ("postgres", "", "", "", "d")),
        ("postgresql://u@server:p@ss#1@h", ("postgres", "u@server", "p@ss#1", "h", "")),
        ("jdbc:mysql://h:3307/d?user=u&password=a+b%26", ("mysql", "u", "a+b&", "h:3307", "d")),
        ("mysql2://u:50%off@h/my%20shop\n", ("mysql", "u", "50%off", "h", "my shop")),
    ],
)
def test_server_url_is_split(url, expected):
    parsed = parse_source_url(url)
    assert (parsed.dialect, parsed.user, parsed.password, parsed.hosts, parsed.database) == expected


def test_sqlite_path_follows_three_slashes():
    assert parse_source_url("sqlite:///a/b.db") == Path("a/b.db")
    assert parse_source_url("sqlite+pysqlite:////a/b%3F.db?mode=rwc") == Path("/a/b?.db")


def test_default_password_applies_only_without_one_in_the_url():
    assert parse_source_url("mysql://u@h/d", "a%20/b").password == "a%20/b"
    assert parse_source_url("mysql://u:p@h/d", "other").password == "p"


@pytest.mark.parametrize(
    "url",
    [
        "shop:hunter2@h/d",
        "oracle://shop:hunter2@h/d",
        "host=h password=hunter2",
        "postgres://shop:hunter2/d",
        "postgres://shop:a@hunter2/b@h/d",
        "postgres://shop:1/hunter2@h/d",
        "postgres://h/d?password=a@hunter2",
        "postgres://h/d?password=a&hunter2",
        "postgres://h/d&password=hunter2",
        "postgres://shop:hunter2%00@h/d",
        "postgres://shop:hunter2%ff@h/d",
        "postgres://shop:hunter2\udcff@h/d",
        "mysql://shop:hunter2@tcp(h:3306)/d",
        "sqlite://:hunter2@/shop.db",
    ],
    ids=ascii,
)
def test_malformed_url_is_refused_and_not_shown(url):
    with pytest.raises(InvalidInput, match="--from-url must look like") as raised:
        parse_source_url(url)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(PASSWORDS)
def test_no_part_of_a_password_is_read_as_anything_else(password):
    encoded = parse_source_url(f"mysql://u:{quote(password, safe='')}@h/d")
    assert encoded.password == password
    try:
        unencoded = parse_source_url(f"mysql://u:{password}@h/d")
    except InvalidInput:
        return
    assert repr(unencoded) == repr(parse_source_url("mysql://u@h/d"))
    assert unencoded.parameters == {}


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("local_infile=1", "unknown parameter 'local_infile'"),
        ("ssl-mode=maybe", "ssl-mode must be"),
        ("read_timeout=0", "read_timeout must be"),
    ],
)
def test_invalid_mysql_parameter_is_refused(parameters, message):
    with pytest.raises(InvalidInput, match=message):
        build_connection_options(parse_source_url(f"mysql://h/d?{parameters}"))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("REQUIRED", (ssl.CERT_NONE, False)),
        ("VERIFY_CA", (ssl.CERT_REQUIRED, False)),
        ("VERIFY_IDENTITY", (ssl.CERT_REQUIRED, True)),
    ],
)
def test_mysql_ssl_mode_decides_what_is_verified(mode, expected):
    context = build_connection_options(parse_source_url(f"mysql://h/d?ssl-mode={mode}"))["ssl"]
    assert (context.verify_mode, context.check_hostname) == expected
