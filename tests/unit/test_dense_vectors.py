import json

import numpy as np
import pytest
from pydantic import TypeAdapter, ValidationError
from warmfm.schemas.records import Item, ItemPatch, User, UserPatch, format_validation_error
from warmfm.schemas.requests import RecommendationRequest

from tests.files import make_content_parser

ITEM_ADAPTER = TypeAdapter(Item)
NORMAL_SAMPLES = np.random.default_rng(0).normal(size=4096)
UNIFORM_SAMPLES = np.random.default_rng(0).random(1128).tolist()
VECTORS = {
    "16 floats": NORMAL_SAMPLES[:16].tolist(),
    "512 floats": NORMAL_SAMPLES[:512].tolist(),
    "over the limit on values": NORMAL_SAMPLES.tolist(),
    "non-negative": UNIFORM_SAMPLES[:64],
    "mostly zeros": np.maximum(NORMAL_SAMPLES[:64] - 0.5, 0).tolist(),
    "rounded": NORMAL_SAMPLES[:32].round(2).tolist(),
    "constant": [0.1] * 64,
    "sorted": [index / 512 for index in range(512)],
    "int8": (30 * NORMAL_SAMPLES[:256]).astype(int).tolist(),
    "binary": (NORMAL_SAMPLES[:256] > 0).astype(int).tolist(),
    "numeric strings": list(map(str, NORMAL_SAMPLES[:64])),
    "batch of one": [NORMAL_SAMPLES[:64].tolist()],
    "object by index": dict(zip(map(str, range(512)), UNIFORM_SAMPLES, strict=False)),
    "object by prefixed index": {f"dim_{index + 1}": UNIFORM_SAMPLES[index] for index in range(64)},
    "object with negative weights": {f"{index:x}z": NORMAL_SAMPLES[index] for index in range(64)},
}
TAGS = {
    "shoe sizes": [size / 2 for size in (*range(20, 32), *range(6, 20))],
    "drill sizes": [size / 10 for size in range(1, 101)],
    "lens powers": [power / 4 for power in (*range(0, -49, -1), *range(1, 33))],
    "years": [1950 + 7 * index % 75 for index in range(150)],
    "variant sizes": [36, 37, 38, 39, 40] * 20,
    "variant prices": [round(9.99 + 7 * index % 40, 2) for index in range(60)],
    "ids": list(range(1000)),
    "coordinates": [52.520008, 13.404954],
    "weighted tags": {f"topic_{index}": weight for index, weight in enumerate(UNIFORM_SAMPLES)},
    "weighted ids": {str(3 * index): weight for index, weight in enumerate(UNIFORM_SAMPLES[:200])},
    "weighted years": {
        str(1950 + index): weight for index, weight in enumerate(UNIFORM_SAMPLES[:70])
    },
    "removal of a stored vector": dict.fromkeys(map(str, range(512))),
}


def get_error_message(adapter, payload):
    with pytest.raises(ValidationError) as raised:
        adapter.validate_json(json.dumps(payload))
    return format_validation_error(raised.value)


@pytest.mark.parametrize("name", VECTORS)
def test_dense_vector_is_rejected(name):
    message = get_error_message(ITEM_ADAPTER, {"id": "i", "features": {"image": VECTORS[name]}})
    assert message.startswith("features: field 'image': ")
    assert "embedding in `vectors`" in message


@pytest.mark.parametrize("name", TAGS)
def test_numeric_tags_are_accepted(name):
    item = {"id": "i", "features": {"field": TAGS[name]}}
    assert ITEM_ADAPTER.validate_python(item) == item


@pytest.mark.parametrize("schema", [Item, User, ItemPatch, UserPatch, RecommendationRequest])
def test_every_schema_with_features_rejects_a_dense_vector(schema):
    vector = VECTORS["512 floats"]
    flattened = {f"emb_{index}": value for index, value in enumerate(vector)}
    required_fields = {"id": "i"} if schema in (Item, User) else {}
    for features in ({"image": vector}, flattened, vector):
        message = get_error_message(TypeAdapter(schema), required_fields | {"features": features})
        assert "512 numbers look like a dense vector" in message


def test_a_few_numbered_numeric_fields_are_accepted():
    item = {"id": "i", "features": {f"v{index}": UNIFORM_SAMPLES[index] for index in range(28)}}
    assert ITEM_ADAPTER.validate_python(item) == item


def test_vector_is_accepted_as_an_attribute():
    item = {"id": "i", "attributes": {"image": VECTORS["512 floats"]}}
    assert ITEM_ADAPTER.validate_python(item) == item


@pytest.mark.parametrize("collection", ["items", "users"])
def test_file_import_rejects_a_dense_vector(tmp_path, collection):
    line = json.dumps({"id": "a", "features": {"image": VECTORS["512 floats"]}})
    result = make_content_parser(tmp_path)(f"{line}\n", collection)
    assert result.rows == []
    (row_error,) = result.row_errors.values()
    assert "`vectors`" in row_error
