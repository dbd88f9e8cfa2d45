"""JIT warm-up: compiles or loads the serving kernels before the first request."""

import numpy as np
import scipy.sparse as sp
from warmfm_kernels.frequency_cap import select_unclicked_items
from warmfm_kernels.sequence_encoder import NETWORK_ROW_COUNT, ROW_WIDTH
from warmfm_kernels.sketches import SKETCH_LENGTH

from warmfm.dataset.arrays import NO_INDICES
from warmfm.dataset.dataset import Dataset
from warmfm.features.activity_clock import ActivityClock
from warmfm.features.encoder import ID_PREFIX
from warmfm.features.metadata import (
    ITEMS,
    SEQUENCE,
    EmbeddingRows,
    ModelMetadata,
    ModelUpdate,
    NewRowNames,
)
from warmfm.features.model_view import ModelView
from warmfm.recommender.artifacts import ModelArtifacts
from warmfm.recommender.pipeline import Recommender
from warmfm.schemas.event_log import (
    InteractionColumns,
    LogBatch,
    LogCursor,
    RecordVersion,
    RevisedInteractions,
    pack_names,
)
from warmfm.schemas.requests import ItemListRequest, RecommendationRequest
from warmfm.schemas.settings import FieldDefinition, Settings
from warmfm.schemas.vectors import pack_mapping
from warmfm.search.meaning import find_close_items
from warmfm.serving.impressions.shown_items import ShownItems
from warmfm.signals.base import SignalTrainingData
from warmfm.signals.registry import fit_signal_artifacts

COMPILATION_HINT = (
    "The first start after an installation or upgrade compiles kernels, which can take minutes."
)


def warm_up() -> None:
    dataset = Dataset(Settings())
    recommender = Recommender.create_untrained(dataset)
    record = b'{"title": "tea cup", "features": {"tag": "a"}, "available": true}'
    sketches = pack_mapping({"image": b"\1" * SKETCH_LENGTH})
    items = [RecordVersion(id, 0, record, sketches=sketches) for id in "abc"]
    positions = np.array([1, 2])
    names = pack_names(["u", "u"]), pack_names(["a", "b"]), pack_names(["purchase"] * 2)
    interactions = InteractionColumns(positions, *names, np.zeros(2), np.ones(2), np.zeros(2, bool))
    fields = [FieldDefinition("item", "features", "tag", "category")]
    batch = LogBatch(LogCursor(2, ""), 2, interactions, items, fields=fields)
    changes = dataset.apply_batch(batch)
    dataset.interactions.get_user_events(np.zeros(1))
    recommender.apply_changes(changes, [_build_encoder_update()])
    deletion = LogBatch(batch.cursor, 2, revised=RevisedInteractions(positions[1:], None))
    recommender.apply_changes(dataset.apply_batch(deletion))
    find_close_items(
        dict(dataset.items.iterate_sketches())["image"], np.ones(SKETCH_LENGTH, np.int8)
    )
    item_filter = {"$and": [{"tag": "a"}, {"tag": {"$in": ["a", "b", "c"]}}]}
    for request in (
        {"user_id": "u", "filter": item_filter, "explain": True, "distinct": "tag"},
        {"diversity": 0.5, "signals": {"model": 1}},
        {"strategy": "bought_together", "item_ids": ["a"]},
        {"strategy": "buy_again", "user_id": "u"},
        {"strategy": "popular", "window_days": 30},
        {"strategy": "similar", "item_ids": ["a", "b"]},
        {"strategy": "search", "query": "teacup tae cu", "explain": True},
    ):
        recommender.recommend_items(RecommendationRequest.model_validate(request))
    shown_items = ShownItems(1)
    shown_items.merge_user("u", "v", 0.0)
    shown_items.find_frequent_items("u", 0, 0.0)
    select_unclicked_items(dataset.interactions.arrays, 0, np.zeros(1, np.int32), np.zeros(1))
    recommender.find_similar_items("a", ItemListRequest.model_validate({}))
    _warm_up_fitted_signals(dataset)


def _warm_up_fitted_signals(dataset: Dataset) -> None:
    """Run the signals that an untrained model skips. The user u of `dataset` has the item a."""
    clock = ActivityClock(times=[0, 1], ticks=[0, 1])
    model_view = ModelView(dataset, ModelMetadata(clock=clock, return_types=["purchase"]))
    model_view.item_encoder.allocate_rows(np.zeros(1, np.int32), NO_INDICES, np.empty(0))
    matrix = sp.csr_matrix(np.ones((1, 1), np.float32))
    artifacts = ModelArtifacts.create_default()
    table = np.zeros((1, len(artifacts.mean_item_vector) + 1), np.float32)
    signal_arrays = fit_signal_artifacts(SignalTrainingData(model_view, matrix, matrix, table))
    parameters = ModelUpdate([], {ITEMS: EmbeddingRows(np.arange(1), table)}, 0)
    artifacts = artifacts._replace(signal_arrays=signal_arrays)
    recommender = Recommender(model_view, artifacts, [parameters], strategy_names=["personal"])
    recommender.apply_changes(dataset.append_events(dataset.interactions.events[:1]))
    # With one candidate a signal's columns are contiguous, which Numba compiles separately.
    for request in {"user_id": "u"}, {"user_id": "u", "candidates": ["b"]}:
        recommender.recommend_items(RecommendationRequest.model_validate(request))


def _build_encoder_update() -> ModelUpdate:
    """Return a sequence encoder of zeros, with rows for the items a and b."""
    names = [""] * NETWORK_ROW_COUNT + [ID_PREFIX + "a", ID_PREFIX + "b"]
    rows = EmbeddingRows(np.arange(len(names)), np.zeros((len(names), ROW_WIDTH), np.float32))
    changed_rows = {ITEMS: EmbeddingRows(rows.parameter_rows[:0], rows.values[:0]), SEQUENCE: rows}
    return ModelUpdate([(SEQUENCE, NewRowNames(0, names, np.ones(len(names))))], changed_rows, 0)
