"""The whole `fit` call beside the LightFM library's, with equal settings and threads."""

import argparse
import itertools
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean, median

from lightfm import LightFM
from warmfm import HybridModel
from warmfm.metrics import auc_score, ndcg_at_k

from tests.benchmarks import matrices

LOSSES = ("logistic", "bpr", "warp", "warp-kos")
SETTINGS = {"no_components": 64, "learning_rate": 0.05, "max_sampled": 10, "random_state": 0}


def time_call(call):
    """Repeat `call` for at least 0.5 s, and return the median seconds and the last result."""
    seconds = []
    while sum(seconds) < 0.5:
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    return median(seconds), result


def fit_model(model_class, loss, train, arguments):
    return model_class(loss=loss, **SETTINGS).fit(train, **arguments)


def compare_with_lightfm(data, loss, features, thread_count, epochs):
    """Return seconds, AUC and NDCG@10, each as a [LightFM, warmfm] pair."""
    train = matrices.add_negatives(data.train) if loss == "logistic" else data.train
    arguments = {"item_features": features, "num_threads": thread_count, "epochs": epochs}
    HybridModel(loss=loss, **SETTINGS).fit(train, epochs=1)  # compiles, or loads the cache
    fits = [
        time_call(partial(fit_model, model_class, loss, train, arguments))
        for model_class in (LightFM, HybridModel)
    ]
    accuracies = [
        [metric(model, data.test, data.train, item_features=features).mean() for _, model in fits]
        for metric in (auc_score, ndcg_at_k)
    ]
    return [[seconds for seconds, _ in fits], *accuracies]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, help="events.csv.gz and items.jsonl.gz")
    directory = parser.parse_args().directory
    data = matrices.read_dataset(directory) if directory else matrices.generate_dataset()
    users, items = data.train.shape
    print(f"{data.train.nnz:,} interactions, {users:,} users, {items:,} items; {SETTINGS}\n")
    print("| Loss | Features | Threads | Epochs | LightFM, s | warmfm, s | Times faster ", end="")
    print("| LightFM AUC | warmfm AUC | LightFM NDCG@10 | warmfm NDCG@10 |\n" + "|---" * 11 + "|")
    features = {"ids": None, "ids, tags": data.ids_and_tags}
    results = []
    for loss, name, thread_count, epochs in itertools.product(LOSSES, features, (1, 2), (3, 30)):
        seconds, auc, ndcg = compare_with_lightfm(data, loss, features[name], thread_count, epochs)
        results.append((seconds[0] / seconds[1], *auc, *ndcg))
        cells = [loss, name, thread_count, epochs, *(f"{entry:.3f}" for entry in seconds)]
        cells += [f"{results[-1][0]:.1f}", *(f"{entry:.4f}" for entry in (*auc, *ndcg))]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    speedups, *accuracies = zip(*results, strict=True)
    means = " | ".join(f"{mean(entry):.4f}" for entry in accuracies)
    print(
        f"| mean (geometric for speed) | | | | | | **{geometric_mean(speedups):.1f}** | {means} |"
    )


if __name__ == "__main__":
    main()
