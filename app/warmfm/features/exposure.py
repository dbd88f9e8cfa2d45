"""How long each cold item has been available without a positive interaction.

Exposure is the number of interactions, with any item, since the item became available. With an
exponential prior on an item's rate, the posterior mean after exposure n is 1 / (1 + n / N) times
that of an average one of the N warm items. The logarithm of that factor is added to its score.
"""

import numpy as np
from warmfm_kernels.interactions import find_events_after
from warmfm_kernels.jit import Array
from warmfm_kernels.popularity import MAX_COLD_TOTAL

from warmfm.dataset.dataset import Dataset
from warmfm.features.model_view import ModelView


def find_initial_load_end(dataset: Dataset) -> int | None:
    """Return the last log position of the first catalog load, or None if no item has a record.

    The load ends at the first interaction that arrives after its first record.
    """
    metadata = dataset.items.metadata
    if not metadata["is_written"].any():
        return None
    positions = metadata["created_position"][metadata["created_position"] > 0]
    if not len(positions):
        return 0
    event_positions = dataset.interactions.events["position"]
    later_positions = event_positions[event_positions > positions.min()]
    return int(later_positions.min(initial=positions.max()))


def compute_exposures(model_view: ModelView, item_indices: Array) -> Array:
    """Return the exposure of each of `item_indices` (int [n]), which is 0 for a warm item.

    The first catalog load counts as available for the whole log, whichever arrived first.
    A `published_at` can only shorten the exposure.
    """
    interactions = model_view.dataset.interactions
    exposures = np.zeros(len(item_indices))
    is_cold = model_view.popularity.totals[item_indices] <= MAX_COLD_TOTAL
    if model_view.holdout_item_mask is not None:
        is_cold &= ~model_view.holdout_item_mask[item_indices]
    if not is_cold.any():
        return exposures
    item_metadata = model_view.dataset.items.metadata[item_indices[is_cold]]
    created_positions = np.ascontiguousarray(item_metadata["created_position"])
    load_end = model_view.metadata.initial_load_end
    is_initial = created_positions <= (np.inf if load_end is None else load_end)
    first_events = find_events_after(interactions.events, created_positions)
    since_write = interactions.count_events_from(np.where(is_initial, 0, first_events))
    # Without ordered timestamps, the initial load's publication dates cannot be compared with them.
    published_times = item_metadata["published_at"]
    is_dated = (published_times > -np.inf) & (model_view.metadata.clock.is_ordered | ~is_initial)
    since_publication = np.full(len(item_metadata), np.inf)
    if is_dated.any():
        dated_times = published_times[is_dated]
        since_publication[is_dated] = model_view.popularity.count_events_since(dated_times)
    exposures[is_cold] = np.minimum(since_write, since_publication)
    return exposures
