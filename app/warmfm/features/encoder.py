"""Encodes ids and tokens as parameter rows, with IDF weights and quantile buckets for numbers."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from warmfm_kernels.content import CsrMatrix, TokenMapping, create_token_store, encode_content
from warmfm_kernels.jit import Array

from warmfm.dataset.arrays import GrowableArray
from warmfm.dataset.entities import EntityStore
from warmfm.dataset.tokenizer import iterate_feature_values, parse_numeric_token
from warmfm.dataset.vocabulary import hash_name
from warmfm.features.function_words import FUNCTION_WORD_TOKENS, MIN_FUNCTION_WORD_COUNT
from warmfm.features.metadata import BucketEdges, NewRowNames
from warmfm.model.input_validation import Matrix
from warmfm.schemas.hyperparameters import Hyperparameters
from warmfm.schemas.validators import parse_number

_MAX_BUCKET_COUNT = 32
_TOKENS_PER_SLICE = 2_048

ID_PREFIX = ":"  # cannot collide with `field:value`, since no field name is empty


def fit_bucket_edges(values: Array, counts: Array) -> list[float]:
    """Return the lower edges of quantile buckets, from distinct `values` and their `counts`."""
    order = np.argsort(values)
    counts_below = np.cumsum(counts[order]) - counts[order]
    bucket_count = min(_MAX_BUCKET_COUNT, max(2, int(np.sqrt(counts.sum()))))
    _, first_indices = np.unique(counts_below * bucket_count // counts.sum(), return_index=True)
    return [float(edge) for edge in values[order][first_indices]]


def format_bucket_name(field: str, edges: list[float], value: float) -> str:
    """Return the token of the bucket for `value`, such as `price:20..35` for [20, 35)."""
    bucket = max(bisect_right(edges, value), 1)
    low = f"{edges[bucket - 1]:g}" if bucket > 1 else ""
    high = f"{edges[bucket]:g}" if bucket < len(edges) else ""
    return f"{field}:{low}..{high}"


def compute_idf(
    feature_counts: NDArray[np.integer], entity_count: int, hyperparameters: Hyperparameters
) -> NDArray[np.float32]:
    """Return log((entity_count + 1) / (feature_counts + 1)), or 0 below `min_feature_count`.

    A feature of every entity distinguishes none, and one of too few only duplicates an id.
    """
    idf = np.log((entity_count + 1) / (np.minimum(feature_counts, entity_count) + 1))
    return np.where(feature_counts >= hyperparameters.min_feature_count, idf, 0).astype(np.float32)


class EntityFeatures(NamedTuple):
    """The features of users or of items.

    Attributes:
        id_rows: int32 [entities], the parameter row of each entity's id, or -1.
        content: float32 CSR [entities, parameter rows], the L2-normalized TF-IDF features.
    """

    id_rows: Array
    content: Matrix

    def build_matrix(self, feature_weight: float | None) -> Matrix:
        """Return a CSR matrix: each entity's id first, then its content * `feature_weight`."""
        content = self.content
        if not feature_weight:
            content = sparse.csr_array(content.shape, dtype=np.float32)
        has_id = self.id_rows >= 0
        starts = content.indptr[:-1][has_id]
        values = np.insert(content.data * np.float32(feature_weight or 0), starts, 1)
        indices = np.insert(content.indices, starts, self.id_rows[has_id])
        indptr = content.indptr + np.concatenate([[0], np.cumsum(has_id)])
        return sparse.csr_array((values, indices, indptr), content.shape)


