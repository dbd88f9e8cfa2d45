"""The sequence encoder's kernels and gradients, against a slow float64 reference."""

import numpy as np
import pytest
from warmfm.dataset.entities import EntityStore
from warmfm.features.metadata import EmbeddingRows
from warmfm.features.sequence_rows import SequenceRowMap
from warmfm.model.sequence_network import Negatives, Network, compute_gradients
from warmfm.retrieval import sequence_index
from warmfm.retrieval.sequence_index import SequenceIndex
from warmfm_kernels.event_sequence import EventSequence
from warmfm_kernels.sequence_encoder import (
    COMPONENT_COUNT,
    CONTEXT_LENGTH,
    DECAYS,
    EPSILON,
    NETWORK_ROW_COUNT,
    NETWORK_STOPS,
    ROW_WIDTH,
)
from warmfm_kernels.sequence_training import (
    IS_TARGET,
    STARTS_STEP,
    STARTS_WINDOW,
    BatchEvents,
    apply_adagrad_steps,
)

ITEM_COUNT = 200
# Each window is (steps of context, steps of targets), and each step a list of items.
WINDOWS = [
    ([[0]], [[1], [2], [1]]),
    ([[3, 4], [5]], [[6, 7, 3], [8, 8]]),
    ([[9], [10], [0], [11]], [[12]]),
]


