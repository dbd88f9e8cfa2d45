"""Vector indexes: a flat scan of 4-bit quantized vectors, and faiss IVF for large catalogs.

Both only retrieve candidates, which are then scored exactly from the current vectors.
"""

import threading
from typing import Any, NamedTuple

import numpy as np
from warmfm_kernels.jit import Array
from warmfm_kernels.quantized_search import (
    BLOCK_SIZE,
    NIBBLES_PER_WORD,
    quantize_vectors,
    scan_quantized,
)
from warmfm_kernels.top_k import select_top_indices

from warmfm.dataset.arrays import NO_INDICES, GrowableArray
from warmfm.dataset.catalog import ItemCatalog

_FLAT_EXTRA_CANDIDATES = 64  # compensates for the quantization error of the scan

IVF_MIN_ITEM_COUNT = 1_000_000  # below this, the flat scan takes about a millisecond or less
_PROBED_LIST_FRACTION = 1 / 100
_TRAINING_SAMPLES_PER_LIST = 40
_IVF_EXTRA_CANDIDATES = 32
_IVF_EXTRA_FILTERED_CANDIDATES = 400
_MAX_UNINDEXED_ITEMS = 20_000
_IVF_BUILD_CHUNK_SIZE = 100_000


class QuantizedFlatIndex:
    """Vectors with a 4-bit quantized copy for exhaustive search, padded to whole blocks.

    Attributes:
        vectors: float32 [entities, components].
        codes: int32 [blocks, words, BLOCK_SIZE], the quantized vectors.
        scales: float32 [entities], their quantization scales.
        norms: float32 [entities], the L2 norms of `vectors`.
        scores: float32 [entities], scratch.
        availability_mask: float32 [entities], 0 for what may be returned and otherwise -inf.
    """

    def __init__(self, components: int) -> None:
        self.vectors = GrowableArray(np.float32, components)
        self.codes = GrowableArray(np.int32, -(-components // NIBBLES_PER_WORD), BLOCK_SIZE)
        self.scales = GrowableArray(np.float32)
        self.norms = GrowableArray(np.float32)
        self.scores = GrowableArray(np.float32)
        self.availability_mask = GrowableArray(np.float32, fill_value=-np.inf)
        self._unit_scales = GrowableArray(np.float32)
        self._zero_priors = GrowableArray(np.float32)

    def __len__(self) -> int:
        return len(self.availability_mask)

    def grow(self, size: int) -> None:
        block_count = size // BLOCK_SIZE + 1
        self.codes.grow(block_count)
        columns = (
            self.scales,
            self.norms,
            self.scores,
            self.availability_mask,
            self._unit_scales,
            self._zero_priors,
        )
        for column in (self.vectors, *columns):
            column.grow(block_count * BLOCK_SIZE)

    def write_vectors(self, entity_indices: Array, vectors: Array) -> None:
        """Store and quantize `vectors`, float32 [len(entity_indices), components]."""
        # Rewriting an equal vector would make this process copy a snapshot's shared page.
        is_changed = (self.vectors.array[entity_indices] != vectors).any(axis=1)
        if not is_changed.all():
            entity_indices = entity_indices[is_changed]
            vectors = vectors[is_changed]
        self.vectors.array[entity_indices] = vectors
        quantize_vectors(self.vectors.array, entity_indices, self.codes.array, self.scales.array)
        norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
        self.norms.array[entity_indices] = norms
        self._unit_scales.array[entity_indices] = self.scales.array[entity_indices] / (norms + 1e-9)

    def find_nearest(self, vector: Array, score_adjustments: Array, k: int) -> Array:
        """Return unsorted candidates for the top `k` by cosine to `vector` plus score adjustment.

        `score_adjustments` is float32 [len(self)], and -inf excludes an entity.
        """
        scores = self.scores.array
        query = _normalize_vector(vector)
        scan_quantized(self.codes.array, self._unit_scales.array, query, score_adjustments, scores)
        return select_top_indices(scores, self._zero_priors.array, k + _FLAT_EXTRA_CANDIDATES)

    def compute_cosines(self, vector: Array, entity_indices: Array) -> Array:
        """Return the exact cosine between `vector` and each of `entity_indices`, float32 [n]."""
        dot_products = self.vectors.array[entity_indices] @ _normalize_vector(vector)
        return np.asarray(dot_products / (self.norms.array[entity_indices] + np.float32(1e-9)))


def _normalize_vector(vector: Array) -> Array:
    return np.asarray(vector / (np.sqrt(vector @ vector) + 1e-9), np.float32)


class _BuiltIndex(NamedTuple):
    """A faiss index, and the catalog's item count and write count when its build started."""

    faiss_index: Any
    item_count: int
    write_count: int


class IvfIndex:
    """An approximate index for similar items in a large catalog.

    A thread builds it after the first search, and again once many items have been written.
    """

    def __init__(self, flat_index: QuantizedFlatIndex, catalog: ItemCatalog) -> None:
        self._flat_index = flat_index
        self._catalog = catalog
        self._built_index: _BuiltIndex | None = None
        self.build_thread: threading.Thread | None = None

    def find_nearest(
        self, vector: Array, score_adjustments: Array, k: int, *, is_filtered: bool = False
    ) -> Array:
        """Like `QuantizedFlatIndex.find_nearest`, which is the fallback if IVF cannot be used.

        Pass `is_filtered` if `score_adjustments` may exclude more than the unavailable items. More
        neighbors are then fetched, so that the fallback is needed less often.
        """
        if len(self._catalog) >= IVF_MIN_ITEM_COUNT:
            extra_count = _IVF_EXTRA_FILTERED_CANDIDATES if is_filtered else _IVF_EXTRA_CANDIDATES
            candidates = self._search_index(vector, score_adjustments, k, extra_count)
            if candidates is not None:
                return candidates
        return self._flat_index.find_nearest(vector, score_adjustments, k)

    def _search_index(
        self, vector: Array, score_adjustments: Array, k: int, extra_count: int
    ) -> Array | None:
        """Return candidates, or None without a current index or if too few pass the filter."""
        built_index = self._built_index
        unindexed_items = self._get_unindexed_items(built_index) if built_index else NO_INDICES
        if built_index is None or len(unindexed_items) > _MAX_UNINDEXED_ITEMS:
            self._start_build()
            return None
        queries = np.ascontiguousarray(vector[None])
        _, (neighbors,) = built_index.faiss_index.search(queries, k + extra_count)
        neighbors = neighbors[(neighbors >= 0) & (score_adjustments[neighbors] > -np.inf)]
        if len(neighbors) < k + _IVF_EXTRA_CANDIDATES // 2:  # a highly selective filter
            return None
        unindexed_items = unindexed_items[score_adjustments[unindexed_items] > -np.inf]
        top_indices = np.argsort(-self._flat_index.compute_cosines(vector, unindexed_items))[:k]
        candidates = neighbors[: k + _IVF_EXTRA_CANDIDATES], unindexed_items[top_indices]
        return np.concatenate(candidates).astype(np.int32)

    def _get_unindexed_items(self, built_index: _BuiltIndex) -> Array:
        rewritten = self._catalog.get_items_written_since(built_index.write_count)
        return np.union1d(rewritten, np.arange(built_index.item_count, len(self._catalog)))

    def _start_build(self) -> None:
        if not (self.build_thread and self.build_thread.is_alive()):
            sizes = len(self._catalog), self._catalog.write_count
            self.build_thread = threading.Thread(target=self._build_index, args=sizes, daemon=True)
            self.build_thread.start()

    def _build_index(self, item_count: int, write_count: int) -> None:
        import faiss  # imported lazily, since small catalogs never need it

        faiss.omp_set_num_threads(1)
        components = self._flat_index.vectors.array.shape[1]
        list_count = int(np.sqrt(item_count))
        description = f"IVF{list_count},SQ8"
        faiss_index: Any = faiss.index_factory(components, description, faiss.METRIC_INNER_PRODUCT)
        faiss_index.cp.niter = 6
        faiss_index.nprobe = max(8, int(list_count * _PROBED_LIST_FRACTION))
        sample_count = list_count * _TRAINING_SAMPLES_PER_LIST
        sampled_items = np.random.default_rng(0).integers(item_count, size=sample_count)
        faiss_index.train(self._get_unit_vectors(sampled_items))
        for start in range(0, item_count, _IVF_BUILD_CHUNK_SIZE):
            stop = min(start + _IVF_BUILD_CHUNK_SIZE, item_count)
            faiss_index.add(self._get_unit_vectors(np.arange(start, stop)))
        self._built_index = _BuiltIndex(faiss_index, item_count, write_count)

    def _get_unit_vectors(self, item_indices: Array) -> Array:
        vectors = self._flat_index.vectors.array[item_indices]
        return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9))
