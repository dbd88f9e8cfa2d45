"""The logistic and pairwise loss kernels, against NumPy references and on synthetic data."""

import os
import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse
from warmfm import HybridModel
from warmfm.metrics import auc_score
from warmfm.model import sgd
from warmfm_kernels.rng import sample_negatives, shuffle_examples

from tests.benchmarks import matrices
from tests.unit.reference_losses import ReferenceModel

LOSSES = ["logistic", "bpr", "warp", "warp-kos"]
NON_DEFAULT_OPTIONS = {
    "user_alpha": 0.02,
    "item_alpha": 0.05,
    "max_accumulator": 3.0,
    "margin": 0.3,
    "max_sampled": 5,
    "negatives": 2,
    "k": 3,
    "n": 18,
}


@pytest.fixture(scope="module")
def synthetic_data():
    return matrices.generate_dataset(users=600, items=400, positives_per_user=30, tags=60)


def record_epochs(monkeypatch, loss):
    """Record the shuffled examples, negative samples and seed of each kernel call."""
    recorded_epochs = []
    kernel = sgd._KERNEL_BY_LOSS[loss]

    def record_and_run_kernel(shared_state, workspace, seed):
        users, items, weight_bits = workspace.examples.T.copy()
        examples = list(zip(users, items, weight_bits.view(np.float32), strict=True))
        recorded_epochs.append((examples, workspace.negative_samples.copy(), seed))
        kernel(shared_state, workspace, seed)

    monkeypatch.setitem(sgd._KERNEL_BY_LOSS, loss, record_and_run_kernel)
    return recorded_epochs


def randomize_table(table, row_count, rng):
    """Write random parameters with well-separated scores, so rounding changes no comparison."""
    table.grow(row_count)
    shape = row_count, table.components + 1
    table.write(range(row_count), rng.normal(0, 0.5, shape), rng.uniform(1, 3, shape))


def make_random_features(count, rng):
    """Return a feature matrix with exactly one empty row, since two would have tied scores."""
    id_features = sparse.diags_array(np.sign(np.arange(count, dtype=float)))
    random_features = sparse.random_array((count, count), density=2 / count, rng=rng)
    return id_features @ (id_features + random_features)


def assert_agrees_with_numpy(monkeypatch, model, with_features):
    rng = np.random.default_rng(1)
    signs = rng.choice([0, 1, -1], (4, 40), p=[0.45, 0.45, 0.1])
    signs[0, 4:] = 0
    interactions = sparse.coo_array(signs)
    weights = sparse.coo_array(np.abs(signs) * rng.uniform(0.2, 1, signs.shape))
    features = [make_random_features(n, rng) if with_features else None for n in signs.shape]
    randomize_table(model.users, 4, rng)
    randomize_table(model.items, 40, rng)
    reference = ReferenceModel(model, interactions, weights, *features)
    before = reference.items.values.copy()
    recorded_epochs = record_epochs(monkeypatch, model.loss)

    model.fit_partial(interactions, *features, weights, epochs=2)

    for epoch_inputs in recorded_epochs:
        getattr(reference, f"run_{model.loss.replace('-', '_')}_epoch")(*epoch_inputs)
    assert np.abs(reference.items.values - before).max() > 0.05
    for table, expected in (model.users, reference.users), (model.items, reference.items):
        values, accumulators = table.read(range(len(table)))
        np.testing.assert_allclose(values, expected.values, atol=1e-3)
        np.testing.assert_allclose(accumulators, expected.accumulators, rtol=5e-3)


@pytest.mark.parametrize("options", [{}, NON_DEFAULT_OPTIONS], ids=["defaults", "unusual"])
@pytest.mark.parametrize("with_features", [False, True], ids=["ids", "features"])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_agrees_with_numpy(monkeypatch, loss, with_features, options):
    model = HybridModel(no_components=7, loss=loss, random_state=0, **options)
    assert_agrees_with_numpy(monkeypatch, model, with_features)


def test_vectors_of_several_cache_lines_agree_with_numpy(monkeypatch):
    assert_agrees_with_numpy(monkeypatch, HybridModel(no_components=40, random_state=0), True)


@pytest.mark.slow
def test_losses_agree_with_numpy_without_wide_vector_instructions(tmp_path):
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "agree and not without"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("loss", LOSSES)
def test_loss_beats_popularity_baseline(synthetic_data, loss, thread_count):
    popularity_model = HybridModel(no_components=1, loss="logistic", negatives=3, user_alpha=1.0)
    model = HybridModel(no_components=16, loss=loss, negatives=3, random_state=0)
    popularity_model.fit(synthetic_data.train, epochs=5, seed=0)
    model.fit(synthetic_data.train, epochs=40, num_threads=thread_count)
    baseline = auc_score(popularity_model, synthetic_data.test, synthetic_data.train).mean()
    auc = auc_score(model, synthetic_data.test, synthetic_data.train).mean()
    assert auc > max(0.8, baseline + 0.05)


@pytest.mark.parametrize("loss", LOSSES)
def test_item_features_rank_cold_items(synthetic_data, loss):
    cold_item_mask = np.arange(400) % 4 == 0
    train = matrices.select_entries(synthetic_data.train, ~cold_item_mask[synthetic_data.train.col])
    model = HybridModel(no_components=16, loss=loss, negatives=3, random_state=0)
    model.fit(train, item_features=synthetic_data.tags, epochs=20, drawable=~cold_item_mask)
    test = synthetic_data.train.tocsc()[:, cold_item_mask]
    assert auc_score(model, test, item_features=synthetic_data.tags[cold_item_mask]).mean() > 0.62


