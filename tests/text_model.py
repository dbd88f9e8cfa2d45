"""A tiny text model in Model2Vec's format, for tests without network."""

import numpy as np
from model2vec import StaticModel
from tokenizers import Tokenizer, models, pre_tokenizers

SYNONYMS = [["sofa", "couch", "settee"], ["mug", "cup", "beaker"], ["lamp", "light", "lantern"]]


def save_text_model(directory, seed=0):
    """Write a model in which the words of each of SYNONYMS are close. Return its directory."""
    rng = np.random.default_rng(seed)
    words = ["[UNK]", *np.ravel(SYNONYMS).tolist()]
    vectors = rng.normal(0, 0.2, (len(words), 32))
    vectors[1:] += np.repeat(rng.normal(size=(len(SYNONYMS), 32)), len(SYNONYMS[0]), axis=0)
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    StaticModel(vectors.astype(np.float32), tokenizer).save_pretrained(directory)
    return str(directory)
