"""Data quality checks, and the page that shows each result with its remedy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from fastapi import Request, Response
from warmfm_kernels.jit import Array

from warmfm.dashboard.auth import create_page_router
from warmfm.dashboard.cold_start import measure_cold_start
from warmfm.dashboard.dependencies import get_replica
from warmfm.dashboard.pagination import PageNumber, build_pagination
from warmfm.dashboard.rendering import build_item_card, render_page
from warmfm.dashboard.statistics import (
    FieldDistribution,
    compute_field_distributions,
)
from warmfm.dashboard.suspicious_users import select_suspicious_users
from warmfm.dashboard.throttling import ThrottledCache, iterate_chunks
from warmfm.dataset.arrays import NO_INDICES
from warmfm.dataset.catalog import ItemCatalog
from warmfm.dataset.dataset import Dataset
from warmfm.dataset.entities import EntityStore
from warmfm.errors import NotFound
from warmfm.features.encoder import FeatureEncoder
from warmfm.features.metadata import ITEMS, USERS
from warmfm.recommender.pipeline import Recommender

_EXAMPLE_COUNT = 6
_ENTITY_CHUNK_SIZE = 16_384
_CONSTANT_VALUE_FRACTION = 0.98  # of the records that have features
_ID_LIKE_SINGLETON_FRACTION = 0.9  # of a field's distinct values
_MIN_ID_LIKE_VALUES = 20
_HEAVY_USER_FACTOR = 50  # multiplies the mean interaction count
_MIN_HEAVY_USER_EVENTS = 1_000

router = create_page_router()


@dataclass
class CheckResult:
    """The matches of one check, out of `total_count` users, items or fields."""

    indices: Array  # int [matches], into `names`
    names: Sequence[str]  # the live vocabulary, so that a cached result keeps no erased id
    total_count: int

    @classmethod
    def from_names(cls, names: list[str], total_count: int) -> CheckResult:
        return cls(np.arange(len(names)), names, total_count)

    def get_names(self, start: int, stop: int) -> list[str]:
        return [name for index in self.indices[start:stop] if (name := self.names[index])]

    @property
    def match_count(self) -> int:
        return len(self.indices)

    @property
    def examples(self) -> list[str]:
        return self.get_names(0, _EXAMPLE_COUNT)

    @property
    def fraction(self) -> float:
        return self.match_count / self.total_count if self.total_count else 0


async def run_data_checks(recommender: Recommender) -> dict[str, CheckResult]:
    dataset = recommender.dataset
    results = await _check_users(dataset) | await _check_items(dataset.items)
    for type_name, entity_type in ("user", USERS), ("item", ITEMS):
        encoder = recommender.get_encoder(entity_type)
        distributions = await compute_field_distributions(encoder)
        results[f"constant {type_name} features"] = _find_constant_fields(encoder, distributions)
        results[f"id-like {type_name} features"] = _find_id_like_fields(distributions)
    return results


async def _check_users(dataset: Dataset) -> dict[str, CheckResult]:
    def count_events(user_indices: Array) -> Array:
        return np.asarray(dataset.interactions.arrays.segments["length"][user_indices])

    def has_events(user_indices: Array) -> Array:
        return count_events(user_indices) > 0

    single_event_users = await _find_matches(
        dataset.users, has_events, lambda indices: count_events(indices) == 1
    )
    mean_event_count = len(dataset.interactions) / max(single_event_users.total_count, 1)
    threshold = max(_HEAVY_USER_FACTOR * mean_event_count, _MIN_HEAVY_USER_EVENTS)
    heavy_users = await _find_matches(
        dataset.users, has_events, lambda indices: count_events(indices) > threshold
    )
    heavy_users.indices = await select_suspicious_users(dataset, heavy_users.indices)
    return {
        "users with one event": single_event_users,
        "possible crawlers or shared ids": heavy_users,
    }


async def _check_items(items: ItemCatalog) -> dict[str, CheckResult]:
    has_features = await _compute_feature_mask(items)
    predicates: dict[str, Callable[[Array], Array]] = {
        "items without a record": lambda indices: ~items.metadata["is_written"][indices],
        # A record written after `has_features` was computed is clipped to its final True.
        "items without features": lambda indices: (
            ~has_features.take(items.slots.array[indices], mode="clip")
        ),
        "items without interactions": lambda indices: (
            items.metadata["interaction_count"][indices] == 0
        ),
    }
    return {
        name: await _find_matches(items, items.get_existence_mask, predicate)
        for name, predicate in predicates.items()
    }


async def _compute_feature_mask(items: ItemCatalog) -> Array:
    """Return bool [slots + 1]: whether the record in each slot has a feature. The last is True."""
    mask = np.append(np.zeros(items.slot_count, bool), True)
    columns = [column for key, column in items.attribute_index.items() if key.section == "features"]
    for column in columns:
        async for cells in iterate_chunks(len(column.slots), 8 * _ENTITY_CHUNK_SIZE):
            is_occupied = ~np.isnan(column.values.array[cells])
            mask.put(column.slots.array[cells][is_occupied], True, mode="clip")
    return mask


async def _find_matches(
    entities: EntityStore,
    is_eligible: Callable[[Array], Array],
    predicate: Callable[[Array], Array],
) -> CheckResult:
    """Apply `predicate` to the eligible entities. Both callables map int32 [n] to bool [n]."""
    matches = [NO_INDICES]
    total_count = 0
    async for chunk in iterate_chunks(len(entities), _ENTITY_CHUNK_SIZE):
        entity_indices = chunk[is_eligible(chunk)]
        matches.append(entity_indices[predicate(entity_indices)])
        total_count += len(entity_indices)
    return CheckResult(np.concatenate(matches), entities.ids.names, total_count)


def _find_constant_fields(
    encoder: FeatureEncoder, distributions: dict[str, FieldDistribution]
) -> CheckResult:
    entities = encoder.entities
    record_count = np.count_nonzero(entities.count_tokens(np.flatnonzero(entities.slots.array)))
    constant_features = [
        f"{name}:{value}"
        for name, distribution in distributions.items()
        for count, value in distribution.top_values[:1]
        if count > 1 and count >= _CONSTANT_VALUE_FRACTION * record_count
    ]
    return CheckResult.from_names(constant_features, len(distributions))


def _find_id_like_fields(distributions: dict[str, FieldDistribution]) -> CheckResult:
    field_names = [
        name
        for name, distribution in distributions.items()
        if distribution.value_count >= _MIN_ID_LIKE_VALUES
        and distribution.singleton_count >= _ID_LIKE_SINGLETON_FRACTION * distribution.value_count
    ]
    return CheckResult.from_names(field_names, len(distributions))


class CheckDefinition(NamedTuple):
    unit: Literal["users", "items", "fields"]
    max_fraction: float  # a larger fraction of matches is flagged
    advice: str


_CONSTANT_FIELD_ADVICE = (
    "A value that nearly every record has carries no signal. Move the field to attributes."
)
_ID_LIKE_FIELD_ADVICE = (
    "Nearly every value is on one record only, so its embedding cannot generalise. "
    "Move the field to attributes, or use coarser values."
)
_CHECK_DEFINITIONS = {
    "users with one event": CheckDefinition(
        "users",
        0.5,
        "One interaction links no item to another. Send views as well as purchases, keep ids "
        "stable between visits, and merge a visitor into their account when they sign in.",
    ),
    "possible crawlers or shared ids": CheckDefinition(
        "users",
        0,
        "They have over 1,000 interactions and 50 times the mean, and either only browse or hold "
        "a fifth of the log. Look at their histories. If one is a crawler, stop sending its "
        "events. If one stands for all guests, give each guest an id. A real customer needs no "
        "change.",
    ),
    "items without features": CheckDefinition(
        "items",
        0.2,
        "Until they have interactions, only their title and description represent them, and "
        "no filter on a feature finds them. Send a category, a brand or tags.",
    ),
    "items without a record": CheckDefinition(
        "items",
        0.05,
        "Interactions name them, and the catalogue does not. Import the items, and check that "
        "both spell ids alike, as with 007 and 7.",
    ),
    "items without interactions": CheckDefinition(
        "items",
        0.5,
        "They are recommended by their content alone. If they are not new, check their ids "
        "against the interactions'.",
    ),
    "constant item features": CheckDefinition("fields", 0, _CONSTANT_FIELD_ADVICE),
    "constant user features": CheckDefinition("fields", 0, _CONSTANT_FIELD_ADVICE),
    "id-like item features": CheckDefinition("fields", 0, _ID_LIKE_FIELD_ADVICE),
    "id-like user features": CheckDefinition("fields", 0, _ID_LIKE_FIELD_ADVICE),
}
_CHECK_RESULT_CACHE = ThrottledCache(
    lambda replica_state: run_data_checks(replica_state.recommender)
)
_COLD_START_REPORT_CACHE = ThrottledCache(
    lambda replica_state: measure_cold_start(replica_state.recommender)
)
_PAGE_SIZE = 100


@router.get("/dashboard/checks")
async def show_checks(request: Request) -> Response:
    replica_state = await get_replica(request).get_state()
    results = await _CHECK_RESULT_CACHE.get_value(replica_state)
    checks = [
        (name, results[name], definition, results[name].fraction > definition.max_fraction)
        for name, definition in _CHECK_DEFINITIONS.items()
    ]
    checks.sort(key=lambda check: not check[-1])  # flagged checks first
    cold_start = await _COLD_START_REPORT_CACHE.get_value(replica_state)
    return render_page(
        "checks",
        checks=checks,
        cold_start=cold_start,
        build_card=partial(build_item_card, replica_state.dataset.items),
    )


@router.get("/dashboard/check")
async def list_check_matches(request: Request, name: str, page_number: PageNumber = 1) -> Response:
    if name not in _CHECK_DEFINITIONS:
        raise NotFound(f"No data check {name!r}.")
    replica_state = await get_replica(request).get_state()
    result = (await _CHECK_RESULT_CACHE.get_value(replica_state))[name]
    pagination = build_pagination(page_number, _PAGE_SIZE, result.match_count, "check", name=name)
    return render_page(
        "check",
        name=name,
        result=result,
        definition=_CHECK_DEFINITIONS[name],
        matches=result.get_names(pagination.start, pagination.stop),
        pagination=pagination,
        build_card=partial(build_item_card, replica_state.dataset.items),
    )
