import random

import numpy as np
import pytest
from warmfm.dataset.vocabulary import Vocabulary, hash_name
from warmfm.schemas.event_log import pack_names


def test_vocabulary_agrees_with_a_dict_under_additions_and_removals():
    rng = random.Random(0)
    pool = ["".join(rng.choices("abé日", k=rng.randrange(1, 7))) for _ in range(3_000)]
    vocabulary = Vocabulary()
    expected_names = []
    expected_indices = {}
    for _ in range(60):
        names = rng.choices(pool, k=rng.randrange(200))
        for name in names:
            if expected_indices.setdefault(name, len(expected_names)) == len(expected_names):
                expected_names.append(name)
        is_packed = rng.random() < 0.5
        indices = (
            vocabulary.add_packed_names(pack_names(names))
            if is_packed
            else vocabulary.add_names(names)
        )
        assert indices.tolist() == [expected_indices[name] for name in names]
        for name in set(names[:3]):
            index = expected_indices.pop(name)
            expected_names[index] = ""
            vocabulary.remove_index(index)
    assert list(vocabulary.names) == expected_names
    expected = [expected_indices.get(name, -1) for name in pool]
    assert [vocabulary.find_index(name) for name in pool] == expected
    assert vocabulary.find_indices(pool).tolist() == expected
    assert vocabulary.hashes.array.tolist() == [
        hash_name(name) if name else 0 for name in expected_names
    ]


def test_names_may_hold_nul_and_lookups_an_unpaired_surrogate():
    vocabulary = Vocabulary()
    vocabulary.add_names(["price:\x0012", "price:", ""])
    assert vocabulary.find_indices(["", "price:\x0012", "\ud800"]).tolist() == [2, 0, -1]
    assert vocabulary.find_index("\ud800") == -1
    assert vocabulary.names[-3] == "price:\x0012"
    with pytest.raises(IndexError):
        vocabulary.get_names([3])


def test_selection_renumbers_names_and_can_grow():
    vocabulary = Vocabulary()
    vocabulary.add_names(["a", "b", "c"])
    selected = vocabulary.select(np.array([2, 0]))
    assert selected.add_names(["a", "b", "c"]).tolist() == [1, 2, 0]
    assert selected.hashes.array.tolist() == [hash_name(name) for name in "cab"]
    assert len(vocabulary.select(np.empty(0, int))) == 0
