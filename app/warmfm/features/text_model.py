"""A pretrained static text embedding model, in Model2Vec's format. Its libraries load lazily."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import orjson
from warmfm_kernels.jit import Array
from xxhash import xxh3_64

from warmfm.dataset.sketches import compute_sketches
from warmfm.schemas.vectors import TEXT_VECTOR_PREFIX

_MAX_TEXT_CHARACTERS = 2_000  # the start of a long text is enough to identify its topic


class TextModel:
    """`TextModel(name_or_directory)` downloads a model by name into the Hugging Face cache.

    Attributes:
        vector_name: identifies the weights, so that two models' vectors are never compared.
    """

    def __init__(self, name_or_directory: str) -> None:
        from model2vec import StaticModel

        directory = Path(name_or_directory)
        if not directory.is_dir():
            if directory.is_absolute():
                raise FileNotFoundError(f"there is no directory {directory}")
            directory = _download_model(name_or_directory)
        self._model = StaticModel.from_pretrained(directory)
        hasher = xxh3_64()
        # Fine-tuning can change the token weights and leave the embeddings frozen.
        for array in self._model.embedding, self._model.weights, self._model.token_mapping:
            if array is not None:
                hasher.update(np.ascontiguousarray(array).data)
        self.vector_name = TEXT_VECTOR_PREFIX + hasher.hexdigest()

    def compute_sketches(self, texts: Sequence[str]) -> Array:
        """Return int8 [len(texts), SKETCH_LENGTH]."""
        return compute_sketches(self._model.encode(texts))

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        """Return into how many known tokens the model splits each of `texts`."""
        return list(map(len, self._model.tokenize(texts)))


def extract_text(record: str | None) -> str:
    """Return what the model reads of an item's JSON. Catalogs in capitals are common."""
    fields = orjson.loads(record or "{}")
    text = ". ".join(filter(None, (fields.get("title"), fields.get("description"))))
    return text[:_MAX_TEXT_CHARACTERS].strip().lower()


def _download_model(name: str) -> Path:
    """Return the directory of the files. Without network, those already downloaded are used."""
    from huggingface_hub import hf_hub_download

    config_path = Path(hf_hub_download(name, "config.json"))
    config = orjson.loads(config_path.read_bytes())
    # Only distillation writes `model_type`, so a fine-tuned model has just `embedding_dtype`.
    if config.get("model_type") != "model2vec" and "embedding_dtype" not in config:
        raise ValueError(
            "it is not a Model2Vec model, such as minishlab/potion-base-8M. To use a model of "
            "another kind, send its embeddings in the items' `vectors`"
        )
    for file_name in "tokenizer.json", "model.safetensors":
        hf_hub_download(name, file_name, revision=config_path.parent.name)
    return config_path.parent
