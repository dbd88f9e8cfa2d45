"""The public interface of `HybridModel` and its embedding tables."""

import pickle
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit
from warmfm import HybridModel, metrics
from warmfm.model.hybrid import Diverged
from warmfm.model.table import Table

LOSSES = ["logistic", "bpr", "warp", "warp-kos", "softmax"]
INTERACTIONS = sparse.random_array((30, 20), density=0.2, rng=0)
ITEM_FEATURES = sparse.random_array((20, 9), density=0.3, rng=1, format="csr")


def make_model(**options):
    return HybridModel(**{"no_components": 5, "random_state": 0} | options)


def get_parameter_bytes(model):
    return model.users.array.tobytes(), model.items.array.tobytes()


def make_constant_matrix(value):
    """Return a matrix with the sparsity pattern of INTERACTIONS and every entry set to `value`."""
    values = np.full(INTERACTIONS.nnz, value)
    return sparse.coo_array((values, INTERACTIONS.coords), INTERACTIONS.shape)


def test_a_score_is_the_dot_product_of_summed_features_plus_biases():
    model = make_model(loss="logistic").fit(INTERACTIONS, item_features=ITEM_FEATURES)
    user_biases, users = model.get_user_representations()
    tag_biases, tags = model.get_item_representations()
    expected = (ITEM_FEATURES @ tags) @ users[3] + ITEM_FEATURES @ tag_biases + user_biases[3]
    assert model.predict(3, np.arange(20), ITEM_FEATURES) == pytest.approx(expected, abs=1e-6)
    assert model.predict_proba([3, 3], [4, 5], ITEM_FEATURES) == pytest.approx(expit(expected[4:6]))
    _, item_vectors = model.get_item_representations(ITEM_FEATURES)
    assert item_vectors == pytest.approx(ITEM_FEATURES @ tags, abs=1e-6)
    assert model.predict([], [], ITEM_FEATURES).shape == (0,)


def test_growing_leaves_old_rows_bit_identical():
    model = make_model().fit(INTERACTIONS)
    users, items = get_parameter_bytes(model)
    new_interactions = sparse.coo_array(([1], ([99], [50])), (100, 60))
    model.fit_partial(new_interactions, drawable=np.arange(60) >= 20, epochs=5)
    assert (len(model.users), len(model.items)) == (100, 60)
    assert model.users.array[:30].tobytes() == users
    assert model.items.array[:20].tobytes() == items
    assert model.predict(99, np.arange(20, 60)).argmax() == 50 - 20


def test_new_row_depends_only_on_seed_and_row_index():
    grown_once = Table(20, 1)
    grown_incrementally = Table(20, 1)
    other_seed_table = Table(20, 2)
    grown_once.grow(100)
    other_seed_table.grow(100)
    for row_count in range(101):
        grown_incrementally.grow(row_count)
    assert grown_once.array.tobytes() == grown_incrementally.array.tobytes()
    assert grown_once.array.tobytes() != other_seed_table.array.tobytes()
    values, accumulators = grown_once.read(range(100))
    assert values[:, :-1].std() == pytest.approx(1 / 20 / 12**0.5, rel=0.05)
    assert not values[:, -1].any() and (accumulators == 1).all()


def test_rows_written_to_a_new_model_resume_training_exactly():
    model = make_model().fit(INTERACTIONS)
    restored = make_model(random_state=9)
    for source, target in (model.users, restored.users), (model.items, restored.items):
        target.grow(len(source))
        target.write(range(len(source)), *source.read(range(len(source))))
    model.fit_partial(INTERACTIONS, seed=4)
    restored.fit_partial(INTERACTIONS, seed=4)
    assert get_parameter_bytes(model) == get_parameter_bytes(restored)


def test_table_rejects_invalid_rows_and_shapes():
    table = make_model().fit(INTERACTIONS).items
    with pytest.raises(IndexError, match="20 rows"):
        table.read([-1])
    with pytest.raises(ValueError, match="shape"):
        table.write([0], np.ones((1, 5)), np.ones((1, 5)))


def test_unpickled_model_trains_identically():
    model = make_model().fit(INTERACTIONS)
    restored = pickle.loads(pickle.dumps(model))
    larger = sparse.block_diag([INTERACTIONS, INTERACTIONS])
    model.fit_partial(larger)
    restored.fit_partial(larger)
    assert get_parameter_bytes(restored) == get_parameter_bytes(model)


