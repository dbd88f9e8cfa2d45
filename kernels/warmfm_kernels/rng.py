"""Counter-based random numbers: a function of a seed and a counter, so kernels keep no state."""

import math
from typing import Any

import numpy as np

from warmfm_kernels.jit import Array, inline, kernel


@inline
def generate_random_bits(seed: int, counter: int) -> Any:
    """Return the 64 bits at `counter` in the SplitMix64 stream that starts from `seed`."""
    bits = np.uint64(seed) + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline
def sample_integer(bound: int, seed: int, counter: int) -> Any:
    """Return a uniform integer in [0, bound), for bound < 2**32."""
    high_bits = generate_random_bits(seed, counter) >> np.uint64(32)
    return (high_bits * np.uint64(bound)) >> np.uint64(32)


@kernel(allocates=False)
def shuffle_examples(examples: Array, seed: int) -> None:
    """Shuffle the rows of `examples`, int32 [n, 3], in place (Fisher-Yates)."""
    for row in range(len(examples)):
        other_row = sample_integer(row + 1, seed, row)
        for column in range(3):
            swapped_value = examples[row, column]
            examples[row, column] = examples[other_row, column]
            examples[other_row, column] = swapped_value


@kernel(allocates=False)
def sample_negatives(pool: Array, seed: int, samples: Array) -> None:
    """Fill `samples` by cycling through `pool`, each cycle with a new random start and stride.

    Both are int32 arrays. Every entry of the pool is sampled about equally often. With independent
    samples, the variance of an item's sample count would add noise to its score.
    """
    pool_size = len(pool)
    sample_index = 0
    counter = 0
    while sample_index < len(samples):
        pool_index = np.int64(sample_integer(pool_size, seed, counter))
        stride = np.int64(sample_integer(pool_size, seed, counter + 1))
        counter += 2
        if math.gcd(stride, pool_size) == 1:
            for _ in range(min(pool_size, len(samples) - sample_index)):
                samples[np.uint64(sample_index)] = pool[np.uint64(pool_index)]
                pool_index = pool_index + stride - pool_size * (pool_index + stride >= pool_size)
                sample_index = sample_index + 1
