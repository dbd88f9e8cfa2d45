"""Converts public datasets, as their publishers distribute them, for `tests.benchmarks.accuracy`.

    python -m tests.benchmarks.public_datasets NAME OUTPUT_DIRECTORY FILE...

NAME and its FILEs, which may be gzipped:

    beauty          reviews_Beauty_5.json meta_Beauty.json (Amazon reviews, 2014)
    citeulike       users.dat item-tag.dat tags.dat (citeulike-a)
    crossvalidated  stackexchange_crossvalidated.npz (LightFM's datasets)
    diginetica      train-item-views.csv (CIKM Cup 2016)
    gowalla         train.txt test.txt (LightGCN's split)
    ml1m            ratings.dat (MovieLens 1M)
    movielens       ratings.csv movies.csv (ml-latest-small)
    retail          Online Retail.xlsx (UCI), or its sheet as CSV

The output is items.jsonl.gz and events.csv.gz, which `warmfm import` also reads, and the test set
of a dataset that has a published one.
"""

import ast
import csv
import gzip
import html
import json
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
from python_calamine import CalamineWorkbook

MIN_ITEM_COUNT = 5  # interactions, as in the published comparisons
FIRST_GENERATED_TIME = 1_700_000_000
SECONDS_PER_YEAR = 365 * 86_400


class ConvertedDataset(NamedTuple):
    """Records as the API takes them. A test case is a session's `history` and its `target`."""

    items: Sequence[dict]
    events: Sequence[dict]
    test_events: Sequence[dict] = ()
    test_cases: Sequence[dict] = ()


