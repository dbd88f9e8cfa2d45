"""The signal registry, and each signal's kernel against NumPy."""

import io

import numpy as np
import pytest
from scipy import sparse
from warmfm.errors import InvalidInput
from warmfm.features.metadata import ITEMS
from warmfm.ranking.model import get_input_columns
from warmfm.recommender.artifacts import ModelArtifacts
from warmfm.schemas.requests import RecommendationRequest
from warmfm.signals import registry
from warmfm.signals.base import RankingInput, Signal
from warmfm.signals.embedding import EmbeddingSignal

from tests.in_memory_service import InMemoryService, add_timestamps, make_events, make_items


class IdLengthSignal(Signal):
    """The length of a candidate's id, relative to the mean at the last retrain."""

    inputs = (RankingInput("id_length", "id_length"),)

    @classmethod
    def fit_artifacts(cls, data):
        lengths = [len(name) for name in data.model_view.dataset.items.ids.names]
        return {"mean_id_length": np.mean(lengths)}

    def apply_changes(self, changes):
        self._lengths = np.array([len(name) for name in self._model_view.dataset.items.ids.names])

    def compute_inputs(self, query, candidates, out):
        out[:, 0] = self._lengths[candidates] - self._artifacts.get("mean_id_length", 0)


@pytest.fixture(scope="module")
def trained_service():
    items = [item | {"title": f"w{n % 7} w{n % 11}"} for n, item in enumerate(make_items())]
    return InMemoryService(items, add_timestamps(make_events()))


def reload_recommender(service, stored_artifacts):
    data_builder, model, *_ = service.trained_model
    return data_builder.build_recommender(
        model, ModelArtifacts.from_file(io.BytesIO(stored_artifacts))
    )


def get_scores(recommender, **request):
    items = recommender.recommend_items(RecommendationRequest(user_id="ua0", **request))["items"]
    return {item["id"]: item["score"] for item in items}


@pytest.mark.parametrize("registry_index", [0, len(registry.SIGNAL_TYPES)])
def test_older_model_serves_unchanged_after_a_signal_is_added(
    trained_service, monkeypatch, registry_index
):
    stored_artifacts = trained_service.trained_model.artifacts.to_bytes()
    expected = get_scores(trained_service.recommender)
    signal_types = registry.SIGNAL_TYPES.copy()
    signal_types.insert(registry_index, IdLengthSignal)
    monkeypatch.setattr(registry, "SIGNAL_TYPES", signal_types)
    recommender = reload_recommender(trained_service, stored_artifacts)
    assert get_scores(recommender) == pytest.approx(expected, abs=1e-4)


def test_added_signal_is_fitted_stored_weighted_and_explained(trained_service, monkeypatch):
    with pytest.raises(InvalidInput, match="'id_length' is not one of"):
        trained_service.get_response(signals={"id_length": 1})
    monkeypatch.setattr(registry, "SIGNAL_TYPES", [*registry.SIGNAL_TYPES, IdLengthSignal])
    service = InMemoryService(make_items(), make_events())
    service.recommender = reload_recommender(service, service.trained_model.artifacts.to_bytes())
    service.add_batch([{"id": "a-long-id"}], learn=False)
    scores = get_scores(service.recommender, signals={"id_length": 1}, candidates=["a-long-id"])
    assert scores == {"a-long-id": pytest.approx(9 - 2.8)}
    (item,) = service.get_response(user_id="ua0", n=1, explain=True)["items"]
    assert item["because"]["signals"]["id_length"] != 0
    assert sum(item["because"]["signals"].values()) == pytest.approx(item["score"], abs=1e-3)


def test_exception_in_a_signal_does_not_affect_the_next_request(trained_service, monkeypatch):
    expected = get_scores(trained_service.recommender)
    with monkeypatch.context() as patch:
        patch.setattr(EmbeddingSignal, "compute_inputs", None)
        with pytest.raises(TypeError):
            trained_service.get_response(user_id="ua1")
    assert get_scores(trained_service.recommender) == expected


def test_inputs_match_a_numpy_reference(trained_service):
    recommender = trained_service.recommender
    query = recommender.build_query(trained_service.dataset.users.ids.find_index("ua0"))
    history, weights, recency = query.history
    items = np.arange(100, dtype=np.int32)

    vectors = recommender.get_item_vectors(items)
    biases = recommender.compute_embeddings(ITEMS, items)[:, -1]
    norms = np.linalg.norm(vectors, axis=1)
    user_products, history_products, recent_products = query.vectors @ vectors.T

    graph = trained_service.trained_model.artifacts.graph
    edges = np.zeros((100, 100, 2))
    for source, (start, stop) in enumerate(graph.edge_ranges):
        edges[source, graph.targets[start:stop]] = graph.weights[start:stop]
    ridge_sums = weights @ edges[history, :, 0]
    ridge_rms = np.sqrt(np.mean(ridge_sums[edges[history].any(axis=(0, 2))] ** 2))

    indptr, parameter_rows, values = recommender.get_encoder(ITEMS).encode_entities(items)
    content = sparse.csr_array((values, parameter_rows, indptr)).toarray()
    cosines = content @ content[history].T

    def signed_log1p(values):
        return np.sign(values) * np.log1p(np.abs(values))

    expected = {
        "model": user_products + biases,
        "normalized_dot_product": user_products / query.score_std,
        "history_cosine": history_products / norms,
        "recent": recent_products / norms,
        "embedding_norm": norms,
        "neighbours": signed_log1p(20 * ridge_sums),
        "relative_neighbor_score": signed_log1p(ridge_sums / ridge_rms),
        "cooccurrence": (edges[history, :, 1] ** 2).sum(axis=0) ** 0.25,
        "recent_neighbor_score": signed_log1p(50 * (weights * recency) @ edges[history, :, 0]),
        "content": np.sqrt(cosines @ weights / weights.sum()),
        "content_cosine_l4_norm": (cosines**4).sum(axis=1) ** 0.25,
        "max_content_cosine": cosines.max(axis=1),
        "recent_content_cosine": np.sqrt(cosines @ (weights * recency) / (weights @ recency)),
        "counts": np.log1p(recommender.get_item_popularity(items)),
        "log_history_length": np.full(100, np.log1p(len(history))),
    }
    candidates = np.append(items, items[:3])  # the example builder can repeat a candidate
    inputs = recommender.compute_signals(query, candidates)
    for name, column_values in expected.items():
        actual = inputs[:, get_input_columns()[name]]
        assert actual == pytest.approx(column_values[candidates], abs=1e-4), name