def test_fit_resets_model_and_fit_partial_needs_no_prior_fit():
    refitted = make_model().fit(INTERACTIONS.T).fit(INTERACTIONS, epochs=2)
    expected = make_model().fit_partial(INTERACTIONS, epochs=2)
    assert get_parameter_bytes(refitted) == get_parameter_bytes(expected)


def test_a_small_call_on_a_large_table_allocates_little_and_reads_only_its_rows():
    model = make_model().fit(INTERACTIONS)
    model.items.grow(200_000)
    model.items.write([9], np.full((1, 6), np.nan), np.ones((1, 6)))
    features = sparse.csr_array(
        (ITEM_FEATURES.data, ITEM_FEATURES.indices, ITEM_FEATURES.indptr), (20, 200_000)
    )
    tracemalloc.start()
    model.fit_partial(INTERACTIONS, item_features=features)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 200_000


@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.lil_array, sparse.dok_matrix])
def test_any_sparse_format_and_type_gives_the_same_model(convert):
    interactions = INTERACTIONS.tocsr()
    model = make_model().fit(
        convert((interactions > 0).astype(np.int8)), None, convert(ITEM_FEATURES)
    )
    expected = make_model().fit(interactions, None, ITEM_FEATURES)
    assert get_parameter_bytes(model) == get_parameter_bytes(expected)


def test_sample_weights_may_be_stored_in_another_order():
    model = make_model().fit(INTERACTIONS, sample_weight=INTERACTIONS.tocsc())
    expected = make_model().fit(INTERACTIONS, sample_weight=INTERACTIONS)
    assert get_parameter_bytes(model) == get_parameter_bytes(expected)
    assert get_parameter_bytes(model) != get_parameter_bytes(make_model().fit(INTERACTIONS))


@pytest.mark.parametrize("loss", LOSSES)
def test_empty_training_data_is_accepted(loss):
    model = make_model(loss=loss, negatives=1)
    untrained = get_parameter_bytes(model.fit(INTERACTIONS, epochs=0))
    model.fit(sparse.coo_array(INTERACTIONS.shape), num_threads=4)
    assert get_parameter_bytes(model) == untrained
    model.fit(INTERACTIONS, sample_weight=make_constant_matrix(0))
    assert get_parameter_bytes(model) == untrained
    assert len(model.fit(sparse.coo_array((0, 0))).items) == 0
    model.fit(INTERACTIONS, item_features=sparse.csr_array((20, 3)), drawable=np.zeros(20, bool))
    assert np.isfinite(model.predict(0, [0, 1], sparse.csr_array((20, 3)))).all()


