"""Results and outcomes of given samples, and the assignment of users."""

import json

import numpy as np
import pytest
from scipy import integrate, stats
from warmfm.dataset.vocabulary import hash_name
from warmfm.experiments import statistics
from warmfm.experiments.assignment import TrafficSplit, VariantOverride, VariantOverrides
from warmfm.experiments.results import Sample, compute_results
from warmfm.schemas.event_log import UserReset
from warmfm.schemas.experiment_results import METRICS
from warmfm.schemas.experiments import ExperimentDefinition

DAY_SECONDS = 86_400


def make_sample(user_count, revenues=(), clicks=()):
    values = np.array(clicks, float), np.ones(len(revenues)), np.array(revenues, float)
    return Sample(user_count, dict(zip(METRICS, values, strict=True)))


def compute(*samples, elapsed_seconds=DAY_SECONDS, **fields):
    variants = {name: {} for name in "abcd"[: len(samples)]}
    definition = ExperimentDefinition(scenario="home", variants=variants, **fields)
    results = compute_results(definition, samples, elapsed_seconds)
    return json.loads(json.dumps(results, allow_nan=False))


def get_revenue(results, variant="b"):
    return results["variants"][variant]["metrics"]["revenue_per_user"]


def test_means_and_lifts_of_a_small_sample_are_exact():
    results = compute(make_sample(4, [10, 30], [1]), make_sample(5, [25, 75, 0], [2, 3]))
    metrics = results["variants"]["b"]["metrics"]
    assert [metrics[name]["mean"] for name in METRICS] == [1, 0.6, 20]
    assert [metrics[name]["lift"] for name in METRICS] == pytest.approx([3, 0.2, 1])
    for metric in metrics.values():
        assert -1 <= metric["interval"][0] < metric["lift"] < metric["interval"][1]
        assert not metric["significant"]
    assert get_revenue(results, "a")["mean"] == 10
    assert get_revenue(results, "a")["lift"] is None
    assert (results["outcome"], results["days_left"]) == ("not_enough_data", None)


@pytest.mark.parametrize(
    ("control", "variant"),
    [
        (make_sample(0), make_sample(0)),
        (make_sample(0), make_sample(3, [5])),
        (make_sample(3, [5]), make_sample(0)),
        (make_sample(1, [1]), make_sample(1, [1e30])),
        (make_sample(9), make_sample(9)),
        (make_sample(3, [10] * 3), make_sample(3, [11] * 3)),
        (make_sample(3), make_sample(3, [11] * 3)),
        (make_sample(3, [-5, -1]), make_sample(3, [-2, 4])),
        (make_sample(30, [1e-300] * 30), make_sample(30, [1e-300] * 30)),
    ],
)
def test_degenerate_samples_give_finite_results_and_no_winner(control, variant):
    results = compute(control, variant)
    assert results["outcome"] == "not_enough_data"
    assert not any(entry["significant"] for entry in results["variants"]["b"]["metrics"].values())


def test_zero_variance_gives_an_interval_of_positive_width():
    lower, upper = get_revenue(compute(*[make_sample(50, [10] * 50)] * 2))["interval"]
    assert -0.1 < lower < -0.03 and 0.03 < upper < 0.1


def test_a_mean_of_zero_can_lose():
    results = compute(make_sample(200), make_sample(200, [10] * 80))
    assert results["winner"] == "b"
    assert get_revenue(results)["lift"] is get_revenue(results)["interval"] is None
    results = compute(make_sample(200, [10] * 80), make_sample(200))
    assert (results["outcome"], get_revenue(results)["lift"]) == ("loser", -1)


@pytest.mark.parametrize("buyer_count", [5, 30, 1_000])
def test_one_huge_order_makes_no_winner(buyer_count):
    revenues = [20.0] * buyer_count
    results = compute(make_sample(5_000, revenues), make_sample(5_000, [*revenues, 1e6]))
    assert get_revenue(results)["mean"] == (20 * buyer_count + 1e6) / 5_000
    assert not get_revenue(results)["significant"]


def test_one_huge_order_hides_no_winner():
    results = compute(make_sample(5_000, [20] * 200 + [1e6]), make_sample(5_000, [20] * 400))
    assert results["winner"] == "b"
    assert (get_revenue(results, "a")["cap"], get_revenue(results, "a")["capped_users"]) == (60, 1)
    assert get_revenue(results)["lift"] == pytest.approx(8_000 / 4_060 - 1)