def open_text(path):
    return (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8")


def read_lines(path):
    with open_text(path) as lines:
        yield from filter(None, map(str.strip, lines))


def read_csv_rows(path, delimiter=","):
    """Return the rows after the header."""
    return list(csv.reader(read_lines(path), delimiter=delimiter))[1:]


def build_events(rows):
    """Return rows of a user id, an item id and a timestamp as events, in a stable time order."""
    rows = sorted(rows, key=lambda row: row[2])
    return [{"user_id": user, "item_id": item, "timestamp": time} for user, item, time in rows]


def build_id_records(events):
    return [{"id": item_id} for item_id in sorted({event["item_id"] for event in events})]


def select_used_items(items, events):
    used_ids = {event["item_id"] for event in events}
    return [item for item in items if item["id"] in used_ids]


def randomize_timestamps(events):
    """Return `events` at random times that keep each user's order and carry nothing else.

    Published sequence models see no dates, so trends must not help in a comparison with them.
    """
    items_by_user = defaultdict(list)
    for event in events:
        items_by_user[event["user_id"]].append(event["item_id"])
    rng = np.random.default_rng(0)
    rows = []
    for user, items in items_by_user.items():
        times = np.sort(rng.choice(SECONDS_PER_YEAR, len(items), replace=False)).tolist()
        rows += [(user, i, FIRST_GENERATED_TIME + t) for i, t in zip(items, times, strict=True)]
    return build_events(rows)


def convert_ml1m(ratings_path):
    """Every rating is a positive, whatever its value."""
    rows = [line.split("::") for line in read_lines(ratings_path)]
    counts = Counter(item for _, item, _, _ in rows)
    events = build_events(
        (user, item, int(time)) for user, item, _, time in rows if counts[item] >= MIN_ITEM_COUNT
    )
    return ConvertedDataset(build_id_records(events), randomize_timestamps(events))


def convert_movielens(ratings_path, movies_path):
    rows = read_csv_rows(ratings_path)
    events = build_events(
        (user, item, int(time)) for user, item, rating, time in rows if float(rating) >= 4
    )
    items = [
        {"id": item, "title": title, "features": {"genre": genres.split("|")}}
        for item, title, genres in read_csv_rows(movies_path)
    ]
    return ConvertedDataset(select_used_items(items, events), events)


def convert_beauty(reviews_path, metadata_path):
    reviews = map(json.loads, read_lines(reviews_path))
    events = build_events((r["reviewerID"], r["asin"], r["unixReviewTime"]) for r in reviews)
    items = {item["id"]: item for item in build_id_records(events)}
    for product in map(ast.literal_eval, read_lines(metadata_path)):  # Python literals, not JSON
        if item := items.get(product["asin"]):
            for name in "title", "description":
                item[name] = html.unescape(product.get(name, ""))
            item["features"] = {
                name: product[name] for name in ("brand", "price") if name in product
            }
            item["features"]["category"] = product.get("categories", [[]])[0]
    return ConvertedDataset(list(items.values()), randomize_timestamps(events))


def convert_diginetica(views_path):
    """The split of Wu et al. (SR-GNN, 2019): the sessions of the last week are the test set."""
    clicks = defaultdict(list)
    dates = {}
    for session, _, item, milliseconds, day in read_csv_rows(views_path, ";"):
        clicks[session].append((int(milliseconds), item))
        dates[session] = date.fromisoformat(day)
    sessions = {
        session: [item for _, item in sorted(clicks[session], key=lambda click: click[0])]
        for session in sorted(clicks, key=dates.get)
        if len(clicks[session]) > 1
    }
    counts = Counter(item for items in sessions.values() for item in items)
    sessions = filter_sessions(sessions, {i for i, n in counts.items() if n >= MIN_ITEM_COUNT})
    split_date = max(map(dates.get, sessions)) - timedelta(days=7)
    train_sessions = [item for item in sessions.items() if dates[item[0]] < split_date]
    # Generated times: a session starts each minute, and its clicks are 30 seconds apart.
    events = build_events(
        (session, item, FIRST_GENERATED_TIME + 60 * session_index + 30 * click_index)
        for session_index, (session, items) in enumerate(train_sessions)
        for click_index, item in enumerate(items)
    )
    test_sessions = {key: items for key, items in sessions.items() if dates[key] > split_date}
    test_cases = [
        {"history": items[:length], "target": items[length]}
        for items in filter_sessions(test_sessions, {e["item_id"] for e in events}).values()
        for length in range(1, len(items))
    ]
    return ConvertedDataset(build_id_records(events), events, test_cases=test_cases)


def filter_sessions(sessions, item_ids):
    """Keep the clicks on `item_ids`, and the sessions that then have several."""
    filtered = {key: [i for i in items if i in item_ids] for key, items in sessions.items()}
    return {key: items for key, items in filtered.items() if len(items) > 1}


def convert_gowalla(train_path, test_path):
    events, test_events = (
        [
            {"user_id": user, "item_id": item}
            for user, *items in map(str.split, read_lines(path))
            for item in items
        ]
        for path in (train_path, test_path)
    )
    return ConvertedDataset(build_id_records(events + test_events), events, test_events)


def convert_retail(table_path):
    """Keep customers' purchases of goods, whose stock codes start with a digit, unlike fees."""
    if table_path.suffix == ".xlsx":
        sheet = CalamineWorkbook.from_path(table_path).get_sheet_by_index(0).to_python()
        rows = [[str(cell).removesuffix(".0") for cell in row] for row in sheet[1:]]
    else:
        rows = read_csv_rows(table_path)
    lines = {}
    items = {}
    for invoice, item, title, quantity, time, price, customer, _ in rows:
        if customer.isdigit() and item[0].isdigit() and float(quantity) > 0:
            timestamp = int(datetime.fromisoformat(time).replace(tzinfo=UTC).timestamp())
            line = {"user_id": customer, "item_id": item, "timestamp": timestamp}
            lines.setdefault((invoice, item), line | {"type": "purchase", "event_id": invoice})
            record = {"id": item, "title": title.strip(), "features": {"price": float(price)}}
            items.setdefault(item, record)
    events = sorted(lines.values(), key=lambda line: line["timestamp"])
    return ConvertedDataset([items[item] for item in sorted(items)], events)


def convert_citeulike(users_path, item_tags_path, tags_path):
    """A line's number is its user's or its item's id, and its first field is a count."""
    tags = list(read_lines(tags_path))
    events = [
        {"user_id": str(user), "item_id": item}
        for user, line in enumerate(read_lines(users_path))
        for item in line.split()[1:]
    ]
    items = [
        {"id": str(item), "features": {"tag": [tags[int(tag)] for tag in line.split()[1:]]}}
        for item, line in enumerate(read_lines(item_tags_path))
    ]
    return ConvertedDataset(items, events)


def convert_crossvalidated(archive_path):
    with np.load(archive_path) as archive:
        arrays = {name: array.tolist() for name, array in archive.items()}
    columns = (arrays[f"interactions_{name}"] for name in ("row", "col", "data"))
    events = build_events((str(u), str(i), int(t)) for u, i, t in zip(*columns, strict=True))
    tags = defaultdict(list)
    for item, tag in zip(arrays["features_row"], arrays["features_col"], strict=True):
        tags[item].append(arrays["labels"][tag])
    items = [{"id": str(item), "features": {"tag": names}} for item, names in tags.items()]
    return ConvertedDataset(select_used_items(items, events), events)


CONVERTERS = {
    "beauty": convert_beauty,
    "citeulike": convert_citeulike,
    "crossvalidated": convert_crossvalidated,
    "diginetica": convert_diginetica,
    "gowalla": convert_gowalla,
    "ml1m": convert_ml1m,
    "movielens": convert_movielens,
    "retail": convert_retail,
}
FILE_NAMES = "items.jsonl.gz", "events.csv.gz", "test.csv.gz", "test.jsonl.gz"


def write_dataset(dataset, directory):
    directory.mkdir(parents=True, exist_ok=True)
    for name, records in zip(FILE_NAMES, dataset, strict=True):
        if not records:
            continue
        with gzip.open(directory / name, "wt", encoding="utf-8", newline="") as file:
            if ".jsonl" in name:
                file.writelines(json.dumps(record) + "\n" for record in records)
            else:
                writer = csv.DictWriter(file, list(records[0]))
                writer.writeheader()
                writer.writerows(records)


def read_dataset(directory):
    parts = []
    for path in (directory / name for name in FILE_NAMES):
        lines = read_lines(path) if path.exists() else ()
        parts.append(
            list(map(json.loads, lines) if ".jsonl" in path.name else csv.DictReader(lines))
        )
    dataset = ConvertedDataset(*parts)
    for event in dataset.events:
        if "timestamp" in event:
            event["timestamp"] = float(event["timestamp"])
    return dataset


def main():
    match sys.argv[1:]:
        case [name, directory, *paths] if name in CONVERTERS and paths:
            dataset = CONVERTERS[name](*map(Path, paths))
        case _:
            sys.exit(__doc__)
    write_dataset(dataset, Path(directory))
    user_count = len({event["user_id"] for event in dataset.events})
    print(f"{len(dataset.events):,} events, {user_count:,} users, {len(dataset.items):,} items")


if __name__ == "__main__":
    main()
