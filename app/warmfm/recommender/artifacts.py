"""The fitted arrays that a model stores beside its embedding tables."""

import io
import mmap
from typing import BinaryIO, NamedTuple, Self, cast

import numpy as np
from warmfm_kernels.item_graph import ItemGraph
from warmfm_kernels.jit import Array

from warmfm.ranking.model import RankingModel, build_default_model
from warmfm.retrieval.item_graph import create_empty_graph
from warmfm.schemas.hyperparameters import Hyperparameters

_DEFAULT_COMPONENT_COUNT = Hyperparameters().no_components


class ModelArtifacts(NamedTuple):
    """The arrays that only a full retrain changes.

    Attributes:
        mean_item_vector: float32 [components], weighted by popularity.
        moments: float32 [2, components, components], the item vectors' covariance and its inverse.
        graph: the item-kNN graph.
        signal_arrays: what the signals fitted, by name.
        ranking_model: combines the signals into a score.
    """

    mean_item_vector: Array
    moments: Array
    graph: ItemGraph
    signal_arrays: dict[str, Array]
    ranking_model: RankingModel

    @classmethod
    def create_default(cls, component_count: int = _DEFAULT_COMPONENT_COUNT) -> Self:
        moments = np.stack([np.eye(component_count, dtype=np.float32)] * 2)
        mean = np.zeros(component_count, np.float32)
        return cls(mean, moments, create_empty_graph(), {}, build_default_model())

    def to_bytes(self) -> bytes:
        """Serialize as an npz file. Its array names are part of the storage format."""
        file = io.BytesIO()
        np.savez(
            file,
            allow_pickle=False,
            mean=self.mean_item_vector,
            moments=self.moments,
            spans=self.graph.edge_ranges,
            others=self.graph.targets,
            edges=self.graph.weights,
            **self.signal_arrays,
            **self.ranking_model.to_arrays(),
        )
        return file.getvalue()

    @classmethod
    def from_file(cls, file: io.BytesIO | mmap.mmap) -> Self:
        with np.load(cast(BinaryIO, file)) as archive:
            arrays = dict(archive)
        mean = arrays.pop("mean")
        moments = arrays.pop("moments")
        graph = ItemGraph(arrays.pop("spans"), arrays.pop("others"), arrays.pop("edges"))
        ranking_model = RankingModel.pop_from_arrays(arrays)
        return cls(mean, moments, graph, arrays, ranking_model)


def compute_item_moments(vectors: Array, popularity: Array) -> tuple[Array, Array]:
    """Return the `mean_item_vector` and regularized `moments` of `vectors`, [items, components]."""
    weights = (popularity / popularity.sum()).astype(np.float32)
    mean = weights @ vectors
    covariance = ((vectors - mean).T * weights @ (vectors - mean)).astype(np.float64)
    identity = np.eye(len(mean))
    covariance += (0.1 * np.trace(covariance) / len(mean) + 1e-6) * identity
    return mean, np.stack([covariance, np.linalg.inv(covariance)]).astype(np.float32)