@pytest.mark.parametrize("loss", LOSSES)
def test_single_threaded_training_is_deterministic(synthetic_data, loss):
    def fit_parameter_bytes(seed):
        model = HybridModel(no_components=8, loss=loss, negatives=1, random_state=seed)
        model.fit(synthetic_data.train, item_features=synthetic_data.ids_and_tags, epochs=2)
        return model.users.array.tobytes() + model.items.array.tobytes()

    assert fit_parameter_bytes(1) == fit_parameter_bytes(1) != fit_parameter_bytes(2)


@pytest.mark.parametrize("size", [1, 2, 30, 97])
def test_every_item_is_sampled_once_per_round(size):
    samples = np.empty(20 * size + 1, np.int32)
    sample_negatives(np.arange(size, dtype=np.int32), 5, samples)
    rounds = samples[:-1].reshape(20, size)
    assert (np.sort(rounds) == np.arange(size)).all()
    assert len(np.unique(rounds, axis=0)) >= min(size, 18)


def test_shuffle_is_uniform_over_permutations():
    permutations = np.tile(np.arange(9, dtype=np.int32).reshape(3, 3), (6000, 1, 1))
    for seed, examples in enumerate(permutations):
        shuffle_examples(examples, seed)
    _, counts = np.unique(permutations, axis=0, return_counts=True)
    assert counts == pytest.approx([1000] * 6, rel=0.1)


def get_updated_items(loss, interactions, **arguments):
    model = HybridModel(no_components=8, loss=loss, negatives=2, random_state=0)
    model.fit(interactions, epochs=50, **arguments)
    return set(np.flatnonzero(model.get_item_representations()[0]))


@pytest.mark.parametrize("loss", ["logistic", "warp", "warp-kos"])
def test_known_positives_and_excluded_items_are_never_negatives(loss):
    interactions = matrices.build_binary_matrix([0], [0], (1, 500))
    known_positives = matrices.build_binary_matrix([0] * 480, range(1, 481), interactions.shape)
    updated_items = get_updated_items(
        loss, sparse.vstack([interactions] * 200), shield=sparse.vstack([known_positives] * 200)
    )
    assert updated_items == {0, *range(481, 500)}
    assert get_updated_items(loss, interactions, drawable=np.arange(500) >= 498) == {0, 498, 499}


def test_bpr_samples_only_eligible_items_with_interactions():
    positives = matrices.build_binary_matrix([0, 1], [0, 1], (2, 5))
    assert get_updated_items("bpr", positives) == {0, 1}
    other_items = matrices.build_binary_matrix([0, 1], [1, 0], positives.shape)
    assert not get_updated_items("bpr", positives, shield=other_items)
    assert not get_updated_items("bpr", positives, drawable=np.arange(5) > 1)


def test_bpr_samples_items_that_have_only_negative_entries():
    model = HybridModel(no_components=8, loss="bpr", random_state=0)
    model.fit(sparse.coo_array(([1, -1], ([0, 1], [0, 1])), (2, 3)))
    assert np.sign(model.get_item_representations()[0]).tolist() == [1, -1, 0]


@pytest.mark.parametrize("loss", ["bpr", "warp-kos"])
def test_own_negative_entries_are_not_sampled(loss):
    assert not get_updated_items(loss, sparse.coo_array([[1, -1, -1]]))


def test_kos_steps_once_per_entry_of_users_with_a_positive(monkeypatch):
    recorded_epochs = record_epochs(monkeypatch, "warp-kos")
    interactions = sparse.coo_array([[1, -1, -1, 0], [-1, 0, 0, 0], [0, 1, 0, 0]])
    HybridModel(no_components=8, loss="warp-kos").fit(interactions, epochs=1)
    assert sorted(user for user, _, _ in recorded_epochs[0][0]) == [0, 0, 0, 2]


def test_logistic_samples_no_negatives_by_default():
    model = HybridModel(no_components=8, loss="logistic")
    model.fit(sparse.coo_array(([1, 0, -1], ([0, 0, 0], [0, 1, 2])), (1, 5)))
    assert np.sign(model.get_item_representations()[0]).tolist() == [1, -1, -1, 0, 0]


@pytest.mark.parametrize("loss", ["bpr", "warp", "warp-kos"])
def test_user_without_negatives_causes_no_update(loss):
    assert not get_updated_items(loss, sparse.coo_array(np.ones((1, 300))))


@pytest.mark.parametrize("loss", ["bpr", "warp", "warp-kos"])
def test_a_ranking_loss_never_learns_a_negative_entry_as_a_positive(loss):
    assert not get_updated_items(loss, sparse.coo_array(-np.eye(5)))


@pytest.mark.parametrize("loss", ["bpr", "warp", "warp-kos"])
def test_ranking_loss_does_not_update_user_biases(synthetic_data, loss):
    model = HybridModel(no_components=8, loss=loss).fit(synthetic_data.train, epochs=1)
    assert not model.get_user_representations()[0].any()
