"""A feature's nearest neighbors, by a chunked exhaustive scan.

`FeatureSimilarityIndex` returns the same result faster, but building it blocks requests, and
maintaining it slows every later write.
"""

import numpy as np

from warmfm.dashboard.throttling import iterate_chunks
from warmfm.dataset.tokenizer import WORD_FIELD
from warmfm.features.metadata import ITEMS
from warmfm.recommender.pipeline import Entries, Recommender
from warmfm.recommender.similar_entities import (
    compute_feature_adjustments,
    find_feature_token,
    format_top_k,
)

_TOKEN_CHUNK_SIZE = 4_096


async def find_feature_neighbors(
    recommender: Recommender, feature: str, k: int
) -> tuple[int, Entries]:
    """Return the token of the item `feature`, and the `k` features nearest to it, without words."""
    encoder = recommender.get_encoder(ITEMS)
    vocabulary = encoder.entities.tokens
    item_counts = encoder.count_features(encoder.entities.token_counts.array)
    query_token = find_feature_token(encoder, item_counts, feature)
    query_row = encoder.token_mapping.parameter_rows[query_token]
    if query_row < 0:
        return query_token, []
    query_vector = recommender.get_parameters(ITEMS, query_row)[:-1].copy()
    word_prefix = f"{WORD_FIELD}:"
    candidate_chunks = []
    score_chunks = []
    async for tokens in iterate_chunks(len(item_counts), _TOKEN_CHUNK_SIZE):
        parameter_rows = encoder.token_mapping.parameter_rows[tokens]
        score_adjustments = compute_feature_adjustments(parameter_rows, item_counts[tokens])
        is_candidate = (score_adjustments > -np.inf) & (tokens != query_token)
        is_candidate[is_candidate] = [
            not name.startswith(word_prefix) for name in vocabulary.get_names(tokens[is_candidate])
        ]
        vectors = recommender.get_parameters(ITEMS, parameter_rows[is_candidate])[:, :-1]
        norms = np.linalg.norm(vectors, axis=1) * np.linalg.norm(query_vector) + 1e-9
        candidate_chunks.append(tokens[is_candidate])
        score_chunks.append(vectors @ query_vector / norms + score_adjustments[is_candidate])
    candidates = np.concatenate(candidate_chunks)
    return query_token, format_top_k(vocabulary, candidates, np.concatenate(score_chunks), k)
