"""The map page: a t-SNE projection of the most popular items' embeddings."""

import asyncio
from collections import Counter
from typing import Annotated, NamedTuple

import numpy as np
from fastapi import Query, Request, Response
from warmfm_kernels.jit import Array

from warmfm.dashboard.auth import create_page_router
from warmfm.dashboard.dependencies import get_replica
from warmfm.dashboard.rendering import build_item_card, render_page
from warmfm.dashboard.search import find_items
from warmfm.dashboard.statistics import get_entity_features
from warmfm.dashboard.throttling import ThrottledCache, iterate_chunks
from warmfm.features.metadata import ITEMS
from warmfm.recommender.pipeline import Recommender

router = create_page_router()

_MAX_PROJECTED_ITEMS = 500
_MIN_PROJECTED_ITEMS = 3
_PERPLEXITY = 30
# Faster than the defaults, and sufficient for `_MAX_PROJECTED_ITEMS` points.
_TSNE_OPTIONS = {"max_iter": 400, "angle": 0.8, "random_state": 0}

_LEGEND_SIZE = 8  # the number of `color-N` classes in components.css
_MAX_FEATURES_PER_ITEM = 30
_SORT_BAND_COUNT = 10
_ITEM_CHUNK_SIZE = 50


def compute_tsne(vectors: Array) -> Array:
    """Project `vectors`, float [n >= 3, components], to the unit square, by cosine distance."""
    # Imported on first use, because it adds about 55 MB to an API process.
    from sklearn.manifold import TSNE
    from sklearn.preprocessing import minmax_scale, normalize

    # The PCA initialization needs two columns and a non-zero variance.
    samples = np.pad(normalize(vectors), ((0, 0), (0, 1)))
    samples += np.random.default_rng(0).normal(0, 1e-4, samples.shape)
    tsne = TSNE(perplexity=min(_PERPLEXITY, len(samples) / 3), **_TSNE_OPTIONS)
    return np.asarray(minmax_scale(tsne.fit_transform(samples)).clip(0, 1))


class ProjectedItem(NamedTuple):
    id: str
    x: float
    y: float


async def project_popular_items(recommender: Recommender) -> list[ProjectedItem]:
    item_ids = await find_items(recommender, "", _MAX_PROJECTED_ITEMS)
    item_indices = recommender.dataset.items.ids.find_known_indices(item_ids)
    item_indices = item_indices[recommender.get_item_vectors(item_indices).any(axis=1)]
    if len(item_indices) < _MIN_PROJECTED_ITEMS:
        return []
    points = await asyncio.to_thread(compute_tsne, recommender.get_item_vectors(item_indices))
    names = recommender.dataset.items.ids.names
    return [
        ProjectedItem(names[item_index], *point)
        for item_index, point in zip(item_indices, points.tolist(), strict=True)
    ]


_PROJECTION_CACHE = ThrottledCache(
    lambda replica_state: project_popular_items(replica_state.recommender)
)


@router.get("/dashboard/map")
async def show_map(
    request: Request, color_field: Annotated[str, Query(alias="colour")] = ""
) -> Response:
    replica_state = await get_replica(request).get_state()
    cached_items = await _PROJECTION_CACHE.get_value(replica_state)
    items = replica_state.dataset.items
    projected_items = [
        item for item in cached_items if items.get_existence_mask(items.ids.find_index(item.id))
    ]
    # Sorted in horizontal bands, so that items adjacent in the list are close on the map.
    projected_items.sort(key=lambda item: (int(_SORT_BAND_COUNT * item.y), item.x))
    titles, feature_sets = await _get_titles_and_features(
        replica_state.recommender, [item.id for item in projected_items]
    )
    legends = _build_legends(feature_sets)
    if color_field not in legends:
        color_field = next(iter(legends), "")
    legend = _remove_unused_features(legends.get(color_field, []), feature_sets)
    color_indices = [_get_color_index(legend, features) for features in feature_sets]
    return render_page(
        "map",
        points=list(zip(projected_items, titles, color_indices, strict=True)),
        nearest_titles=_find_nearest_titles(projected_items, titles),
        fields=sorted(legends),
        color_field=color_field,
        legend=legend,
    )


async def _get_titles_and_features(
    recommender: Recommender, item_ids: list[str]
) -> tuple[list[str], list[set[str]]]:
    encoder = recommender.get_encoder(ITEMS)
    titles = []
    feature_sets = []
    async for chunk in iterate_chunks(len(item_ids), _ITEM_CHUNK_SIZE):
        for index in chunk:
            item_id = item_ids[index]
            titles.append(build_item_card(recommender.dataset.items, item_id).title)
            feature_sets.append(set(get_entity_features(encoder, item_id)[:_MAX_FEATURES_PER_ITEM]))
    return titles, feature_sets


def _find_nearest_titles(projected_items: list[ProjectedItem], titles: list[str]) -> dict[str, str]:
    """Return the title of each item's nearest neighbor on the map, by item id."""
    if not projected_items:
        return {}
    points = np.array([complex(item.x, item.y) for item in projected_items])
    distances = np.abs(points[:, None] - points)
    np.fill_diagonal(distances, np.inf)
    nearest = distances.argmin(axis=1)
    return {item.id: titles[index] for item, index in zip(projected_items, nearest, strict=True)}


def _build_legends(feature_sets: list[set[str]]) -> dict[str, list[str]]:
    """Return each field's top features. `feature_sets` has one set per item, in map order.

    A feature scores +1 for each pair of adjacent items that share it, and -1 for each distant pair.
    """
    scores = Counter({name: 0 for features in feature_sets for name in sorted(features)})
    for index, features in enumerate(feature_sets):
        scores.update(features & feature_sets[index - 1])
        scores.subtract(features & feature_sets[index - len(feature_sets) // 2])
    legends: dict[str, list[str]] = {}
    for name, _ in scores.most_common():
        legends.setdefault(name.partition(":")[0], []).append(name)
    return {field: names[:_LEGEND_SIZE] for field, names in legends.items()}


def _remove_unused_features(legend: list[str], feature_sets: list[set[str]]) -> list[str]:
    """Return the features of `legend` that determine the color of at least one item."""
    used_indices = {_get_color_index(legend, features) for features in feature_sets}
    return [name for index, name in enumerate(legend, 1) if index in used_indices]


def _get_color_index(legend: list[str], features: set[str]) -> int:
    """Return the 1-based index of the first entry of `legend` in `features`, or 0 if none is."""
    return next((index for index, name in enumerate(legend, 1) if name in features), 0)
