"""Which files load as a text model, and which of their tensors identify it."""

from pathlib import Path

import numpy as np
import pytest
from model2vec import StaticModel
from warmfm.features.text_model import TextModel

from tests.text_model import save_text_model


@pytest.fixture
def hub_directory(tmp_path, monkeypatch):
    """The directory from which every repository's files are downloaded."""
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda _, file_name, **__: str(tmp_path / file_name)
    )
    return Path(save_text_model(tmp_path))


def test_model_without_model_type_loads_by_name(hub_directory):
    assert "model_type" not in (hub_directory / "config.json").read_text()
    assert TextModel("shop/fine-tuned").vector_name == TextModel(str(hub_directory)).vector_name


@pytest.mark.parametrize("config", ['{"model_type": "bert"}', "{}"])
def test_other_model_is_rejected_by_name(hub_directory, config):
    (hub_directory / "config.json").write_text(config)
    with pytest.raises(ValueError, match="not a Model2Vec model"):
        TextModel("shop/transformer")


@pytest.mark.parametrize(
    ("parameter", "dtype"), [("weights", "float32"), ("token_mapping", "int64")]
)
def test_models_with_equal_embeddings_have_distinct_vector_names(tmp_path, parameter, dtype):
    base_model = StaticModel.from_pretrained(save_text_model(tmp_path / "base"))
    values = np.arange(len(base_model.tokens), dtype=dtype)
    models = []
    for name, array in ("ascending", values), ("descending", values[::-1].copy()):
        model = StaticModel(base_model.embedding, base_model.tokenizer, **{parameter: array})
        model.save_pretrained(tmp_path / name)
        models.append(TextModel(str(tmp_path / name)))
    first_sketch, second_sketch = (model.compute_sketches(["sofa lamp"]) for model in models)
    assert (first_sketch != second_sketch).any()
    assert models[0].vector_name != models[1].vector_name
