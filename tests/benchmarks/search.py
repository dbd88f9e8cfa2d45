"""The flat index against faiss's exact index, and the IVF index against the flat. One thread.

    python -m tests.benchmarks.search [items for the approximate index]

This times the search alone, on generated vectors: 20,000 clusters that overlap, in 64 dimensions
of falling variance.
"""

import sys
import time

import faiss
import numpy as np
from warmfm.dataset.catalog import ItemCatalog
from warmfm.retrieval.vector_index import IvfIndex, QuantizedFlatIndex

from tests.benchmarks.synthetic_data import print_table

COMPONENTS = 64
QUERY_COUNT = 100
CHUNK_SIZE = 250_000


def build_flat_index(size):
    rng = np.random.default_rng(0)
    flat_index = QuantizedFlatIndex(COMPONENTS)
    dimension_scales = (np.arange(1, COMPONENTS + 1) ** -0.3).astype(np.float32)
    parent_centers = rng.standard_normal((200, COMPONENTS), np.float32)
    center_offsets = rng.standard_normal((20_000, COMPONENTS), np.float32)
    centers = parent_centers[np.arange(20_000) % 200] + center_offsets
    flat_index.grow(size)
    for start in range(0, size, CHUNK_SIZE):
        item_indices = np.arange(start, min(start + CHUNK_SIZE, size), dtype=np.int32)
        noise = rng.standard_normal((len(item_indices), COMPONENTS), np.float32)
        clusters = rng.integers(len(centers), size=len(item_indices))
        vectors = (centers[clusters] + 0.7 * noise) * dimension_scales
        unit_vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        flat_index.write_vectors(item_indices, unit_vectors)
    flat_index.availability_mask.array[:size] = 0
    return flat_index, flat_index.vectors.array[rng.integers(size, size=QUERY_COUNT)]


def make_top_ten_search(flat_index, find_nearest):
    def search_top_ten(query):
        candidates = find_nearest(query, flat_index.availability_mask.array, 10)
        return candidates[np.argsort(-flat_index.compute_cosines(query, candidates))[:10]]

    return search_top_ten


def compare_searches(name, search_function, baseline_function, queries):
    seconds = np.zeros(2)
    overlap_count = 0
    search_function(queries[0])
    for half in np.split(queries, 2):
        results = []
        for search_index, search in enumerate((search_function, baseline_function)):
            start_time = time.perf_counter()
            results.append([set(search(query)) for query in half])
            seconds[search_index] += time.perf_counter() - start_time
        overlap_count += sum(len(a & b) for a, b in zip(*results, strict=True))
    milliseconds = [f"{1000 * total / QUERY_COUNT:.2f}" for total in seconds]
    recall = overlap_count / QUERY_COUNT / 10
    return [name, *milliseconds, f"{seconds[1] / seconds[0]:.1f}", f"{recall:.3f}"]


def benchmark_flat_index(size=1_000_000):
    flat_index, queries = build_flat_index(size)
    faiss_index = faiss.IndexFlatIP(COMPONENTS)
    faiss_index.add(flat_index.vectors.array[:size])
    name = f"Scan of {size:,} against faiss `IndexFlatIP`"
    return compare_searches(
        name,
        make_top_ten_search(flat_index, flat_index.find_nearest),
        lambda query: faiss_index.search(query[None], 10)[1][0],
        queries,
    )


def benchmark_ivf_index(size):
    flat_index, queries = build_flat_index(size)
    catalog = ItemCatalog()
    catalog.add_ids(list(map(str, range(size))))
    index = IvfIndex(flat_index, catalog)
    start_time = time.perf_counter()
    index.find_nearest(queries[0], flat_index.availability_mask.array, 10)
    index.build_thread.join()
    name = f"Index of {size:,} (built in {time.perf_counter() - start_time:.0f} s) against the scan"
    return compare_searches(
        name,
        make_top_ten_search(flat_index, index.find_nearest),
        make_top_ten_search(flat_index, flat_index.find_nearest),
        queries,
    )


if __name__ == "__main__":
    faiss.omp_set_num_threads(1)
    rows = [
        benchmark_flat_index(),
        benchmark_ivf_index(int(sys.argv[1]) if sys.argv[1:] else 8_000_000),
    ]
    print_table(["Top 10", "ms", "The other's ms", "Times faster", "Recall@10"], rows)
