"""`warmfm.metrics` beside the LightFM library's, on one model with the same parameters in both."""

import argparse
import itertools
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from lightfm import LightFM, evaluation
from warmfm import HybridModel, metrics

from tests.benchmarks import matrices
from tests.benchmarks.training import time_call

METRICS = ("precision_at_k", "auc_score")


def build_equivalent_models(train, features):
    lightfm_model = LightFM(no_components=64, loss="warp", random_state=0)
    lightfm_model.fit(train, item_features=features, epochs=3)
    warmfm_model = HybridModel(no_components=64)
    for table, (biases, vectors) in (
        (warmfm_model.users, lightfm_model.get_user_representations()),
        (warmfm_model.items, lightfm_model.get_item_representations()),
    ):
        values = np.column_stack([vectors, biases])
        table.grow(len(values))
        table.write(range(len(values)), values, np.ones_like(values))
    metrics.auc_score(warmfm_model, train, item_features=features)  # compiles, or loads the cache
    return lightfm_model, warmfm_model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, help="events.csv.gz and items.jsonl.gz")
    directory = parser.parse_args().directory
    data = matrices.read_dataset(directory) if directory else matrices.generate_dataset()
    print("{:,} users, {:,} items, 64 components\n".format(*data.test.shape))
    print("| Metric | Features | Threads | LightFM, s | warmfm, s | Times faster ", end="")
    print("| LightFM's mean | warmfm's mean |\n" + "|---" * 8 + "|")
    ratios = []
    for name, features in {"ids": None, "ids, tags": data.ids_and_tags}.items():
        models = build_equivalent_models(data.train, features)
        for metric, thread_count in itertools.product(METRICS, (1, 2)):
            arguments = {"item_features": features, "num_threads": thread_count}
            (lightfm_seconds, lightfm_values), (warmfm_seconds, warmfm_values) = (
                time_call(
                    partial(getattr(module, metric), model, data.test, data.train, **arguments)
                )
                for module, model in zip((evaluation, metrics), models, strict=True)
            )
            ratios.append(lightfm_seconds / warmfm_seconds)
            cells = [metric, name, thread_count, f"{lightfm_seconds:.3f}", f"{warmfm_seconds:.3f}"]
            cells += [f"{ratios[-1]:.0f}", f"{lightfm_values.mean():.5f}"]
            print(
                "|", *(f"{cell} |" for cell in cells), f"{warmfm_values.mean():.5f} |", flush=True
            )
    print(f"\nGeometric mean: {geometric_mean(ratios):.0f} times as fast as LightFM.")


if __name__ == "__main__":
    main()
