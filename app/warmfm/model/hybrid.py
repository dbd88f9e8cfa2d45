"""The LightFM model (Kula, 2015) on sparse matrices."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit
from warmfm_kernels import adagrad
from warmfm_kernels.jit import Array
from warmfm_kernels.simd import LANES

from warmfm.model import input_validation
from warmfm.model.input_validation import Matrix
from warmfm.model.options import HybridModelOptions, check_integer
from warmfm.model.sgd import SgdRunner
from warmfm.model.table import Table

EntityType = Literal["user", "item"]
_IDENTITY_FEATURES = np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.float32)
_MIN_PAIRS_PER_THREAD = 10_000  # fewer are scored faster than a thread starts


class Diverged(ValueError):
    """Training made a parameter NaN or too large. The model is unusable until it is `fit` again."""


@dataclass(eq=False)
class HybridModel(HybridModelOptions):
    """A matrix factorization model in which every feature has a vector and a bias.

    A user or an item is the weighted sum of its features. The score of a pair is the dot product
    of their vectors plus both biases.
    """

    # The entity types that were trained with a feature matrix. The class attribute is the value
    # for a model pickled by 0.1.0, which did not record it.
    _featured_entities = frozenset[EntityType]()

    def __post_init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self.check()
        self._featured_entities = frozenset()
        self._random = np.random.default_rng(self.random_state)
        seeds = self._random.integers(2**63, size=2)
        self.users, self.items = (Table(int(self.no_components), int(seed)) for seed in seeds)

    def fit(
        self,
        interactions: Matrix,
        user_features: Matrix = None,
        item_features: Matrix = None,
        sample_weight: Matrix = None,
        epochs: int = 10,
        num_threads: int = 1,
        verbose: bool = False,
        *,
        shield: Matrix = None,
        drawable: ArrayLike | None = None,
        seed: int | None = None,
    ) -> Self:
        """Reinitialize all parameters, then call `fit_partial`, which describes the arguments."""
        self._reset()
        arguments = interactions, user_features, item_features, sample_weight, epochs, num_threads
        return self.fit_partial(*arguments, verbose, shield=shield, drawable=drawable, seed=seed)

    def fit_partial(
        self,
        interactions: Matrix,
        user_features: Matrix = None,
        item_features: Matrix = None,
        sample_weight: Matrix = None,
        epochs: int = 1,
        num_threads: int = 1,
        verbose: bool = False,
        *,
        shield: Matrix = None,
        drawable: ArrayLike | None = None,
        seed: int | None = None,
        stands_for: ArrayLike | None = None,
    ) -> Self:
        """Continue training from the current parameters. The tables grow to the features' columns.

        Args:
            interactions: sparse [users, items]. Stored values <= 0 are negatives.
            user_features: sparse [users, user features], or None for identity features.
            item_features: sparse [items, item features], or None for identity features.
            sample_weight: sparse, with the same entries as `interactions`.
            epochs: the number of passes over the interactions.
            num_threads: with more than one, results are not reproducible.
            shield: sparse [users, items]. Like a user's positives, its entries are never sampled
                as their negatives.
            drawable: bool [items], the items that may be sampled as negatives.
            seed: replaces the model's own random state for this call.
            stands_for: positive floats [items], for the softmax loss. If the columns are a sample
                of a catalog, the number of catalog items that each represents.

        Raises:
            Diverged: if a parameter became NaN or too large.
        """
        self.check()
        check_integer("epochs", epochs, 0)
        check_integer("num_threads", num_threads, 1, 1024)
        if seed is not None:
            check_integer("seed", seed, 0)
        self.check_features(user_features, item_features)
        entries = input_validation.validate_coo("interactions", interactions)
        user_count, item_count = entries.shape
        weights = None
        if sample_weight is not None:
            weights = input_validation.align_sample_weights(entries, sample_weight)
        if shield is not None:
            shield = input_validation.validate_coo("shield", shield)
            input_validation.check_shape("shield", shield.shape, entries.shape)
        if drawable is not None:
            drawable = input_validation.validate_mask("drawable", drawable, item_count)
        if stands_for is not None:
            stands_for = input_validation.validate_positive_weights(
                "stands_for", stands_for, item_count
            )
        users = self._prepare_for_training("user", user_features, user_count)
        items = self._prepare_for_training("item", item_features, item_count)
        users, user_rows = _grow_table(self.users, users, user_features, user_count)
        items, item_rows = _grow_table(self.items, items, item_features, item_count)
        self._record_features("user", user_features, users)
        self._record_features("item", item_features, items)
        rng = self._random if seed is None else np.random.default_rng(seed)
        runner = SgdRunner(self, (users, items), entries, weights, shield, drawable, stands_for)
        runner.run_epochs(epochs, num_threads, rng, verbose)
        for table, parameter_rows in (users.table, user_rows), (items.table, item_rows):
            if not adagrad.are_rows_finite(table, parameter_rows):
                raise Diverged(
                    "training diverged: lower learning_rate, the weights or the features"
                )
        return self

    def predict(
        self,
        user_ids: ArrayLike,
        item_ids: ArrayLike,
        item_features: Matrix = None,
        user_features: Matrix = None,
        num_threads: int = 1,
    ) -> Array:
        """Return the score of each pair, float32 [n]. A single user or item id is broadcast."""
        check_integer("num_threads", num_threads, 1, 1024)
        self.check_features(user_features, item_features)
        users, user_count = self._prepare_for_scoring("user", user_features)
        items, item_count = self._prepare_for_scoring("item", item_features)
        user_indices = input_validation.validate_indices("user_ids", user_ids, user_count)
        item_indices = input_validation.validate_indices("item_ids", item_ids, item_count)
        lengths = len(user_indices), len(item_indices)
        if lengths[0] != lengths[1] and 1 not in lengths:
            raise ValueError(f"there are {lengths[0]} user_ids for {lengths[1]} item_ids")
        user_indices, item_indices = map(np.array, np.broadcast_arrays(user_indices, item_indices))
        scores = np.empty(len(user_indices), np.float32)
        score_pairs = partial(adagrad.score_pairs, users, items)
        thread_count = min(num_threads, len(scores) // _MIN_PAIRS_PER_THREAD)
        if thread_count <= 1:
            score_pairs(user_indices, item_indices, scores)
        else:
            partitions = (
                np.array_split(array, thread_count)
                for array in (user_indices, item_indices, scores)
            )
            with ThreadPoolExecutor(thread_count) as executor:
                list(executor.map(score_pairs, *partitions))
        return scores

    def predict_proba(
        self,
        user_ids: ArrayLike,
        item_ids: ArrayLike,
        item_features: Matrix = None,
        user_features: Matrix = None,
        num_threads: int = 1,
    ) -> Array:
        """Return the sigmoid of `predict`, which is a probability only under the logistic loss."""
        scores = self.predict(user_ids, item_ids, item_features, user_features, num_threads)
        return np.asarray(expit(scores))

    def check_features(self, user_features: Matrix, item_features: Matrix) -> None:
        """Raise ValueError if a feature matrix that the model was trained with is None."""
        missing = [
            f"{entity_type}_features"
            for entity_type, features in (("user", user_features), ("item", item_features))
            if features is None and entity_type in self._featured_entities
        ]
        if missing:
            names = " and ".join(missing)
            raise ValueError(f"the model was trained with {names}, so this call needs {names} too")

    def _record_features(
        self, entity_type: EntityType, features: Matrix, parameters: adagrad.EntityParameters
    ) -> None:
        """An identity matrix is not recorded, since omitting it gives the same scores."""
        if features is None or entity_type in self._featured_entities:
            return
        row_count = features.shape[0]
        is_identity = (
            np.array_equal(parameters.indptr, np.arange(row_count + 1))
            and np.array_equal(parameters.indices, np.arange(row_count))
            and (parameters.weights == 1).all()
        )
        if not is_identity:
            self._featured_entities |= {entity_type}

    def get_item_representations(self, features: Matrix = None) -> tuple[Array, Array]:
        """Return the biases [n] and vectors [n, no_components] of the rows of `features`.

        Without `features`, return those of the item features themselves.
        """
        return self._compute_representations("item", features)

    def get_user_representations(self, features: Matrix = None) -> tuple[Array, Array]:
        """Return the biases [n] and vectors [n, no_components] of the rows of `features`.

        Without `features`, return those of the user features themselves.
        """
        return self._compute_representations("user", features)

    def _compute_representations(
        self, entity_type: EntityType, features: Matrix
    ) -> tuple[Array, Array]:
        parameters, entity_count = self._prepare_for_scoring(entity_type, features)
        table = self._get_table(entity_type)
        padded = np.empty((entity_count, table.width + LANES), np.float32)
        adagrad.compute_representations(parameters, padded)
        return padded[:, table.width].copy(), padded[:, : table.components].copy()

    def _prepare_for_training(
        self, entity_type: EntityType, features: Matrix, entity_count: int
    ) -> adagrad.EntityParameters:
        parameters = self._build_entity_parameters(entity_type, features)
        if features is not None and (row_count := features.shape[0]) < entity_count:
            raise ValueError(
                f"{entity_type}_features has {row_count} rows for {entity_count} {entity_type}s"
            )
        return parameters

    def _prepare_for_scoring(
        self, entity_type: EntityType, features: Matrix
    ) -> tuple[adagrad.EntityParameters, int]:
        """Validate `features` against the table. Return the parameters and the entity count."""
        parameters = self._build_entity_parameters(entity_type, features)
        table_row_count = len(self._get_table(entity_type))
        identity_shape = table_row_count, table_row_count
        entity_count, column_count = identity_shape if features is None else features.shape
        if not table_row_count and (features is None or column_count):
            raise ValueError(f"the model knows no {entity_type}s yet: call fit first")
        if column_count > table_row_count:
            raise ValueError(
                f"{entity_type}_features has {column_count} columns; "
                f"the model knows {table_row_count}"
            )
        return parameters, entity_count

    def _build_entity_parameters(
        self, entity_type: EntityType, features: Matrix
    ) -> adagrad.EntityParameters:
        table = self._get_table(entity_type)
        indptr, indices, weights = _IDENTITY_FEATURES
        if features is not None:
            name = f"{entity_type}_features"
            indptr, indices, weights = input_validation.validate_csr(name, features)
        return adagrad.EntityParameters(
            table.array,
            indptr,
            indices,
            weights,
            blocks=(0,) * (table.width // LANES),
            alpha=np.float32(self.user_alpha if entity_type == "user" else self.item_alpha),
            learning_rate=np.float32(self.learning_rate),
            max_accumulator=np.float32(self.max_accumulator or np.inf),
        )

    def _get_table(self, entity_type: EntityType) -> Table:
        return self.users if entity_type == "user" else self.items


def _grow_table(
    table: Table, parameters: adagrad.EntityParameters, features: Matrix, entity_count: int
) -> tuple[adagrad.EntityParameters, Array]:
    """Grow `table` to one row per feature. Return the parameters and the trainable rows."""
    column_count = entity_count if features is None else features.shape[1]
    table.grow(column_count)
    is_sparse_update = features is not None and len(parameters.indices) < column_count
    parameter_rows = parameters.indices if is_sparse_update else np.arange(column_count, dtype="i4")
    return parameters._replace(table=table.array), parameter_rows