def test_the_outcome_follows_the_primary_metric():
    samples = make_sample(900, [9] * 50, [1] * 100), make_sample(900, [9] * 50, [1] * 300)
    assert compute(*samples)["outcome"] == "not_enough_data"
    assert compute(*samples, metric="clicks_per_user")["outcome"] == "winner"
    results = compute(make_sample(900, clicks=[1] * 100), make_sample(900, clicks=[1] * 300))
    assert (results["metric"], results["outcome"]) == ("clicks_per_user", "winner")


def test_one_losing_variant_does_not_end_the_experiment():
    results = compute(*(make_sample(900, [9] * count) for count in (200, 50, 200)))
    outcomes = [variant["outcome"] for variant in results["variants"].values()]
    assert outcomes == [None, "loser", "not_enough_data"]
    assert results["outcome"] == "not_enough_data"


def test_a_mismatch_suppresses_the_winner():
    results = compute(make_sample(1_200, [9] * 50), make_sample(800, [9] * 300))
    assert results["sample_ratio_mismatch"]
    assert (results["outcome"], results["winner"]) == ("sample_ratio_mismatch", None)


def test_the_forecast_is_when_the_minimum_lift_becomes_detectable():
    def compute_day(day, lift=0):
        return compute(
            make_sample(round(1_000 * day), [9] * round(100 * day)),
            make_sample(round(1_000 * day), [9] * round(100 * day * (1 + lift))),
            elapsed_seconds=day * DAY_SECONDS,
        )

    last_day = 2 + compute_day(2)["days_left"]
    assert compute_day(0.98 * last_day)["outcome"] == "not_enough_data"
    assert compute_day(1.02 * last_day)["outcome"] == "no_difference"
    assert compute_day(last_day, lift=0.1)["outcome"] == "winner"
    assert compute_day(last_day, lift=0.09)["outcome"] == "no_difference"


def test_the_boundary_is_where_the_mixture_likelihood_ratio_reaches_its_threshold():
    information = statistics.compute_required_information(0.2, alpha=0.05)
    estimate = stats.norm(np.log(1.2), information**-0.5)
    mixture, _ = integrate.quad(lambda x: estimate.pdf(x) * stats.norm.pdf(x, 0, 0.25), -1, 1)
    assert mixture / estimate.pdf(0) == pytest.approx(1 / 0.05)


def test_splits_follow_the_weights_and_are_independent():
    first, second = TrafficSplit(1, [1, 3, 6]), TrafficSplit(2, [1, 1])
    counts = np.zeros((3, 2))
    for user_id in map(str, range(20_000)):
        counts[first.get_variant_index(user_id), second.get_variant_index(user_id)] += 1
    expected_counts = 20_000 * np.outer([0.1, 0.3, 0.6], [0.5, 0.5])
    assert stats.chisquare(counts.ravel(), expected_counts.ravel()).pvalue > 0.001


def test_more_variants_widen_each_interval():
    samples = [make_sample(900, [9] * count) for count in (200, 220, 200)]
    lower, upper = get_revenue(compute(*samples[:2]))["interval"]
    corrected_lower, corrected_upper = get_revenue(compute(*samples))["interval"]
    assert corrected_lower < lower < upper < corrected_upper


@pytest.mark.parametrize(("counts", "expected"), [((100, 300, 500), "c"), ((100, 500, 300), "b")])
def test_the_best_of_several_winners_wins(counts, expected):
    results = compute(*(make_sample(900, [9] * count) for count in counts))
    assert [results["variants"][name]["outcome"] for name in "bc"] == ["winner", "winner"]
    assert results["winner"] == expected


@pytest.mark.parametrize("is_erasure", [False, True])
def test_only_an_erasure_removes_an_inherited_variant(is_erasure):
    split = TrafficSplit(0, [1, 1])
    inherited_index = 1 - split.get_variant_index("u")
    overrides = VariantOverrides()
    overrides.apply_changes([VariantOverride(1, "u", inherited_index)])
    overrides.apply_changes([], [UserReset(1, hash_name("u"), is_erasure)])
    assert (overrides.get_variant_index(1, split, "u") != inherited_index) == is_erasure
