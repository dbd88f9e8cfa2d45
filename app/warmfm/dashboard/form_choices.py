"""What the option form offers: the catalog's fields, their common values, and the labels."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from warmfm.dashboard.conditions import COMPARISON_LABELS, OPERATOR_LABELS, format_json
from warmfm.dashboard.option_descriptions import RANK_BY_LABELS, STRATEGY_LABELS
from warmfm.dashboard.rendering import parse_item_record
from warmfm.dashboard.throttling import ThrottledCache, iterate_chunks
from warmfm.schemas.validators import normalize_text
from warmfm.serving.replica_state import ReplicaState

_SAMPLE_SIZE = 1_000  # items, evenly spaced in the catalog
_CHUNK_SIZE = 64
_MAX_PATH_COUNT = 100  # the most frequent dotted paths
_MAX_SUGGESTION_COUNT = 50  # for each field
_MAX_SUGGESTION_LENGTH = 60


class FormChoices(NamedTuple):
    fields: list[str]
    suggestions: dict[str, list[str]]  # by field, in descending order of frequency
    vector_names: list[str]
    strategy_labels: dict[str, str] = STRATEGY_LABELS
    rank_by_labels: dict[str, str] = RANK_BY_LABELS
    operator_labels: dict[str, str] = OPERATOR_LABELS
    comparison_labels: dict[str, str] = COMPARISON_LABELS


async def get_form_choices(replica_state: ReplicaState) -> FormChoices:
    return await _CHOICE_CACHE.get_value(replica_state)


async def _compute_choices(replica_state: ReplicaState) -> FormChoices:
    """Suggestions and dotted paths come from records, since the index holds only their hashes."""
    items = replica_state.dataset.items
    counts = defaultdict[str, Counter[str]](Counter)
    stride = max(len(items) // _SAMPLE_SIZE, 1)
    async for indices in iterate_chunks(len(items) // stride, _CHUNK_SIZE):
        for item_index in (indices * stride).tolist():
            record = parse_item_record(items, item_index)
            for name, value in (record.get("features") or {}).items():
                tags = list(value) if isinstance(value, dict) else value
                for path, text in _iterate_texts(normalize_text(name), tags):
                    counts[path][text] += 1
            for name, value in (record.get("attributes") or {}).items():
                for path, text in _iterate_texts(name, value):
                    counts[path][text] += 1
    names = {key.field for key in items.attribute_index if not key.section.startswith("nested")}
    paths = heapq.nlargest(_MAX_PATH_COUNT, counts.keys() - names, lambda p: counts[p].total())
    fields = sorted({"id", *names, *paths})
    suggestions = {
        name: [text for text, _ in counts[name].most_common(_MAX_SUGGESTION_COUNT) if text]
        for name in fields
    }
    return FormChoices(fields, suggestions, items.own_vector_names)


def _iterate_texts(path: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield (dotted path, text) for each scalar. A number or a long string has empty text."""
    if isinstance(value, dict):
        for key, element in value.items():
            yield from _iterate_texts(f"{path}.{key}", element)
    elif isinstance(value, list):
        for element in value:
            yield from _iterate_texts(path, element)
    elif isinstance(value, bool):
        yield path, format_json(value)
    elif value is not None:
        yield path, value if isinstance(value, str) and len(value) <= _MAX_SUGGESTION_LENGTH else ""


_CHOICE_CACHE = ThrottledCache(_compute_choices)
