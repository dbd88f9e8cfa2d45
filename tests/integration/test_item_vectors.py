"""Items' own vectors in the database, in files and over HTTP."""

import json
import uuid

import numpy as np
import pytest
from typer.testing import CliRunner
from warmfm.checkpoints import load_dataset
from warmfm.cli import app
from warmfm.dataset.sketches import decode_sketches
from warmfm.errors import InvalidInput
from warmfm.ingest import records
from warmfm.storage import event_log
from warmfm.storage.connection import begin_snapshot
from warmfm.storage.records import get_record

VECTORS = {"image": [0.1, -2.0, 3e-9], "sound": [1.0]}


def read_vectors(engine, item_id="a"):
    with begin_snapshot(engine) as conn:
        return json.loads(get_record(conn, "item", item_id)).get("vectors")


def run_cli(database_url, *arguments):
    env = {"WARMFM_DATABASE_URL": database_url}
    return CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False)


def test_patches_merge_vectors_by_name_and_a_replacement_removes_them(engine):
    item = {"id": "a", "vectors": VECTORS}
    position = records.replace_records(engine, "item", [item])
    assert records.replace_records(engine, "item", [item]) == position
    records.patch_records(engine, "item", [{"id": "a", "features": {"price": 1}}])
    assert read_vectors(engine) == VECTORS
    patches = [{"id": "a", "vectors": {"image": None}}, {"id": "a", "vectors": {"taste": [4, 5]}}]
    records.patch_records(engine, "item", patches)
    assert read_vectors(engine) == {"sound": [1], "taste": [4, 5]}
    for remove_vectors in (
        lambda: records.patch_records(engine, "item", [{"id": "a", "vectors": None}]),
        lambda: records.replace_records(engine, "item", [{"id": "a"}]),
        lambda: records.delete_item(engine, "a"),
    ):
        records.replace_records(engine, "item", [item])
        remove_vectors()
        records.overlay_records(engine, "item", [{"id": "a"}])
        assert read_vectors(engine) is None


def test_first_write_fixes_the_length_and_a_rejected_batch_fixes_none(engine):
    batch = [{"id": "a", "vectors": {"image": [1, 2]}}, {"id": "b", "vectors": {"image": [1]}}]
    with pytest.raises(InvalidInput, match=r"record 1 \(id 'b'\).* has 1 numbers.* length at 2"):
        records.replace_records(engine, "item", batch)
    records.replace_records(engine, "item", batch[1:])
    with pytest.raises(InvalidInput, match="length at 1"):
        records.replace_records(engine, "item", batch[:1])
    with pytest.raises(InvalidInput, match="can have 8 names"):
        vectors = {f"v{index}": [1] for index in range(8)}
        records.replace_records(engine, "item", [{"id": "a", "vectors": vectors}])


def test_following_the_log_equals_loading_it(engine):
    rng = np.random.default_rng(0)
    ids = list("abcdef")
    records.replace_records(engine, "item", [{"id": id} for id in ids])
    with begin_snapshot(engine) as conn:
        follower, cursor = load_dataset(conn)
    for _ in range(20):
        vector = rng.normal(size=4096).tolist() if rng.random() < 0.7 else None
        patch = {"id": str(rng.choice(ids)), "vectors": {str(rng.choice(["x", "y"])): vector}}
        records.patch_records(engine, "item", [patch])
        with begin_snapshot(engine) as conn:
            batch = event_log.read_next_batch(conn, cursor, 100)
        assert all(len(item.record) + len(item.sketches) < 1000 for item in batch.items)
        follower.apply_batch(batch)
        cursor = batch.cursor
    with begin_snapshot(engine) as conn:
        loaded, _ = load_dataset(conn)
    followed_vectors, loaded_vectors = (
        [
            (name, decode_sketches(sketches, catalog.ids.find_known_indices(ids)).tolist())
            for name, sketches in catalog.iterate_sketches()
        ]
        for catalog in (follower.items, loaded.items)
    )
    assert len(loaded_vectors) == 2
    assert followed_vectors == loaded_vectors


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_export_and_import_preserve_vectors(engine, database_url, tmp_path, suffix):
    path = tmp_path / f"items.{suffix}"
    records.replace_records(engine, "item", [{"id": "a", "vectors": VECTORS}, {"id": "b"}])
    assert run_cli(database_url, "export", "items", path).exit_code == 0
    records.replace_records(engine, "item", [{"id": "a"}])
    assert run_cli(database_url, "import", "items", path).exit_code == 0
    assert (read_vectors(engine), read_vectors(engine, "b")) == (VECTORS, None)


def test_vector_columns_are_imported_and_a_row_of_another_length_is_rejected(
    engine, database_url, tmp_path
):
    path = tmp_path / "items.csv"
    records.replace_records(engine, "item", [{"id": "a", "vectors": VECTORS}])
    path.write_text('id,vectors.image,clip\na,"[1, 2, 3]",[ 0.5 -1e-3]\nb,[1],\nc,,x\n')
    result = run_cli(
        database_url,
        "import",
        "items",
        path,
        "--column",
        "clip=vector",
        "--skip-bad-rows",
        "--rejects",
        tmp_path / "rejects.csv",
    )
    assert result.exit_code == 0
    output = (tmp_path / "rejects.csv").read_text()
    assert "fixed its length at 3" in output
    assert "expected a list of numbers" in output
    assert read_vectors(engine) == {"image": [1, 2, 3], "sound": [1], "clip": [0.5, -0.001]}


def test_client_writes_arrays_and_similar_items_follow_them(service):
    prefix = uuid.uuid4().hex
    vectors = np.random.default_rng(0).normal(size=(30, 768)).astype(np.float32)
    vectors[1] = vectors[0] + 0.3 * vectors[2]
    ids = [f"{prefix}-{index}" for index in range(30)]
    client = service.client
    client.add_items(
        {"id": id, "vectors": {"image": vector}} for id, vector in zip(ids, vectors, strict=True)
    )
    assert (np.float32(client.item(ids[0])["vectors"]["image"]) == vectors[0]).all()
    assert sum("vectors" in item for item in client.items() if item["id"] in ids) == 30
    [nearest] = client.similar_items(ids[0], n=1, details=True)
    assert nearest["id"] == ids[1]
    assert "vectors" not in nearest
    response = service.http.patch(f"/v1/items/{ids[0]}", json={"vectors": {"image": [1]}})
    assert response.status_code == 422
    assert "length at 768" in response.text


def test_replacement_removes_the_vectors_that_it_omits(engine):
    for vectors in VECTORS, {"sound": [2]}:
        records.replace_records(engine, "item", [{"id": "a", "vectors": vectors}])
    assert read_vectors(engine) == {"sound": [2]}
