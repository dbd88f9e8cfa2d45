"""Related tags, items by tag and suggested tags, over HTTP and with default settings.

    python -m tests.benchmarks.tags DIRECTORY FIELD TAG...

DIRECTORY holds `items.jsonl.gz` and `events.csv.gz`. Before training, one tag is held out from each
of 1,000 items that have several.
"""

import gzip
import json
import random
import sys
from collections import Counter
from pathlib import Path
from statistics import mean

from tests.benchmarks.synthetic_data import print_table
from tests.service import Service

HOLDOUT_ITEM_COUNT = 1_000
TOP_TAG_COUNT = 5
TOP_ITEM_COUNT = 50


def hold_out_tags(tags):
    rng = random.Random(0)
    sampled_items = rng.sample([item for item in tags if len(tags[item]) > 1], HOLDOUT_ITEM_COUNT)
    return {item: tags[item].pop(rng.randrange(len(tags[item]))) for item in sampled_items}


def get_feature_values(features):
    return [feature["id"].partition(":")[2] for feature in features]


def describe_tag_neighbors(client, tags, field, tag):
    similar_tags = get_feature_values(client.similar_features(f"{field}:{tag}", field=field, n=6))
    items = client.feature_items(f"{field}:{tag}", n=TOP_ITEM_COUNT)
    tagged_count = sum(tag in tags[item["id"]] for item in items)
    return [f"`{tag}`", ", ".join(similar_tags), tagged_count]


def measure_tag_recall(client, tags, field, holdout):
    tag_counts = Counter(tag for item_tags in tags.values() for tag in item_tags)
    frequent_tags = [tag for tag, _ in tag_counts.most_common(50)]

    def suggest_tags(item):
        return get_feature_values(client.suggest_features(item, field, n=TOP_TAG_COUNT))

    def get_frequent_tags(item):
        return [tag for tag in frequent_tags if tag not in tags[item]]

    methods = {"Suggestions": suggest_tags, "The most frequent tags": get_frequent_tags}
    recalls = {
        name: mean(tag in predict(item)[:TOP_TAG_COUNT] for item, tag in holdout.items())
        for name, predict in methods.items()
    }
    return [[name, f"{recall:.1%}"] for name, recall in recalls.items()]


def main(directory, field, *query_tags):
    with gzip.open(Path(directory, "items.jsonl.gz"), "rt") as lines:
        items = list(map(json.loads, lines))
    tags = {item["id"]: item["features"].get(field, []) for item in items}
    holdout = hold_out_tags(tags)
    with Service() as service:
        service.client.patch_settings({"retrain": {"automatic": False}})
        service.client.add_items(items)
        service.run_command("import", "interactions", Path(directory, "events.csv.gz"))
        service.retrain()
        rows = [describe_tag_neighbors(service.client, tags, field, tag) for tag in query_tags]
        header = ["Tag", "Nearest tags", f"Of its first {TOP_ITEM_COUNT} items, those that have it"]
        print_table(header, rows)
        header = ["Method", f"Hidden tag among the first {TOP_TAG_COUNT}"]
        print_table(header, measure_tag_recall(service.client, tags, field, holdout))


if __name__ == "__main__":
    main(*sys.argv[1:])
