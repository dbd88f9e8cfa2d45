"""The task pool without a cluster, and what it would send to one."""

import pickle
from functools import lru_cache, partial

import numpy as np
import pytest
from pydantic import ValidationError
from sqlalchemy import make_url
from warmfm.config import Config
from warmfm.dataset.arrays import GrowableArray
from warmfm.errors import ClusterError
from warmfm.processes import map_in_threads
from warmfm.storage.connection import create_database_engine
from warmfm.tasks import pool
from warmfm.tasks.ray_worker import run_task
from warmfm.tasks.serialization import deserialize_function, serialize_function
from warmfm_kernels.item_knn import find_neighbors

from tests.ray_cluster import reserve_closed_address

DATABASE_URL = "postgresql://warmfm:password@127.0.0.1/warmfm"


def copy_function(function):
    segments = serialize_function(function)
    for segment in segments:
        segment.data.flags.writeable = False  # as in Ray's object store
    return deserialize_function(segments)


@pytest.mark.parametrize("local_map", [map, partial(map_in_threads, thread_count=3)])
def test_results_are_in_the_order_of_the_tasks(local_map):
    assert list(pool.map_tasks(str, range(20), local_map)) == list(map(str, range(20)))


def test_local_task_runs_only_when_its_result_is_requested():
    calls = []
    task_pool = pool.TaskPool(calls.append)
    task_pool.submit("unused")
    task_pool.submit("used")()
    assert calls == ["used"]


def test_copy_of_a_local_callback_does_nothing():
    calls = []
    callback = pool.LocalCallback(lambda value: calls.append(value))
    callback("original")
    pickle.loads(pickle.dumps(callback))("copy")
    assert calls == ["original"]


@pytest.mark.parametrize("length", [10, 100_000])
def test_copied_arrays_are_writable_aligned_and_private(length):
    array = np.arange(length, dtype=np.float32)
    growable = GrowableArray(np.int32)
    growable.extend(range(length))
    copied_array, copied_growable = copy_function(lambda _: (array, growable))(None)
    assert np.array_equal(copied_array, array)
    assert copied_array.ctypes.data % 64 == 0
    copied_array[0] = copied_growable.array[0] = 7
    assert copied_growable.grow(length + 1)[[0, -2, -1]].tolist() == [7, length - 1, 0]
    assert array[0] == growable.array[0] == 0


def test_copied_closure_keeps_its_kernels_and_caches():
    @lru_cache(3)
    def get_kernel(_):
        return find_neighbors

    copied_function = copy_function(get_kernel)
    assert copied_function(None) is find_neighbors
    assert copied_function.cache_info().maxsize == 3


@pytest.mark.parametrize(
    "create_value",
    [
        create_database_engine,
        make_url,
        lambda url: Config(database_url=url),
        lambda url: Config(database_url=url).database_url,
    ],
)
def test_function_that_refers_to_credentials_is_refused(create_value):
    values = {"nested": [create_value(DATABASE_URL)]}
    with pytest.raises(TypeError, match="can hold credentials"):
        serialize_function(lambda _: values)


def test_missing_extra_is_reported(monkeypatch):
    monkeypatch.setattr(pool, "find_spec", lambda _: None)
    with (
        reserve_closed_address() as address,
        pytest.raises(ClusterError, match="Ray is not installed"),
        pool.use_cluster(address),
    ):
        pass


def test_unreachable_cluster_is_reported():
    with (
        reserve_closed_address() as address,
        pytest.raises(ClusterError, match=f"WARMFM_RAY_ADDRESS={address}: .*refused"),
        pool.use_cluster(address),
    ):
        pass


@pytest.mark.parametrize("address", ["auto", "ray://head:10001", "head", "head:0", "head:70000"])
def test_address_must_be_host_and_port(address):
    with pytest.raises(ValidationError, match="HOST:PORT"):
        Config(ray_address=address)
    assert Config(ray_address="[::1]:6379").ray_address == "[::1]:6379"


def test_map_submits_a_bounded_number_of_tasks_ahead():
    tasks = iter(range(100))
    assert next(pool.TaskPool(str).map(tasks)) == "0"
    assert next(tasks, None) == pool._PENDING_TASKS_PER_WORKER


def test_worker_refuses_the_task_of_another_version():
    with pytest.raises(ImportError, match="another version"):
        run_task("other", "id", serialize_function(str), pickle.dumps(1))
