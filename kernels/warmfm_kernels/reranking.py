"""Maximal marginal relevance (MMR) re-ranking."""

import numpy as np

from warmfm_kernels.jit import Array, kernel


@kernel
def rerank_mmr(scores: Array, unit_vectors: Array, diversity: float, k: int) -> Array:
    """Select `k` indices by maximal marginal relevance (MMR).

    `scores` ([n]) is in descending order, and `unit_vectors` is float32 [n, components]. Each step
    selects the highest (1 - diversity) * score - diversity * largest cosine to an earlier
    selection, with the scores rescaled to [0, 1].
    """
    selected = np.zeros(min(k, len(scores)), np.int64)
    max_cosines = np.zeros(len(scores), np.float32)
    if not len(selected):
        return selected
    relevance = (1.001 - diversity) * (scores - scores[-1]) / (scores[0] - scores[-1] + 1e-9)
    for rank in range(len(selected)):
        best_index = selected[rank] = np.argmax(relevance - diversity * max_cosines)
        relevance[best_index] = -np.inf
        for other in range(len(scores)):
            cosine = np.float32(0)
            for column in range(unit_vectors.shape[1]):
                cosine += unit_vectors[best_index, column] * unit_vectors[other, column]
            max_cosines[other] = max(max_cosines[other], cosine)
    return selected
