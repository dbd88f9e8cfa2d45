"""The hybrid model alone in a replay: frozen, retrained at intervals, and updated incrementally.

    python -m tests.benchmarks.steps DIRECTORY...

A directory holds `items.jsonl.gz`, and `events.csv.gz` in time order. The last tenth of the events
is predicted and then appended in 200 steps. The metric is the hit rate at 10.
"""

import csv
import gzip
import json
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
from warmfm.schemas.hyperparameters import Hyperparameters
from warmfm.training.factorization import fit_model
from warmfm.training.incremental import IncrementalLearner
from warmfm.training.training_data import TrainingDataBuilder

from tests.in_memory_service import InMemoryService

HYPERPARAMETERS = Hyperparameters().with_defaults()
STEP_COUNT = 200
RETRAIN_COUNT = 10
TOP_K = 10
LONG_RUN_STEP_COUNT = 2_000  # steps from half of the log to the start of the replay


class Replay:
    def __init__(self, full_dataset, start):
        self.events = full_dataset.interactions.events
        self.dataset = full_dataset.with_events(self.events[:start])
        self.retrain()

    def retrain(self):
        data_builder = TrainingDataBuilder(self.dataset, Hyperparameters(), is_time_ordered=True)
        model_view = data_builder.model_view
        update = {"hyperparameters": HYPERPARAMETERS}
        model_view.metadata = model_view.metadata.model_copy(update=update)
        model = fit_model(data_builder.training_data, HYPERPARAMETERS, 1, lambda _: None)
        self.learner = IncrementalLearner(model_view, model)

    def append_events(self, start, stop, learn):
        self.learner.model_view.apply_changes(self.dataset.append_events(self.events[start:stop]))
        if learn:
            self.learner.train_step(start, stop, seed=int(stop))

    def count_hits(self, start, stop):
        past_events = self.events[:start]
        test_events = self.events[start:stop]
        users, rows = np.unique(test_events["user"], return_inverse=True)
        warm_items = np.flatnonzero(np.bincount(past_events["item"]))
        scores = np.full((len(users), len(self.dataset.items)), -np.inf, np.float32)
        scores[:, warm_items] = self._compute_scores(users, warm_items)
        seen = past_events[np.isin(past_events["user"], users)]
        scores[np.searchsorted(users, seen["user"]), seen["item"]] = -np.inf
        score_thresholds = np.partition(scores, -TOP_K)[:, -TOP_K]
        return int((scores[rows, test_events["item"]] >= score_thresholds[rows]).sum())

    def _compute_scores(self, users, items):
        model = self.learner.model
        user_encoder, item_encoder = self.learner.model_view.encoders
        user_features = user_encoder.build_entity_features(users).build_matrix(0)
        feature_weight = HYPERPARAMETERS.feature_weight
        item_features = item_encoder.build_entity_features(items).build_matrix(feature_weight)
        _, user_vectors = model.get_user_representations(user_features)
        item_biases, item_vectors = model.get_item_representations(item_features)
        return user_vectors @ item_vectors.T + item_biases


def measure_hit_rate(full_dataset, learn=False, retrain_count=1, long_run=False):
    event_count = len(full_dataset.interactions.events)
    hits = 0
    step_boundaries = np.linspace(event_count * 0.9, event_count, STEP_COUNT + 1).astype(int)
    warmup_boundaries = step_boundaries[:1]
    if long_run:
        boundary_count = LONG_RUN_STEP_COUNT + 1
        warmup_boundaries = np.linspace(
            event_count / 2, step_boundaries[0], boundary_count, dtype=int
        )
    replay = Replay(full_dataset, warmup_boundaries[0])
    for start, stop in pairwise(warmup_boundaries):
        replay.append_events(start, stop, learn)
    for step, (start, stop) in enumerate(pairwise(step_boundaries)):
        if step and step % (STEP_COUNT // retrain_count) == 0:
            replay.retrain()
        hits += replay.count_hits(start, stop)
        replay.append_events(start, stop, learn)
    return hits / (step_boundaries[-1] - step_boundaries[0])


def read_dataset(directory):
    with gzip.open(directory / "items.jsonl.gz", "rt", encoding="utf-8") as lines:
        items = [json.loads(line) for line in lines]
    with gzip.open(directory / "events.csv.gz", "rt", encoding="utf-8") as lines:
        events = [row | {"timestamp": float(row["timestamp"])} for row in csv.DictReader(lines)]
    service = InMemoryService(train=False)
    service.add_batch(items, events, learn=False)
    return service.dataset


def main():
    print("| Dataset | Retrained | Frozen | Steps | Steps after a long run |")
    print("|---|---|---|---|---|")
    for directory in map(Path, sys.argv[1:]):
        full_dataset = read_dataset(directory)
        retrained = measure_hit_rate(full_dataset, retrain_count=RETRAIN_COUNT)
        variants = {}, {"learn": True}, {"learn": True, "long_run": True}
        ratios = " | ".join(
            f"{measure_hit_rate(full_dataset, **variant) / retrained:.2f}x" for variant in variants
        )
        print(f"| {directory.name} | {retrained:.4f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
