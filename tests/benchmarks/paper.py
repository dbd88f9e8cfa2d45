"""The LightFM manual's example and the LightFM paper's experiment (Kula, 2015).

DIRECTORY must hold `crossvalidated/original/stackexchange_crossvalidated.npz`, as published for
the LightFM library, and `movielens/original/{ratings,movies,tags}.csv.gz` from ml-latest-small.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from warmfm import HybridModel
from warmfm.metrics import auc_score

from tests.benchmarks.matrices import (
    add_negatives,
    build_binary_matrix,
    build_tag_matrix,
    select_entries,
)

SEEDS = range(5)
EARLY_STOPPING_EPOCHS = 3
MAX_EPOCHS = 100


def load_crossvalidated(directory):
    """Return the user-question matrix, with timestamps as values, and the questions' tags."""
    arrays = np.load(directory / "crossvalidated/original/stackexchange_crossvalidated.npz")

    def load_matrix(name):
        entries = arrays[f"{name}_data"], (arrays[f"{name}_row"], arrays[f"{name}_col"])
        return sparse.coo_matrix(entries, arrays[f"{name}_shape"].ravel())

    return load_matrix("interactions"), load_matrix("features").tocsr()


def load_movielens(directory):
    """Return ratings of 4 and above as 1 and others as -1, and each movie's genres and tags."""
    ratings, movies, tags = (
        pd.read_csv(directory / f"movielens/original/{name}.csv.gz")
        for name in ("ratings", "movies", "tags")
    )
    tags_by_movie = tags.tag.str.lower().groupby(tags.movieId).agg(set)
    movie_tags = [
        set(movie.genres.split("|")) | tags_by_movie.get(movie.movieId, set())
        for movie in movies.itertuples()
    ]
    rows, user_ids = pd.factorize(ratings.userId)
    columns = pd.Index(movies.movieId).get_indexer(ratings.movieId)
    labels = np.where(ratings.rating >= 4, 1, -1)
    pairs = sparse.coo_matrix((labels, (rows, columns)), (len(user_ids), len(movies)))
    return pairs, build_tag_matrix(movie_tags)


def run_manual_example(interactions, tags, seed):
    """The last tenth by time is held out, and users with over one training answer are kept."""
    train_mask = interactions.data < np.sort(interactions.data)[int(0.9 * interactions.nnz)]
    positives = build_binary_matrix(interactions.row, interactions.col, interactions.shape)
    active = np.bincount(interactions.row[train_mask], minlength=interactions.shape[0]) > 1
    train, test = (
        select_entries(positives, selector).tocsr()[active]
        for selector in (train_mask, ~train_mask)
    )
    model = HybridModel(no_components=30, loss="warp", random_state=seed)
    model.fit(train, item_features=tags, epochs=3)
    return auc_score(model, test, train, item_features=tags, check_intersections=False).mean()


def split_warm(pairs, rng, test_fraction):
    """Hold out `test_fraction` of the pairs, keeping at least one per user and per item."""
    order = rng.permutation(pairs.nnz)
    eligible_mask = np.ones(pairs.nnz, bool)
    for entity_indices in pairs.row, pairs.col:
        eligible_mask[order[np.unique(entity_indices[order], return_index=True)[1]]] = False
    test_mask = np.zeros(pairs.nnz, bool)
    test_count = int(test_fraction * pairs.nnz)
    test_mask[rng.permutation(np.flatnonzero(eligible_mask))[:test_count]] = True
    return select_entries(pairs, ~test_mask), select_entries(pairs, test_mask)


def split_cold_items(pairs, rng, test_fraction):
    """Hold out every pair of `test_fraction` of the items."""
    test_mask = (rng.random(pairs.shape[1]) < test_fraction)[pairs.col]
    return select_entries(pairs, ~test_mask), select_entries(pairs, test_mask)


def compute_labeled_auc(model, pairs, features):
    """Return the mean AUC of a user's positive pairs over their negative ones, given both."""
    scores = model.predict(pairs.row, pairs.col, features)
    table = pd.DataFrame({"user": pairs.row, "is_positive": pairs.data > 0, "score": scores})
    table["positive_rank"] = table.groupby("user").score.rank() * table.is_positive
    by_user = table.groupby("user")
    positive_counts = by_user.is_positive.sum()
    pair_counts = positive_counts * (by_user.size() - positive_counts)
    win_counts = by_user.positive_rank.sum() - positive_counts * (positive_counts + 1) / 2
    return (win_counts / pair_counts)[pair_counts > 0].mean()


def run_experiment(pairs, features, split, seed):
    """Return the test AUC at the best epoch on a 10% validation set, made by the same `split`."""
    rng = np.random.default_rng(seed)
    train_and_validation, test = split(pairs, rng, 0.2)
    train, validation = split(train_and_validation, rng, 0.1)
    model = HybridModel(no_components=64, loss="logistic", learning_rate=0.05, random_state=seed)
    curve = []
    while len(curve) < MAX_EPOCHS and (
        not curve or np.argmax(curve) >= len(curve) - EARLY_STOPPING_EPOCHS
    ):
        model.fit_partial(train, item_features=features)
        curve.append(compute_labeled_auc(model, validation, features))
    model.fit(train_and_validation, item_features=features, epochs=int(np.argmax(curve)) + 1)
    return compute_labeled_auc(model, test, features)


def format_mean_and_std(values):
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1):.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    interactions, tags = load_crossvalidated(directory)
    print(f"Mean and standard deviation over {len(SEEDS)} seeds.\n")
    manual_aucs = [run_manual_example(interactions, tags, seed) for seed in SEEDS]
    print(f"The manual's example: AUC {format_mean_and_std(manual_aucs)}\n")
    datasets = (add_negatives(interactions, 3), tags), load_movielens(directory)
    print("| | CrossValidated warm | cold | MovieLens warm | cold |\n|---|---|---|---|---|")
    for name, block_indices in {"ids only": [0], "tags": [1], "tags and ids": [0, 1]}.items():
        cells = []
        for pairs, tags in datasets:
            blocks = sparse.identity(tags.shape[0]), tags
            features = sparse.hstack([blocks[index] for index in block_indices], format="csr")
            for split in split_warm, split_cold_items:
                aucs = [run_experiment(pairs, features, split, seed) for seed in SEEDS]
                cells.append(format_mean_and_std(aucs))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
