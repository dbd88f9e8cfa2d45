"""One model's view of the dataset, which training and ranking share."""

import numpy as np
from warmfm_kernels.jit import Array

from warmfm.dataset.arrays import NO_INDICES, concatenate_indices
from warmfm.dataset.changes import DatasetChanges
from warmfm.dataset.dataset import Dataset
from warmfm.features.encoder import FeatureEncoder
from warmfm.features.metadata import ITEMS, SEQUENCE, USERS, ModelMetadata, ModelUpdate
from warmfm.features.popularity import PopularityCounters
from warmfm.features.sequence_rows import SequenceRowMap


class ModelView:
    """Maps a dataset's ids and tokens to one model's parameter rows, and counts on its clock."""

    def __init__(
        self,
        dataset: Dataset,
        metadata: ModelMetadata,
        holdout_item_mask: Array | None = None,
        *,
        is_deferred: bool = False,
    ) -> None:
        """`holdout_item_mask` (bool [items]) marks items that a validation run treats as new.

        If `is_deferred`, the caller syncs the encoders and fills the counters, as in slices.
        """
        self.holdout_item_mask = holdout_item_mask
        self.dataset = dataset
        self.metadata = metadata
        self.user_encoder = FeatureEncoder(dataset.users, metadata.bucket_edges[USERS])
        self.item_encoder = FeatureEncoder(dataset.items, metadata.bucket_edges[ITEMS])
        self.encoders = self.user_encoder, self.item_encoder
        self.sequence_rows = SequenceRowMap(dataset.items)
        self.row_maps: tuple[FeatureEncoder | SequenceRowMap, ...] = (
            *self.encoders,
            self.sequence_rows,
        )
        self.popularity = PopularityCounters(dataset, metadata.clock)
        self._recounted_popularity: PopularityCounters | None = None
        self.trained_position = 0  # the log position up to which the embeddings are trained
        if not is_deferred:
            self.sync_sizes()
            while self.popularity.count_next_slice():
                pass

    def apply_changes(self, changes: DatasetChanges) -> Array:
        """Apply a batch's changes. Return the rows of the user table that were released."""
        self.sync_sizes()
        self.popularity.apply_changes(changes)
        if self._recounted_popularity:
            self._recounted_popularity.apply_changes(changes)
        if not changes.removed_users:
            return NO_INDICES
        removed_users = np.unique(concatenate_indices(changes.removed_users))
        removed_tokens = concatenate_indices(changes.removed_tokens)
        return self.user_encoder.release_rows(removed_users, removed_tokens)

    def recount_next_slice(self) -> bool:
        """Count a slice of the log anew. After the last, replace `popularity` and return False."""
        if not self._recounted_popularity:
            self._recounted_popularity = PopularityCounters(self.dataset, self.metadata.clock)
        if self._recounted_popularity.count_next_slice():
            return True
        self.popularity = self._recounted_popularity
        self._recounted_popularity = None
        return False

    def apply_model_update(self, update: ModelUpdate) -> None:
        """Register the update's new rows. Their ids and tokens may be new to the dataset."""
        for table_type, names in update.new_rows:
            if table_type == SEQUENCE:
                self.sequence_rows.load_rows(names)
            else:
                create_missing = table_type == ITEMS or update.adds_users
                self.encoders[table_type].load_rows(names, create_missing=create_missing)
        self.trained_position = update.trained_position
        self.sync_sizes()

    def sync_sizes(self) -> None:
        """Grow every array to the dataset's vocabularies, since kernels check no bounds."""
        self.dataset.interactions.ensure_capacity(len(self.dataset.users), len(self.dataset.items))
        for row_map in self.row_maps:
            row_map.sync_vocabulary()
        self.popularity.sync_size()

    def release_stale_user_rows(self) -> Array:
        """Release and return the rows of users and features removed since the model was saved."""
        user_encoder = self.user_encoder
        event_counts = self.dataset.interactions.arrays.segments["length"]
        users_without_events = np.flatnonzero(event_counts == 0)
        feature_counts = user_encoder.count_features(user_encoder.entities.token_counts.array)
        return user_encoder.release_rows(users_without_events, np.flatnonzero(feature_counts == 0))
