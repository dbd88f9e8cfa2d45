"""Batch export of recommendations, related items and embeddings, in blocks of columns."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from sqlalchemy import Engine
from warmfm_kernels.jit import Array

from warmfm.dataset.dataset import Dataset
from warmfm.errors import InvalidInput
from warmfm.features.metadata import ENTITY_TYPES
from warmfm.processes import map_in_forks
from warmfm.recommender.audience import AudienceScan
from warmfm.recommender.pipeline import Recommender
from warmfm.retrieval.fields import check_record_fields
from warmfm.schemas.records import validate_model
from warmfm.schemas.requests import (
    REQUIRED_INPUT_BY_STRATEGY,
    ItemListRequest,
    RecommendationRequest,
)
from warmfm.schemas.scenarios import StoredOptions, apply_options, merge_options
from warmfm.serving.item_columns import name_field_columns, read_field_cells
from warmfm.serving.replica_state import ReplicaState
from warmfm.snapshots.store import SnapshotStore
from warmfm.tasks.pool import map_tasks

ColumnBlock = dict[str, Any]
OutputRows = Iterator[tuple[Any, ...]]
_EMBEDDINGS_PER_BLOCK = 20_000
_OUTPUT_ROWS_PER_BLOCK = 4_000
_CACHED_ITEM_COUNT = 4_096
_PLACEHOLDER_ID = "\0"  # no stored id contains NUL
_USER_LIST_COLUMNS = ("user_id", "rank", "item_id", "score", "basis")
_ITEM_LIST_COLUMNS = ("item_id", "rank", "related_id", "score", "basis")
_UNSUPPORTED_EXPORT_OPTIONS = ("user_id", "cursor", "after", "details", "explain", "frequency_cap")


def load_active_recommender(engine: Engine, data_dir: Path) -> Recommender:
    store = SnapshotStore(data_dir, engine.url, read_only=True)
    return ReplicaState.load(engine, store).recommender


def export_recommendations(
    recommender: Recommender,
    user_ids: list[str] | None,
    options: dict[str, Any],
    scenario_options: StoredOptions | None = None,
) -> Iterator[ColumnBlock]:
    """Yield a list for each user, or for each item if the strategy needs `item_ids` and has none.

    `user_ids` defaults to all users. `scenario_options` are those of the scenario in `options`.
    """
    request = _parse_request(options, scenario_options or {})
    dataset = recommender.dataset
    fields = list(dict.fromkeys(request.fields or ()))
    check_record_fields(dataset.items, options.get("fields") or (), "fields")
    request.fields = None
    is_by_item = REQUIRED_INPUT_BY_STRATEGY.get(request.strategy) == "item_ids"
    is_by_item &= not request.item_ids

    @lru_cache(_CACHED_ITEM_COUNT)
    def read_cells(item_id: str) -> list[Any]:
        return read_field_cells(dataset.items, item_id, fields) if fields else []

    def generate_rows(entity_id: str) -> OutputRows:
        if is_by_item:
            request.item_ids = [entity_id]
        else:
            request.user_id = entity_id
        response = recommender.recommend_items(request, exact=True)
        for rank, item in enumerate(response["items"], 1):
            item_id = item["id"]
            yield entity_id, rank, item_id, item["score"], response["basis"], *read_cells(item_id)

    list(generate_rows(_PLACEHOLDER_ID))  # rejects invalid options even if there are no lists
    if not is_by_item:
        ids = _list_user_ids(dataset) if user_ids is None else user_ids
    elif user_ids is None:
        ids = _list_item_ids(dataset)
    else:
        raise InvalidInput(f"item_ids: required to export the strategy {request.strategy} by user")
    columns = _ITEM_LIST_COLUMNS if is_by_item else _USER_LIST_COLUMNS
    field_columns = name_field_columns(fields, columns)
    return _generate_blocks((*columns, *field_columns), generate_rows, ids, request.n)


def export_related_items(recommender: Recommender, n: int) -> Iterator[ColumnBlock]:
    request = ItemListRequest.model_validate({"n": n})

    def generate_rows(item_id: str) -> OutputRows:
        similar_items = recommender.find_similar_items(item_id, request, exact=True)
        for rank, item in enumerate(similar_items, 1):
            yield item_id, rank, item["id"], item["score"]

    item_ids = _list_item_ids(recommender.dataset)
    return _generate_blocks(("item_id", "rank", "related_id", "score"), generate_rows, item_ids, n)


def export_audience(recommender: Recommender, item_id: str, n: int) -> Iterator[ColumnBlock]:
    users = AudienceScan(recommender, item_id).list_top_users(n)
    yield {
        "rank": list(range(1, len(users) + 1)),
        "user_id": [user["id"] for user in users],
        "score": [user["score"] for user in users],
    }


def export_embeddings(recommender: Recommender) -> Iterator[ColumnBlock]:
    """Yield the embeddings of users and items, including their features, and of each feature."""
    dataset = recommender.dataset
    existence_masks = dataset.has_user(slice(None)), dataset.items.get_existence_mask()
    for entity_type, kind_name in zip(ENTITY_TYPES, ("user", "item"), strict=True):
        encoder = recommender.get_encoder(entity_type)
        for entity_indices in _split_indices(np.flatnonzero(existence_masks[entity_type])):
            embeddings = recommender.compute_embeddings(entity_type, entity_indices)
            ids = encoder.entities.ids.get_names(entity_indices)
            yield _build_embedding_block(kind_name, ids, embeddings)
        row_tokens = encoder.row_tokens.array
        for parameter_rows in _split_indices(np.flatnonzero(row_tokens >= 0)):
            names = encoder.entities.tokens.get_names(row_tokens[parameter_rows])
            embeddings = recommender.get_parameters(entity_type, parameter_rows)
            yield _build_embedding_block(f"{kind_name}_feature", names, embeddings)


def _list_user_ids(dataset: Dataset) -> list[str]:
    return sorted(dataset.users.ids.get_names(np.flatnonzero(dataset.has_user(slice(None)))))


def _list_item_ids(dataset: Dataset) -> list[str]:
    return sorted(dataset.items.ids.get_names(np.flatnonzero(dataset.items.get_existence_mask())))


def _parse_request(
    options: dict[str, Any], scenario_options: StoredOptions
) -> RecommendationRequest:
    if unsupported := [name for name in _UNSUPPORTED_EXPORT_OPTIONS if name in options]:
        raise InvalidInput(f"{unsupported[0]}: this option has no meaning in an export")
    request = validate_model(RecommendationRequest, options)
    supported_options = merge_options(scenario_options, dict.fromkeys(_UNSUPPORTED_EXPORT_OPTIONS))
    return apply_options(supported_options, request)


def _generate_blocks(
    columns: tuple[str, ...], generate_rows: Callable[[str], OutputRows], ids: list[str], n: int
) -> Iterator[ColumnBlock]:
    """Yield at least one block, so that a file without rows still gets its header."""
    ids_per_block = _OUTPUT_ROWS_PER_BLOCK // n + 1

    def build_block(start: int) -> ColumnBlock:
        block_ids = ids[start : start + ids_per_block]
        output_rows = [row for entity_id in block_ids for row in generate_rows(entity_id)]
        return {name: [row[index] for row in output_rows] for index, name in enumerate(columns)}

    return map_tasks(build_block, range(0, max(len(ids), 1), ids_per_block), map_in_forks)


def _split_indices(indices: Array) -> list[Array]:
    return np.array_split(indices, len(indices) // _EMBEDDINGS_PER_BLOCK + 1)


def _build_embedding_block(kind_name: str, ids: list[str], embeddings: Array) -> ColumnBlock:
    """`embeddings` is float32 [len(ids), components + 1], bias last."""
    return {
        "kind": [kind_name] * len(ids),
        "id": ids,
        "bias": embeddings[:, -1],
        "vector": embeddings[:, :-1],
    }
