"""A list's options, their changes and their errors in a merchandiser's words."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from warmfm.dashboard.conditions import (
    COMPARISON_LABELS,
    describe_filter,
    format_json,
    split_conditions,
)
from warmfm.dashboard.rendering import build_item_card
from warmfm.dataset.catalog import ItemCatalog
from warmfm.schemas.requests import RecommendationRequest, expand_distinct

STRATEGY_LABELS = {
    "personal": "Personal",
    "similar": "Similar items",
    "bought_together": "Bought together",
    "buy_again": "Buy again",
    "recently_viewed": "Recently viewed",
    "popular": "Bestsellers",
    "search": "Search",
}
BASIS_LABELS = STRATEGY_LABELS | {
    "personal": "A personal list",
    "features": "From the user's features",
    "trending": "Trending",
}
RANK_BY_LABELS = {"users": "Shoppers", "quantity": "Units sold", "revenue": "Revenue"}
OPTION_LABELS = {
    "strategy": "Strategy",
    "n": "Number of items",
    "rank_by": "Rank by",
    "window_days": "Period in days",
    "vector": "Compare by",
    "pins": "Pins",
    "filter": "Filter",
    "boost": "Boosts",
    "distinct": "Caps",
    "diversity": "Diversity",
    "explore": "New items",
    "include_seen": "Seen items",
    "frequency_cap": "Frequency cap",
}
_MAX_JSON_LENGTH = 200
_ERROR_PATTERN = re.compile(r"(?:options\.)?(\w+)(?:\[\d+\])?((?:\.[^:]*)?): (.*)", re.DOTALL)


class OptionError(NamedTuple):
    option: str  # the name of the option, for the form to mark
    message: str


def describe_options(options: dict[str, Any], items: ItemCatalog) -> list[str]:
    """Return a phrase for each scalar option, condition, boost, cap and pin."""
    request = RecommendationRequest.model_validate(options)
    phrases = [STRATEGY_LABELS[request.strategy], f"{request.n} item{'s' * (request.n > 1)}"]
    phrases += [
        f"{OPTION_LABELS.get(name, name)}: {_describe_scalar(request, name)}"
        for name in options
        if name not in ("strategy", "n", "pins", *_RULE_DESCRIBERS)
    ]
    phrases += [rule for _, describe in _RULE_DESCRIBERS.values() for rule in describe(request)]
    return phrases + [
        f"{_quote_title(items, pin.item_id)} pinned at {pin.rank}" for pin in request.pins or ()
    ]


def describe_changes(old: dict[str, Any], new: dict[str, Any], items: ItemCatalog) -> list[str]:
    """Return a sentence for each difference between the options `old` and `new`."""
    before, after = map(RecommendationRequest.model_validate, (old, new))
    changes = [
        f"{OPTION_LABELS.get(name, name)}: "
        f"{_describe_scalar(before, name)} → {_describe_scalar(after, name)}"
        for name in old | new
        if name not in ("pins", *_RULE_DESCRIBERS) and getattr(before, name) != getattr(after, name)
    ]
    for noun, describe in _RULE_DESCRIBERS.values():
        old_rules, new_rules = describe(before), describe(after)
        changes += [f"Removed {noun}: {rule}" for rule in old_rules if rule not in new_rules]
        changes += [f"Added {noun}: {rule}" for rule in new_rules if rule not in old_rules]
    old_ranks, new_ranks = (
        {pin.item_id: pin.rank for pin in r.pins or ()} for r in (before, after)
    )
    for item_id in old_ranks | new_ranks:
        title = _quote_title(items, item_id)
        if item_id not in new_ranks:
            changes.append(f"Unpinned {title}")
        elif item_id not in old_ranks:
            changes.append(f"Pinned {title} at {new_ranks[item_id]}")
        elif old_ranks[item_id] != new_ranks[item_id]:
            changes.append(f"Moved {title} from {old_ranks[item_id]} to {new_ranks[item_id]}")
    return changes


def describe_error(message: str) -> OptionError:
    """Replace the JSON path that starts `message` with the form's labels."""
    match = _ERROR_PATTERN.fullmatch(message)
    if not match or match[1] not in OPTION_LABELS:
        return OptionError("", message)
    option, path, reason = match.groups()
    words = [
        COMPARISON_LABELS.get(segment, segment)
        for segment in path.split(".")
        if segment not in ("", "$and", "filter") and not segment.isdecimal()
    ]
    location = f" ({' '.join(words)})" if words else ""
    return OptionError(option, f"{OPTION_LABELS[option]}{location}: {reason}")


def _describe_scalar(request: RecommendationRequest, name: str) -> str:
    value = getattr(request, name)
    match name, value:
        case "strategy", _:
            return STRATEGY_LABELS[value]
        case "frequency_cap", None:
            return "none"
        case _, None:
            return "default"
        case "rank_by", _:
            return RANK_BY_LABELS[value]
        case "diversity" | "explore", _:
            return f"{100 * value:.4g}%"
        case "include_seen", bool():
            return "shown" if value else "hidden"
        case "frequency_cap", _:
            return f"{value.impressions} times in {value.days} days"
    text = value if isinstance(value, str) else format_json(value)
    return text if len(text) <= _MAX_JSON_LENGTH else f"{text[:_MAX_JSON_LENGTH]}…"


def _describe_conditions(request: RecommendationRequest) -> list[str]:
    return [describe_filter(condition) for condition in split_conditions(request.filter or {})]


def _describe_boosts(request: RecommendationRequest) -> list[str]:
    return [
        f"{boost.factor:g} times the chance if {describe_filter(boost.filter)}"
        for boost in request.boost or ()
    ]


def _describe_caps(request: RecommendationRequest) -> list[str]:
    caps = expand_distinct(request.distinct)
    return [f"at most {count} for each {field}" for field, count in caps.items()]


def _quote_title(items: ItemCatalog, item_id: str) -> str:
    return f"“{build_item_card(items, item_id).title}”"


# option: (the noun for one of its rules, the function that describes them)
_RULE_DESCRIBERS: dict[str, tuple[str, Callable[[RecommendationRequest], list[str]]]] = {
    "filter": ("filter", _describe_conditions),
    "boost": ("boost", _describe_boosts),
    "distinct": ("cap", _describe_caps),
}
