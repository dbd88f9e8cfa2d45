"""Caps on the number of items with one value of a field, and on the variants of one product."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np
from warmfm_kernels.jit import Array

from warmfm.dataset.arrays import NO_INDICES
from warmfm.dataset.attribute_index import AttributeColumn
from warmfm.dataset.catalog import ItemCatalog
from warmfm.ranking.scored_items import RankFunction, ScoredItems, concatenate_scored_items
from warmfm.retrieval.constraints import exclude_items
from warmfm.retrieval.fields import UnknownField, find_column_keys
from warmfm.retrieval.masks import ItemMask
from warmfm.retrieval.variants import get_variant_columns
from warmfm.schemas.requests import expand_distinct
from warmfm.schemas.scenarios import StoredValue

_ColumnValue = tuple[int, float]  # an index into a re-ranker's columns, and a value of that column


def resolve_caps(
    catalog: ItemCatalog, distinct: str | Mapping[str, int] | None
) -> list[tuple[AttributeColumn, int]]:
    """Return each column that the option `distinct` limits, with its cap."""
    caps = []
    for name, cap in expand_distinct(distinct).items():
        keys = find_column_keys(catalog, name)
        if not keys and not isinstance(distinct, StoredValue):
            raise UnknownField(name, "distinct", catalog)
        caps += [(column, cap) for column in catalog.attribute_index.find_columns(keys).values()]
    return caps


class DistinctReranker:
    """Applies the option `distinct`, and keeps one variant of each product.

    An item counts towards each of its values, and items without a value are all kept.
    `counted_items`, int32 [n], are already in the list: the items of earlier pages, and pins.
    """

    def __init__(
        self,
        catalog: ItemCatalog,
        distinct: str | Mapping[str, int] | None,
        counted_items: Array = NO_INDICES,
    ) -> None:
        self._catalog = catalog
        self._caps = resolve_caps(catalog, distinct)
        self._caps += [(column, 1) for column in get_variant_columns(catalog)]
        self._counts = Counter[_ColumnValue]()
        self._capped_values = set[_ColumnValue]()
        if self._caps and len(counted_items):
            for values in self._read_values(counted_items):
                self._count_values(values)

    def rerank_items(
        self, rank_function: RankFunction, k: int, score_adjustments: Array
    ) -> ScoredItems:
        """Return the top `k` items within the caps. Each round excludes the values at their cap."""
        if not self._caps:
            return rank_function(k, score_adjustments)
        selections: list[ScoredItems] = []
        while True:
            candidates = rank_function(4 * k, self._exclude_capped_values(score_adjustments))
            indices = self.select_within_caps(candidates.item_indices, k)
            selections.append(candidates.select_indices(indices))
            if len(indices) == k or len(candidates.item_indices) < 4 * k:
                return concatenate_scored_items(selections)
            k -= len(indices)
            score_adjustments = exclude_items(score_adjustments, candidates.item_indices)

    def select_within_caps(self, item_indices: Array, max_count: int | None = None) -> Array:
        """Return the indices into `item_indices` of the items that fit, and count those."""
        selected = list[int]()
        for index, values in enumerate(self._read_values(item_indices)):
            if len(selected) == max_count:
                break
            if self._capped_values.isdisjoint(values):
                self._count_values(values)
                selected.append(index)
        return np.array(selected, np.intp)

    def _read_values(self, item_indices: Array) -> list[set[_ColumnValue]]:
        slots = self._catalog.slots.array[item_indices]
        item_values: list[set[_ColumnValue]] = [set() for _ in range(len(slots))]
        for column_index, (column, _) in enumerate(self._caps):
            for values, column_values in zip(item_values, column.get_values(slots), strict=True):
                for value in column_values:
                    values.add((column_index, value))
        return item_values

    def _count_values(self, values: set[_ColumnValue]) -> None:
        for value in values:
            self._counts[value] += 1
            if self._counts[value] >= self._caps[value[0]][1]:
                self._capped_values.add(value)

    def _exclude_capped_values(self, score_adjustments: Array) -> Array:
        if not self._capped_values:
            return score_adjustments
        mask = ItemMask.create_empty(self._catalog)
        for column_index, (column, _) in enumerate(self._caps):
            values = [value for index, value in self._capped_values if index == column_index]
            column.match_values(values, mask.values)
        return mask.adjust_scores(score_adjustments, -math.inf, 0.0)
