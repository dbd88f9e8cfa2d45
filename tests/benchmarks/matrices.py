"""Interactions and tags as sparse matrices: generated from latent factors, or read from files."""

import csv
import gzip
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse


class MatrixDataset(NamedTuple):
    train: sparse.coo_matrix
    test: sparse.coo_matrix
    tags: sparse.csr_matrix

    @property
    def ids_and_tags(self):
        """Each item's id at weight 1, and its tags at a total weight of 1."""
        row_normalizer = sparse.diags(1 / np.maximum(self.tags.getnnz(axis=1), 1))
        ids = sparse.identity(self.tags.shape[0])
        return sparse.hstack([ids, row_normalizer @ self.tags], format="csr", dtype=np.float32)


def generate_dataset(users=2_500, items=5_000, positives_per_user=25, tags=400, seed=0):
    """Generate long-tailed interactions and tags from the same latent item factors."""
    rng = np.random.default_rng(seed)
    item_factors = rng.normal(size=(items, 8))
    popularity = rng.normal(size=items)
    raw_counts = rng.lognormal(np.log(positives_per_user) - 0.32, 0.8, users)
    counts = np.clip(raw_counts, 3, items // 3).astype(int)
    user_factors = 0.7 * rng.normal(size=(users, 8))
    positives = _sample_columns(user_factors @ item_factors.T + popularity, counts, rng)
    tag_logits = 0.7 * item_factors @ rng.normal(size=(8, tags)) + rng.normal(size=tags)
    item_tags = _sample_columns(tag_logits, rng.integers(2, 9, items), rng)
    return split_train_test(positives, item_tags.tocsr(), seed)


def _sample_columns(logits, counts, rng):
    """Sample `counts[row]` distinct columns for each row from softmax(`logits[row]`)."""
    perturbed_logits = -(logits + rng.gumbel(size=logits.shape))
    columns = [np.argpartition(row, n)[:n] for row, n in zip(perturbed_logits, counts, strict=True)]
    rows = np.repeat(np.arange(len(counts)), counts)
    return build_binary_matrix(rows, np.concatenate(columns), logits.shape)


def read_dataset(directory: Path):
    """Read `events.csv.gz`, with user_id and item_id, and the records in `items.jsonl.gz`."""
    with gzip.open(directory / "items.jsonl.gz", "rt", encoding="utf-8") as lines:
        items = [json.loads(line) for line in lines]
    column = {item["id"]: number for number, item in enumerate(items)}
    with gzip.open(directory / "events.csv.gz", "rt", encoding="utf-8") as lines:
        events = [(row["user_id"], column[row["item_id"]]) for row in csv.DictReader(lines)]
    users, rows = np.unique([user for user, _ in events], return_inverse=True)
    positives = build_binary_matrix(rows, [item for _, item in events], (len(users), len(items)))
    return split_train_test(positives, build_tag_matrix([_extract_tags(item) for item in items]))


def _extract_tags(item):
    """Return the values of the item's list features, or its title's words if it has none."""
    lists = [tags for tags in item.get("features", {}).values() if isinstance(tags, list)]
    return {tag for tags in lists for tag in tags} or set(item.get("title", "").lower().split())


def build_tag_matrix(tags_of_items):
    names, columns = np.unique([t for tags in tags_of_items for t in tags], return_inverse=True)
    rows = np.repeat(np.arange(len(tags_of_items)), [len(tags) for tags in tags_of_items])
    return build_binary_matrix(rows, columns, (len(tags_of_items), len(names))).tocsr()


def split_train_test(positives, tags, seed=0):
    test_mask = np.random.default_rng(seed).random(positives.nnz) < 0.2
    return MatrixDataset(
        select_entries(positives, ~test_mask), select_entries(positives, test_mask), tags
    )


def select_entries(matrix, mask):
    entries = matrix.data[mask], (matrix.row[mask], matrix.col[mask])
    return sparse.coo_matrix(entries, matrix.shape)


def build_binary_matrix(rows, columns, shape):
    return sparse.coo_matrix((np.ones(len(rows), np.float32), (rows, columns)), shape)


def add_negatives(interactions, negatives_per_positive=1, seed=0):
    """Add up to `negatives_per_positive` entries of -1 per positive, at random items."""
    rows = np.repeat(interactions.row, negatives_per_positive)
    columns = np.random.default_rng(seed).integers(interactions.shape[1], size=len(rows))
    sampled = build_binary_matrix(rows, columns, interactions.shape).tocsr().sign()
    positives = interactions.tocsr().sign()
    return (positives - (sampled - sampled.multiply(positives))).tocoo()
