import csv
import stat

import pytest
from warmfm.files.duckdb_session import open_session
from warmfm.files.options import ImportOptions
from warmfm.files.readers.formats import read_table
from warmfm.files.records.parser import RecordParser
from warmfm.files.rejected_rows import save_rejected_rows
from warmfm.files.writers import write_blocks


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def save_rejects(directory, content, ignored_names=()):
    source = directory / "users.csv"
    source.write_text(content)
    path = directory / "rejects.csv"
    with open_session() as session:
        table = read_table(session, source, ImportOptions("users"))
        RecordParser(table, lambda section, name: None, lambda record: None)
        table.ignored_columns.update(
            column for column in table.columns if column.name in ignored_names
        )
        save_rejected_rows(table, path)
    return path


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl.gz", "a.parquet"])
def test_export_is_private_when_new_or_replaced(tmp_path, name):
    path = tmp_path / name
    write_blocks([{"id": ["a"]}], path)
    assert get_mode(path) == 0o600
    path.chmod(0o644)
    write_blocks([{"id": ["b"]}], path)
    assert get_mode(path) == 0o600


def test_rejects_are_private_and_omit_secret_and_ignored_columns(tmp_path):
    content = "id,password,notes,plan\n,hunter2,gossip,gold\nb,hunter3,gossip,gold,extra\n"
    path = save_rejects(tmp_path, content, ["notes"])
    assert get_mode(path) == 0o600
    assert "hunter" not in path.read_text()
    assert "gossip" not in path.read_text()
    rows = csv.DictReader(path.read_text().splitlines())
    assert [(row["_line"], row["plan"]) for row in rows] == [("2", "gold"), ("3", "")]


@pytest.mark.parametrize(
    "content",
    [
        '{"id": "", "attributes": {"plan": "gold", "password": "hunter2"}}\n{"id": "a"}\n',
        '{"id": "a"}\n{"id": "b", "plan": "gold", "password": "hunter2"\n',
    ],
    ids=["nested", "malformed"],
)
def test_rejects_omit_secret_json_keys(tmp_path, content):
    text = save_rejects(tmp_path, content).read_text()
    assert len(text.splitlines()) == 2
    assert "hunter2" not in text


def test_rejects_keep_raw_text_if_no_column_is_omitted(tmp_path):
    path = save_rejects(tmp_path, "id::plan\na::gold\nb::gold::extra\n")
    [row] = csv.DictReader(path.read_text().splitlines())
    assert row["_text"].strip() == "b::gold::extra"


def test_rejects_of_a_long_file_omit_secret_values(tmp_path):
    content = "id,field,value\n,password,hunter2\n,plan,gold\nb,password,hunter3,extra\n"
    text = save_rejects(tmp_path, content).read_text()
    assert "hunter" not in text
    assert "gold" in text
