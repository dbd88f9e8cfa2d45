"""When a retrain can keep what an earlier validation run chose and learned.

The hyperparameters and the ranking model describe the kind of data, which changes much more slowly
than the embeddings and the counts do. Choosing them takes most of a retrain's time.
"""

import time
from typing import Any, NamedTuple

import numpy as np
from warmfm_kernels.jit import Array

from warmfm.dataset.dataset import Dataset
from warmfm.features.metadata import ModelMetadata, ValidationRecord
from warmfm.ranking.model import RankingModel
from warmfm.recommender.artifacts import ModelArtifacts
from warmfm.schemas.hyperparameters import Hyperparameters
from warmfm.schemas.timestamps import SECONDS_PER_DAY
from warmfm.signals.popularity import NEW_ITEM_OFFSETS_ARTIFACT, UNSOLD_ITEM_OFFSET_ARTIFACT
from warmfm.training import splits

MIN_INTERACTION_COUNT = 50_000  # with fewer, a validation run is short, and its result is noisy
MAX_SIZE_RATIO = 1.1  # at 1.25, one dataset lost 2% of its NDCG
MAX_AGE_SECONDS = 7 * SECONDS_PER_DAY


class ActivePipeline(NamedTuple):
    """What the last validation run chose and learned for the model in service.

    Attributes:
        calibration: the cold-start artifacts of `PopularitySignal`.
        record: None if the model had too little data for a validation run, or is of format 0001.
    """

    hyperparameters: Hyperparameters
    ranking_model: RankingModel
    calibration: dict[str, Array]
    record: ValidationRecord | None

    @classmethod
    def from_model(cls, metadata: ModelMetadata, artifacts: ModelArtifacts) -> ActivePipeline:
        calibration = {
            name: array
            for name, array in artifacts.signal_arrays.items()
            if name in (NEW_ITEM_OFFSETS_ARTIFACT, UNSOLD_ITEM_OFFSET_ARTIFACT)
        }
        return cls(
            metadata.hyperparameters, artifacts.ranking_model, calibration, metadata.validation
        )


def create_validation_record(dataset: Dataset, summary: dict[str, Any]) -> ValidationRecord:
    return ValidationRecord(
        time=time.time(),
        settings_fingerprint=dataset.settings_fingerprint,
        has_time_order=splits.has_time_order(dataset),
        sizes=_measure_sizes(dataset),
        summary=summary,
    )


def is_validation_reusable(record: ValidationRecord, dataset: Dataset) -> bool:
    """Return whether `dataset` is still much like the one that `record` describes."""
    if record.sizes["interactions"] < MIN_INTERACTION_COUNT:
        return False
    current = create_validation_record(dataset, {})
    ratios = [(size + 1) / (record.sizes[name] + 1) for name, size in current.sizes.items()]
    return (
        current.time - record.time < MAX_AGE_SECONDS
        and current.settings_fingerprint == record.settings_fingerprint
        and current.has_time_order == record.has_time_order
        and all(1 / MAX_SIZE_RATIO < ratio < MAX_SIZE_RATIO for ratio in ratios)
    )


def _measure_sizes(dataset: Dataset) -> dict[str, int]:
    """The token counts reveal features that were added to existing records, or removed."""
    sizes = {"interactions": len(dataset.interactions)}
    for name, entities in ("item", dataset.items), ("user", dataset.users):
        indices = np.flatnonzero(entities.slots.array)
        sizes[f"{name}_records"] = len(indices)
        sizes[f"{name}_tokens"] = int(entities.count_tokens(indices).sum())
    return sizes