class FeatureEncoder:
    """Maps the ids and tokens of users or of items to the rows of one embedding table.

    Its length is the number of parameter rows. In every array, -1 means unmapped.

    Attributes:
        id_rows: int32 [entities], the parameter row of each entity's id.
        row_entities: int32 [parameter rows], the entity index of each id row.
        row_tokens: int32 [parameter rows], the token of each feature row.
    """

    def __init__(self, entities: EntityStore, bucket_edges: BucketEdges) -> None:
        self.entities = entities
        self._bucket_edges = bucket_edges
        self.id_rows = GrowableArray(np.int32, fill_value=-1)
        self._token_rows = GrowableArray(np.int32, fill_value=-1)
        self._idf = GrowableArray(np.float32)
        self.row_entities = GrowableArray(np.int32, fill_value=-1)
        self.row_tokens = GrowableArray(np.int32, fill_value=-1)
        # By token: the token itself, or for a number the token of its bucket, or -1 without one.
        self._token_features = GrowableArray(np.int32)
        self._bucketed_tokens = GrowableArray(np.int32)
        # The rows of features that the dataset lacks, by hash, since the name may be erased.
        self._unmapped_rows: dict[int, int] = {}
        # A request's number can fall into a bucket that no record is in.
        entities.add_tokens(
            [
                format_bucket_name(field, edges, edge)
                for field, edges in bucket_edges.items()
                for edge in edges
            ]
        )

    def __len__(self) -> int:
        return len(self._idf)

    @property
    def token_mapping(self) -> TokenMapping:
        return TokenMapping(self._token_rows.array, self._idf.array)

    def sync_vocabulary(self) -> None:
        """Extend the mapping to the dataset's new entities and tokens, bucketing numeric tokens."""
        self.id_rows.grow(len(self.entities))
        while self.sync_next_tokens():
            pass

    def sync_next_tokens(self) -> bool:
        """Extend the mapping by a slice of new tokens. Return False if there were none."""
        tokens = self.entities.tokens
        first_token = len(self._token_features)
        if first_token == len(tokens):
            return False
        names = tokens.names[first_token : first_token + _TOKENS_PER_SLICE]
        stop_token = first_token + len(names)
        parsed_tokens = enumerate(map(parse_numeric_token, names), first_token)
        numeric_tokens = {token: parsed for token, parsed in parsed_tokens if parsed}
        bucketed = {
            token: (field, value)
            for token, (field, value) in numeric_tokens.items()
            if field in self._bucket_edges
        }
        bucket_names = [
            format_bucket_name(field, self._bucket_edges[field], value)
            for field, value in bucketed.values()
        ]
        bucket_tokens = self.entities.add_tokens(bucket_names)
        self._token_features.extend(np.arange(first_token, stop_token))
        self._token_features.array[list(numeric_tokens)] = -1
        self._token_features.array[list(bucketed)] = bucket_tokens
        self._bucketed_tokens.extend(list(bucketed))
        parameter_rows = self._token_rows.grow(len(tokens))
        parameter_rows[list(bucketed)] = parameter_rows[bucket_tokens]
        if self._unmapped_rows:
            for token, name in enumerate(names, first_token):
                if (row := self._unmapped_rows.pop(hash_name(name), None)) is not None:
                    parameter_rows[token] = row
                    self.row_tokens.array[row] = token
        return True

    def load_rows(self, new_rows: NewRowNames, *, create_missing: bool = True) -> None:
        """Map rows that were allocated elsewhere, by name.

        A name that the dataset lacks is added if `create_missing`. Otherwise an id stays unmapped,
        and a feature is mapped if a record has it later.
        """
        is_id = np.array([name[:1] == ID_PREFIX for name in new_rows.names], bool)
        is_token = ~is_id & np.array([bool(name) for name in new_rows.names], bool)
        ids = [name.removeprefix(ID_PREFIX) for name in compress(new_rows.names, is_id)]
        names = list(compress(new_rows.names, is_token))
        if create_missing:
            entity_indices = self.entities.add_ids(ids)
            tokens = self.entities.add_tokens(names)
        else:
            entity_indices = self.entities.ids.find_indices(ids)
            tokens = self.entities.tokens.find_indices(names)
        self.sync_vocabulary()
        self._idf.extend(new_rows.idf)
        parameter_rows = np.arange(new_rows.first_row, len(self))
        token_rows = parameter_rows[is_token]
        self._map_rows(parameter_rows[is_id], entity_indices, token_rows, tokens)
        for index in np.flatnonzero(tokens < 0).tolist():
            self._unmapped_rows[hash_name(names[index])] = int(token_rows[index])

    def allocate_rows(self, entity_indices: Array, tokens: Array, idf: Array) -> NewRowNames:
        """Allocate rows to `tokens` in order of name, and then to `entity_indices` in their order.

        `idf` is float32 [len(tokens)]. Returns the names of the new rows.
        """
        names = self.entities.tokens.get_names(tokens)
        first_row = len(self)
        order = sorted(range(len(names)), key=names.__getitem__)
        self._idf.extend(np.concatenate([idf[order], np.ones(len(entity_indices))]))
        token_rows, id_rows = np.split(np.arange(first_row, len(self)), [len(tokens)])
        self._map_rows(id_rows, entity_indices, token_rows, tokens[order])
        return self.get_row_names(first_row)

    def get_row_names(self, first_row: int, stop_row: int | None = None) -> NewRowNames:
        """Return the names and IDF of the parameter rows [first_row, stop_row)."""
        row_entities = self.row_entities.array[first_row:stop_row]
        row_tokens = self.row_tokens.array[first_row:stop_row]
        ids = iter(self.entities.ids.get_names(row_entities[row_entities >= 0]))
        tokens = iter(self.entities.tokens.get_names(row_tokens[row_tokens >= 0]))
        names = [
            ID_PREFIX + next(ids) if entity >= 0 else next(tokens) if token >= 0 else ""
            for entity, token in zip(row_entities.tolist(), row_tokens.tolist(), strict=True)
        ]
        return NewRowNames(first_row, names, self._idf.array[first_row:stop_row].copy())

    def release_rows(self, entity_indices: Array, tokens: Array) -> Array:
        """Unmap the ids of `entity_indices` and `tokens`. Return their former parameter rows."""
        # A bucket is shared, so it outlives the numeric tokens in it.
        tokens = tokens[self._token_features.array[tokens] == tokens]
        id_rows = self.id_rows.array[entity_indices]
        parameter_rows = np.concatenate([id_rows, self._token_rows.array[tokens]])
        parameter_rows = parameter_rows[parameter_rows >= 0]
        self.id_rows.array[entity_indices] = -1
        self._token_rows.array[tokens] = -1
        self.row_entities.array[parameter_rows] = -1
        self.row_tokens.array[parameter_rows] = -1
        return parameter_rows

    def count_features(self, token_counts: Array) -> Array:
        """Return `token_counts` as int64 [tokens], with numbers counted in their buckets."""
        counts = np.zeros(len(self._token_features), np.int64)
        counts[: len(token_counts)] = token_counts
        bucketed_tokens = self._bucketed_tokens.array
        np.add.at(counts, self._token_features.array[bucketed_tokens], counts[bucketed_tokens])
        return np.where(self._token_features.array == np.arange(len(counts)), counts, 0)

    def select_new_features(
        self, feature_counts: Array, entity_count: int, hyperparameters: Hyperparameters
    ) -> tuple[Array, Array]:
        """Return the tokens that qualify for a parameter row and have none, and their IDF."""
        is_frequent = feature_counts >= hyperparameters.min_feature_count
        tokens = np.flatnonzero((self._token_rows.array < 0) & is_frequent)
        idf = compute_idf(feature_counts[tokens], entity_count, hyperparameters)
        names = self.entities.tokens.get_names(tokens)
        is_function_word = np.array([name in FUNCTION_WORD_TOKENS for name in names], bool)
        idf[is_function_word & (feature_counts[tokens] < MIN_FUNCTION_WORD_COUNT)] = 0
        return tokens[idf > 0], idf[idf > 0]

    def encode_entities(self, entity_indices: Array) -> CsrMatrix:
        """Return the L2-normalized TF-IDF features of `entity_indices`."""
        entity_indices = entity_indices.astype(np.int32, copy=False)
        return encode_content(self.entities.token_store, self.token_mapping, entity_indices)

    def encode_request_features(self, features: Mapping[str, Any]) -> CsrMatrix:
        """Encode the features of a request as a matrix of one row, ignoring unknown ones."""
        values = iterate_feature_values(features, self.entities.numeric_fields)
        weights = {self.find_feature(field, value): weight for field, value, weight in values}
        weights.pop(-1, None)
        tokens = np.array(list(weights), np.int32)
        token_weights = np.array(list(weights.values()), np.float32)
        token_store = create_token_store(tokens, token_weights)
        return encode_content(token_store, self.token_mapping, np.zeros(1, np.int32))

    def find_feature(self, field: str, value: str | float) -> int:
        """Return the token of a feature, or -1. A number maps to the token of its bucket."""
        if field in self._bucket_edges and (number := parse_number(value)) is not None:
            bucket_name = format_bucket_name(field, self._bucket_edges[field], number)
            return self.entities.tokens.find_index(bucket_name)
        return self.entities.tokens.find_index(f"{field}:{value}")

    def get_feature_tokens(self, entity_indices: Array) -> tuple[Array, Array]:
        """Return the entities' feature tokens, and for each an index into `entity_indices`."""
        tokens = self._token_features.array[self.entities.get_tokens(entity_indices)]
        token_counts = self.entities.count_tokens(entity_indices)
        input_indices = np.repeat(np.arange(len(entity_indices)), token_counts)
        return tokens[tokens >= 0], input_indices[tokens >= 0]

    def build_entity_features(self, entity_indices: Array) -> EntityFeatures:
        indptr, parameter_rows, values = self.encode_entities(entity_indices)
        shape = len(entity_indices), len(self)
        content = sparse.csr_matrix((values, parameter_rows, indptr), shape)
        return EntityFeatures(self.id_rows.array[entity_indices], content)

    def _map_rows(
        self, id_rows: Array, entity_indices: Array, token_rows: Array, tokens: Array
    ) -> None:
        self.row_entities.grow(len(self))[id_rows] = entity_indices
        self.row_tokens.grow(len(self))[token_rows] = tokens
        self.id_rows.array[entity_indices[entity_indices >= 0]] = id_rows[entity_indices >= 0]
        parameter_rows = self._token_rows.array
        parameter_rows[tokens[tokens >= 0]] = token_rows[tokens >= 0]
        if len(tokens):
            bucketed_tokens = self._bucketed_tokens.array
            bucket_tokens = self._token_features.array[bucketed_tokens]
            parameter_rows[bucketed_tokens] = parameter_rows[bucket_tokens]


def fit_field_bucket_edges(entities: EntityStore, token_counts: Array) -> BucketEdges:
    """Fit the bucket edges of each numeric field, from entity counts by token."""
    value_counts_by_field: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    for name, count in zip(entities.tokens.names, token_counts.tolist(), strict=True):
        if count and (field_and_value := parse_numeric_token(name)):
            field, value = field_and_value
            value_counts_by_field[field].append((value, count))
    return {
        field: fit_bucket_edges(*map(np.array, zip(*pairs, strict=True)))
        for field, pairs in value_counts_by_field.items()
    }
