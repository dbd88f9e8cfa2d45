"""`warmfm.metrics` against reference metrics computed from sorted predictions."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse
from warmfm import HybridModel
from warmfm.metrics import auc_score, ndcg_at_k, precision_at_k, recall_at_k, reciprocal_rank
from warmfm.model.hybrid import Diverged

DISCOUNTS = 1 / np.log2(np.arange(10) + 2)
# Each takes a boolean array: whether each unseen item, by descending score, is a test positive.
REFERENCE_METRICS = {
    precision_at_k: lambda hits: hits[:10].sum() / 10,
    recall_at_k: lambda hits: hits[:10].sum() / hits.sum(),
    ndcg_at_k: lambda hits: hits[:10] @ DISCOUNTS / DISCOUNTS[: hits.sum()].sum(),
    reciprocal_rank: lambda hits: 1 / (1 + hits.argmax()),
    auc_score: lambda hits: np.less.outer(np.flatnonzero(hits), np.flatnonzero(~hits)).mean(),
}


def fit_model(train, **features):
    return HybridModel(no_components=7, random_state=0).fit(sparse.coo_array(train), **features)


def make_descending_model(item_count):
    """Return a single-user model whose scores decrease with the item index."""
    model = HybridModel(no_components=1).fit(sparse.coo_array((1, item_count)))
    values = np.outer(-np.arange(item_count), [0, 1])
    model.items.write(range(item_count), values, np.ones_like(values))
    return model


def make_sparse_row(*values):
    return sparse.csr_array([values])


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize(("users", "items"), [(1, 25), (37, 64), (50, 101)])
@pytest.mark.parametrize("metric", REFERENCE_METRICS)
def test_a_metric_agrees_with_sorting_predictions(metric, users, items, thread_count):
    split_labels = np.random.default_rng(users).choice(3, (users, items), p=[0.65, 0.2, 0.15])
    train = split_labels == 1
    test = split_labels == 2
    test[1::5] = False
    features = {
        "user_features": sparse.random_array((users, 12), density=0.9, rng=0),
        "item_features": sparse.random_array((items + 3, 30), density=0.5, rng=1),
    }
    model = fit_model(train, **features)
    expected = []
    for user in np.flatnonzero(test.any(axis=1)):
        unseen = np.flatnonzero(~train[user])
        order = np.argsort(-model.predict(user, unseen, **features))
        expected.append(REFERENCE_METRICS[metric](test[user, unseen[order]]))
    matrices = sparse.csc_array(test), sparse.coo_matrix(train)
    assert metric(model, *matrices, num_threads=thread_count, **features) == pytest.approx(expected)


@pytest.mark.parametrize("metric", REFERENCE_METRICS)
def test_tied_scores_count_as_worst_rank(metric):
    constant_features = sparse.csr_array(np.ones((99, 1)))
    model = fit_model(np.eye(99), item_features=constant_features)
    assert metric(model, sparse.eye_array(99), item_features=constant_features).max() <= 1 / 99


@pytest.mark.parametrize("metric", REFERENCE_METRICS)
def test_users_without_test_positives_appear_only_with_preserve_rows(metric):
    model = fit_model(np.eye(3))
    test = sparse.coo_array(np.diag([0, 1, -1]))
    default_value = 0.5 if metric is auc_score else 0
    (value,) = metric(model, test)
    assert metric(model, test, preserve_rows=True).tolist() == [default_value, value, default_value]
    assert metric(model, sparse.coo_array((3, 3))).shape == (0,)


def test_model_needs_only_the_representation_methods_of_lightfm():
    model = make_descending_model(3)
    foreign_model = SimpleNamespace(
        get_user_representations=model.get_user_representations,
        get_item_representations=model.get_item_representations,
    )
    assert reciprocal_rank(foreign_model, make_sparse_row(0, 1, 0)) == [0.5]


def test_duplicate_entries_count_once():
    duplicate_entries = sparse.coo_array(([1, 1], ([0, 0], [0, 0])), (1, 3))
    assert precision_at_k(make_descending_model(3), duplicate_entries, k=2) == [0.5]


def test_a_user_with_no_negatives_has_an_auc_of_a_half():
    assert auc_score(fit_model(np.eye(2)), make_sparse_row(1, 0), make_sparse_row(0, 1)) == [0.5]


def test_train_test_overlap_is_rejected_unless_check_is_disabled():
    model = make_descending_model(3)
    seen = make_sparse_row(1, 0, 0)
    with pytest.raises(ValueError, match="share 1 interactions"):
        auc_score(model, seen, seen)
    assert auc_score(model, seen, seen, check_intersections=False) == [1]


def test_invalid_arguments_are_named_in_error():
    model = fit_model(np.eye(2))
    with pytest.raises(ValueError, match="k must be"):
        precision_at_k(model, make_sparse_row(1, 0), k=0)
    with pytest.raises(ValueError, match="train_interactions must have"):
        auc_score(model, make_sparse_row(1, 0), make_sparse_row(0, 0, 1))
    with pytest.raises(ValueError, match="only 2 users and 2 items"):
        auc_score(model, make_sparse_row(1, 0, 0))


def test_diverged_model_raises():
    model = fit_model(np.eye(2))
    model.items.write([0], np.full((1, 8), np.nan), np.ones((1, 8)))
    with pytest.raises(Diverged):
        precision_at_k(model, make_sparse_row(1, 0))
