"""When snapshots are built, on a simulated clock."""

import subprocess
import sys
from uuid import UUID

import pytest
from warmfm.schemas.event_log import LogCursor
from warmfm.snapshots.header import SnapshotHeader
from warmfm.snapshots.paths import ERASURE_TIMEOUT_SECONDS, MIN_LOG_POSITIONS
from warmfm.snapshots.schedule import BuildSchedule, DatabaseState
from warmfm.storage.models import ModelVersion

MODEL = ModelVersion(1, 50_000, 0, 50_000, 0, UUID(int=0))
STATE = DatabaseState(50_000, MODEL, "settings")


def make_header(state):
    return SnapshotHeader(
        cursor=LogCursor(state.head_position, ""),
        compacted_position=state.head_position,
        model=state.model,
        settings_hash=state.settings_hash,
    )


def list_build_times(get_state, build_seconds=2, has_deletion=False, duration_seconds=3600):
    """Simulate a snapshot of `STATE` that was completed at time 0, and return later start times."""
    schedule = BuildSchedule(-100)
    schedule.record_build(0, build_seconds)
    header = make_header(STATE)
    build_times = []
    now = 0
    while now < duration_seconds:
        if schedule.should_build(now, get_state(now), header, has_deletion):
            build_times.append(now)
            header = make_header(get_state(now))
            now += build_seconds
            schedule.record_build(now, build_seconds)
        now += 1
    return build_times


def simulate_traffic(positions_per_second, stop_time=10**9):
    return lambda now: STATE._replace(
        head_position=50_000 + positions_per_second * min(now, stop_time)
    )


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, []),
        ({"head_position": 60_000}, [18]),
        ({"model": MODEL._replace(id=2)}, [18]),
        ({"settings_hash": "other"}, [18]),
        ({"head_position": 50_001}, [120]),
        ({"model": MODEL._replace(step=1)}, [120]),
    ],
)
def test_one_change_leads_to_one_build(fields, expected):
    assert list_build_times(lambda now: STATE._replace(**fields)) == expected


@pytest.mark.parametrize(("position", "expected"), [(-1, False), (0, True)])
def test_tiny_log_has_no_snapshot(position, expected):
    schedule = BuildSchedule(0)
    state = STATE._replace(head_position=MIN_LOG_POSITIONS + position)
    assert not schedule.should_build(0, state, None, False)
    assert schedule.should_build(100, state, None, False) == expected


def test_bulk_load_is_built_soon_after_it_ends():
    assert list_build_times(simulate_traffic(100_000, stop_time=40)) == [44]


def test_light_steady_traffic_is_built_every_ten_minutes():
    assert list_build_times(simulate_traffic(1), duration_seconds=1300) == [601, 1204]


@pytest.mark.parametrize("build_seconds", [2, 30, 150])
@pytest.mark.parametrize("has_deletion", [False, True])
def test_build_duty_cycle_is_limited_to_a_tenth(build_seconds, has_deletion):
    build_times = list_build_times(simulate_traffic(5_000), build_seconds, has_deletion)
    assert 0 < len(build_times) * build_seconds <= 360


def test_erasure_shortens_a_cooldown_that_would_pass_the_deadline():
    first_time, *_ = list_build_times(lambda now: STATE, build_seconds=600, has_deletion=True)
    assert first_time + 600 < ERASURE_TIMEOUT_SECONDS


def test_failures_back_off():
    schedule = BuildSchedule(0)
    attempt_times = []
    for now in range(2000):
        if schedule.should_build(now, STATE, None, False):
            attempt_times.append(now)
            schedule.record_result(now, is_success=False)
    assert attempt_times == [10, 40, 100, 220, 460, 940, 1540]


def test_supervisor_imports_no_numba():
    code = "import sys, warmfm.server.serve; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