def make_table(seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(0, 0.2, (NETWORK_ROW_COUNT + ITEM_COUNT, ROW_WIDTH)).astype(np.float32)


def normalize_vector(vector):
    return vector / np.sqrt(np.mean(vector**2) + float(EPSILON))


def compute_reference_query(table, steps, masks=None):
    network = Network.from_table(table)
    items = [item for step in steps for item in step]
    ages = np.array([len(steps) - 1 - index for index, step in enumerate(steps) for _ in step])
    inputs = np.array([normalize_vector(table[NETWORK_ROW_COUNT + item, :-1]) for item in items])
    if masks is not None:
        inputs *= masks[: len(items)]
    weights = DECAYS.astype(float)[:, None] ** ages
    averages = weights @ inputs / np.sqrt(weights.sum(axis=1, keepdims=True))
    hidden = np.maximum(averages.ravel() @ network.hidden_weights + network.hidden_biases, 0)
    combined = (averages * network.average_gains).sum(axis=0) + hidden @ network.output_weights
    return normalize_vector(combined) * network.output_gains


def compute_reference_loss(table, masks, negatives):
    loss = 0
    item_table = table[NETWORK_ROW_COUNT:]
    for context, targets in WINDOWS:
        for index, step in enumerate(targets):
            history = context + targets[:index]
            query = compute_reference_query(table, history, masks)
            scores = item_table[:, :-1] @ query + item_table[:, -1]
            is_unseen = ~np.isin(negatives.indices, np.concatenate([*history, step]))
            total = np.exp(scores[negatives.indices] + negatives.log_weights)[is_unseen].sum()
            loss += np.log1p(total / np.exp(scores[step])).sum() / np.sqrt(len(step))
        masks = masks[sum(map(len, context + targets)) :]
    return loss


def make_batch_events(rng):
    slots, flags = [], []
    for context, targets in WINDOWS:
        for index, step in enumerate(context + targets):
            target_flag = IS_TARGET * (index >= len(context))
            flags.append(target_flag | STARTS_STEP | STARTS_WINDOW * (index == 0))
            flags += [target_flag] * (len(step) - 1)
            slots += step
    masks = ((rng.random((len(slots), COMPONENT_COUNT)) > 0.2) / 0.8).astype(np.float32)
    return BatchEvents(np.array(slots), np.array(flags, np.uint8), np.arange(len(slots)), masks)


def test_loss_and_gradients_match_finite_differences():
    rng = np.random.default_rng(1)
    table = make_table()
    events = make_batch_events(rng)
    negatives = Negatives(np.arange(1, 40, 2), rng.random(20).astype(np.float32))
    result = compute_gradients(
        Network.from_table(table), table[NETWORK_ROW_COUNT:], events, negatives
    )

    def compute_loss(offset):
        shifted_table = table.astype(float) + offset.reshape(table.shape)
        return compute_reference_loss(shifted_table, events.dropout_masks, negatives)

    assert result.loss == pytest.approx(compute_loss(np.zeros(table.size)), rel=1e-3)
    gradients = np.concatenate([result.network, result.items]).ravel()
    item_starts = (NETWORK_ROW_COUNT + np.arange(16)) * ROW_WIDTH
    parameter_ranges = [
        *zip((0, *NETWORK_STOPS), NETWORK_STOPS, strict=False),
        *((start, start + COMPONENT_COUNT) for start in item_starts),
        *((start + COMPONENT_COUNT, start + ROW_WIDTH) for start in item_starts),
    ]
    for start, stop in parameter_ranges:
        direction = np.zeros(table.size)
        direction[start:stop] = rng.normal(size=stop - start)
        expected = (compute_loss(1e-7 * direction) - compute_loss(-1e-7 * direction)) / 2e-7
        tolerance = 2e-3 * float(np.linalg.norm(gradients[start:stop])) + 1e-4
        assert gradients @ direction == pytest.approx(expected, abs=tolerance), (start, stop)


def test_gradients_are_zero_when_every_negative_is_in_the_history():
    table = make_table()
    flags = np.array([STARTS_WINDOW | STARTS_STEP, STARTS_STEP | IS_TARGET], np.uint8)
    masks = np.ones((1, COMPONENT_COUNT), np.float32)
    events = BatchEvents(np.arange(2), flags, np.zeros(2, int), masks)
    negatives = Negatives(np.arange(2), np.zeros(2, np.float32))
    result = compute_gradients(
        Network.from_table(table), table[NETWORK_ROW_COUNT:], events, negatives
    )
    for value in result:
        np.testing.assert_allclose(value, 0, atol=1e-20)


def test_adagrad_step_matches_reference():
    values, gradients = make_table(0)[:5], make_table(1)[:2]
    accumulators = np.full_like(values, 2)
    rows = np.array([3, 1])
    expected_values, expected_accumulators = values.copy(), accumulators.copy()
    expected_accumulators[rows] += gradients**2
    expected_values[rows] -= 0.5 * gradients / np.sqrt(expected_accumulators[rows])
    apply_adagrad_steps(values, accumulators, rows, gradients, np.float32(0.5))
    np.testing.assert_allclose(values, expected_values, atol=1e-6)
    np.testing.assert_allclose(accumulators, expected_accumulators, rtol=1e-6)


def make_index(table):
    """Item i has the i-th item row. The item ITEM_COUNT has no row."""
    items = EntityStore()
    items.add_ids([str(item) for item in range(ITEM_COUNT + 1)])
    row_map = SequenceRowMap(items)
    row_map.allocate_rows(np.arange(ITEM_COUNT))
    index = SequenceIndex(row_map)
    index.write_rows(EmbeddingRows(np.arange(len(table)), table))
    return index


def make_sequence(items, times):
    weights = np.ones(len(items), np.float32)
    return EventSequence(np.array(items, np.int32), weights, np.array(times, float))


@pytest.mark.parametrize(
    ("items", "times", "expected_steps"),
    [
        ([7], [1], [[7]]),
        ([1, 2, 3, 1], [5, 6, 6, 7], [[1], [2, 3], [1]]),
        ([1, 2, 3, 4, 5], [-np.inf, -np.inf, 6, np.inf, np.inf], [[1, 2], [3], [4], [5]]),
        ([1, ITEM_COUNT, 2, ITEM_COUNT], [1, 2, 3, 4], [[1], [2]]),
        (range(100), range(100), [[item] for item in range(100 - CONTEXT_LENGTH, 100)]),
    ],
)
def test_query_vector_matches_reference(items, times, expected_steps):
    table = make_table()
    vector = make_index(table).encode_sequence(make_sequence(items, times))
    expected = compute_reference_query(table.astype(float), expected_steps)
    np.testing.assert_allclose(vector, expected, atol=1e-5)


@pytest.mark.parametrize("items", [[], [ITEM_COUNT]])
def test_sequence_without_known_items_gives_zero_inputs(items):
    index = make_index(make_table())
    vector = index.encode_sequence(make_sequence(items, [1] * len(items)))
    inputs = np.ones((2, 4), np.float32)[:, :3]
    index.write_inputs(vector, np.array([0, 5], np.int32), inputs)
    assert not len(vector)
    assert not inputs.any()


def test_inputs_match_reference():
    table = make_table()
    vector = make_table(1)[0, :-1].copy()
    inputs = np.ones((2, 4), np.float32)[:, :3]
    make_index(table).write_inputs(vector, np.array([ITEM_COUNT, 5], np.int32), inputs)
    row = table[NETWORK_ROW_COUNT + 5]
    expected = [[0, 0, 0], [row[:-1] @ vector + row[-1], row[-1], 1]]
    np.testing.assert_allclose(inputs, expected, atol=1e-6)


@pytest.mark.parametrize("scanned_count", [64, 1_000])
def test_scan_returns_the_best_eligible_items(scanned_count, monkeypatch):
    monkeypatch.setattr(sequence_index, "MAX_SCANNED_ITEMS", scanned_count)
    table = make_table()
    vector = make_table(1)[0, :-1].copy()
    scores = (table[NETWORK_ROW_COUNT:] @ np.append(vector, 1))[:scanned_count]
    ranking = np.argsort(-scores).astype(np.int32)
    adjustments = np.zeros(256, np.float32)
    adjustments[ranking[0]] = -np.inf
    excluded_items = np.array([ranking[1], ITEM_COUNT - 1, ITEM_COUNT], np.int32)
    items, top_scores = make_index(table).find_top_items(vector, adjustments, excluded_items, 12)
    assert len(set(items)) == 12
    assert set(ranking[2:8]) <= set(items) <= set(ranking[2:24])
    np.testing.assert_allclose(top_scores, scores[items], atol=0.15)