@pytest.mark.parametrize("loss", LOSSES)
def test_huge_numbers_raise_diverged_and_fit_recovers(loss):
    with pytest.raises(Diverged):
        make_model(loss=loss).fit(INTERACTIONS, sample_weight=make_constant_matrix(1e30))
    with pytest.raises(Diverged):
        make_model(loss=loss).fit(INTERACTIONS, item_features=ITEM_FEATURES * 1e30)
    model = make_model(loss=loss, learning_rate=1e30)
    with pytest.raises(Diverged, match="learning_rate"):
        model.fit(INTERACTIONS)
    model.learning_rate = 0.05
    expected = make_model(loss=loss).fit(INTERACTIONS)
    assert get_parameter_bytes(model.fit(INTERACTIONS)) == get_parameter_bytes(expected)


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "hinge"},
        {"learning_schedule": "adadelta"},
        {"no_components": 0},
        {"no_components": 2.5},
        {"learning_rate": float("nan")},
        {"learning_rate": "0.1"},
        {"item_alpha": -1},
        {"max_sampled": 10**9},
        {"max_accumulator": 0},
        {"random_state": -1},
        {"random_state": "a"},
    ],
    ids=str,
)
def test_invalid_hyperparameter_is_named_in_error(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make_model(**options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("interactions", INTERACTIONS.toarray()),
        ("interactions", make_constant_matrix(np.inf)),
        ("sample_weight", make_constant_matrix(np.nan)),
        ("sample_weight", make_constant_matrix(1e39)),
        ("sample_weight", make_constant_matrix(-1)),
        ("sample_weight", sparse.eye_array(30, 20)),
        ("item_features", ITEM_FEATURES[:19]),
        ("item_features", ITEM_FEATURES * np.nan),
        ("item_features", sparse.csr_array(([1.0], [9], [0] + [1] * 20), (20, 9))),
        ("user_features", [[1]]),
        ("shield", INTERACTIONS.T),
        ("drawable", np.arange(20)),
        ("epochs", -1),
        ("num_threads", 0),
        ("seed", -1),
    ],
)
def test_invalid_argument_is_named_and_leaves_model_unchanged(name, value):
    model = make_model().fit(sparse.eye_array(3))
    before = get_parameter_bytes(model)
    with pytest.raises((TypeError, ValueError), match=name):
        model.fit_partial(**{"interactions": INTERACTIONS, name: value})
    assert get_parameter_bytes(model) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((30, 0), "user_ids must be at least 0 and below 30, not 30"),
        ((0, [1, -1]), "item_ids .* not -1"),
        ((0, 2**32), "item_ids"),
        ((0.5, 0), "user_ids must be an integer"),
        (([0, 1], [0, 1, 2]), "2 user_ids for 3 item_ids"),
        ((0, 0, sparse.eye_array(21)), "21 columns; the model knows 20"),
    ],
)
def test_predict_rejects_invalid_ids_and_features(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_model().fit(INTERACTIONS).predict(*arguments)


@pytest.mark.parametrize("name", ["user_features", "item_features"])
def test_omitting_training_features_raises_and_names_argument(name):
    features = {name: sparse.hstack([sparse.eye_array(30), np.ones((30, 1))])}
    model = pickle.loads(pickle.dumps(make_model().fit(INTERACTIONS, **features)))
    before = get_parameter_bytes(model)
    calls = [partial(model.predict, 0, 0), partial(model.predict_proba, 0, 0)]
    calls += [partial(getattr(metrics, metric), model, INTERACTIONS) for metric in metrics.__all__]
    calls.append(partial(model.fit_partial, INTERACTIONS))
    for call in calls:
        with pytest.raises(ValueError, match=f"trained with {name}"):
            call()
    assert get_parameter_bytes(model) == before
    for call in calls:
        call(**features)
    assert model.fit(INTERACTIONS).predict(0, 0) == make_model().fit(INTERACTIONS).predict(0, 0)


def test_identity_features_may_be_omitted():
    identity = sparse.eye_array(20)
    model = make_model().fit(INTERACTIONS, item_features=identity)
    assert model.predict(0, 1) == model.predict(0, 1, identity)


def test_model_pickled_without_newer_attributes_predicts_and_trains():
    model = make_model().fit(INTERACTIONS, item_features=ITEM_FEATURES)
    expected = model.predict(0, np.arange(20), ITEM_FEATURES)
    for name in ("_featured_entities", "learning_schedule", "rho", "epsilon"):
        del vars(model)[name]
    restored = pickle.loads(pickle.dumps(model))
    assert np.array_equal(restored.predict(0, np.arange(20), ITEM_FEATURES), expected)
    restored.fit_partial(INTERACTIONS, item_features=ITEM_FEATURES)
    with pytest.raises(ValueError, match="item_features"):
        restored.predict(0, 0)


def test_lightfm_arguments_are_accepted(capsys):
    model = make_model(learning_schedule="adagrad", rho=0.9, epsilon=1e-5)
    model.fit(INTERACTIONS, None, None, None, 2, 1, True)
    assert capsys.readouterr().out == "Epoch 0\nEpoch 1\n"
    expected = make_model().fit(INTERACTIONS, epochs=2, verbose=False)
    assert get_parameter_bytes(model) == get_parameter_bytes(expected)
    item_ids = np.arange(35_000) % 20
    assert np.array_equal(model.predict(0, item_ids, num_threads=3), model.predict(0, item_ids))


def test_predict_before_fit_raises():
    with pytest.raises(ValueError, match="call fit first"):
        make_model().predict(0, 0)


def test_the_package_imports_no_numba_and_the_model_no_database_or_web_stack():
    script = """
import sys, warmfm
assert "numba" not in sys.modules
from warmfm import HybridModel, metrics
loaded = {"sqlalchemy", "psycopg", "fastapi", "httpx", "uvicorn"} & set(sys.modules)
assert not loaded, loaded
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
