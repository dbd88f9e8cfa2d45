"""The driver's side of a Ray cluster. Ray itself reruns the tasks of a node that dies."""

import logging
import pickle
import socket
import time
import uuid
from collections.abc import Callable
from concurrent.futures import wait
from functools import cache
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from warmfm.errors import ClusterError, summarize_error
from warmfm.fingerprint import CODE_FINGERPRINT
from warmfm.processes import run_in_daemon_thread
from warmfm.tasks.ray_worker import run_task
from warmfm.tasks.serialization import serialize_function

_TCP_TIMEOUT_SECONDS = 5
_CONNECT_TIMEOUT_SECONDS = 30
_NO_WORKER_TIMEOUT_SECONDS = 60  # allows a node to restart
_POLL_SECONDS = 0.25
_MAX_RETRIES = 5

_remote_run_task = ray.remote(run_task)


class RayCluster:
    def __init__(self, address: str) -> None:
        try:
            _connect_driver(address)
        except Exception as error:  # Ray's connection errors share no base class
            raise ClusterError(
                f"Cannot connect to the Ray cluster at WARMFM_RAY_ADDRESS={address}: "
                f"{summarize_error(error)}"
            ) from error
        if not _list_node_cpu_counts():
            raise ClusterError(f"No node of the Ray cluster at {address} has a CPU for tasks.")

    def count_workers(self, thread_count: int) -> int:
        task_cpu_count = _select_task_cpu_count(thread_count)
        return sum(cpu_count // task_cpu_count for cpu_count in _list_node_cpu_counts())

    def upload_function(self, function: Callable[[Any], Any], thread_count: int) -> RemoteFunction:
        return RemoteFunction(function, _select_task_cpu_count(thread_count))


class RemoteFunction:
    """A task function in the object store of the driver's node, which outlives the workers."""

    def __init__(self, function: Callable[[Any], Any], cpu_count: int) -> None:
        self._id = uuid.uuid4().hex
        self._cpu_count = cpu_count
        self._pending_references = set[Any]()
        try:
            self._segments = ray.put(serialize_function(function))
        except RayError as error:
            raise ClusterError(
                f"Ray cannot store the tasks' data: {summarize_error(error)}"
            ) from error

    def submit(self, task: Any) -> Any:
        """Start `task`, and return the reference to its result."""
        reference = _remote_run_task.options(
            num_cpus=self._cpu_count, max_retries=_MAX_RETRIES
        ).remote(CODE_FINGERPRINT, self._id, self._segments, pickle.dumps(task))
        self._pending_references.add(reference)
        return reference

    def wait_for_result(self, reference: Any, on_wait: Callable[[], None]) -> Any:
        last_feasible_time = time.monotonic()
        while not ray.wait([reference], timeout=_POLL_SECONDS)[0]:
            on_wait()
            if max(_list_node_cpu_counts(), default=0) >= self._cpu_count:
                last_feasible_time = time.monotonic()
            elif time.monotonic() - last_feasible_time > _NO_WORKER_TIMEOUT_SECONDS:
                raise ClusterError(
                    f"For {_NO_WORKER_TIMEOUT_SECONDS} seconds, the Ray cluster has had no node "
                    f"with the {self._cpu_count} CPUs of a task."
                )
        self._pending_references.discard(reference)
        try:
            result, task_error = pickle.loads(ray.get(reference))
        except RayTaskError as error:
            raise ClusterError(
                f"A Ray worker cannot run warmfm's tasks: {summarize_error(error.cause)}. "
                "Install the same version of warmfm and of its libraries on every node."
            ) from error
        except RayError as error:
            raise ClusterError(
                f"Ray could not complete a task in {_MAX_RETRIES + 1} attempts: "
                f"{summarize_error(error)}"
            ) from error
        if task_error:
            raise task_error
        return result

    def cancel_tasks(self) -> None:
        # Without `force`, Ray raises KeyboardInterrupt in a worker that it then reuses.
        while self._pending_references:
            ray.cancel(self._pending_references.pop(), force=True)


@cache
def _connect_driver(address: str) -> None:
    """`ray.init` has no timeout, and retries an address for many minutes."""
    host, _, port = address.rpartition(":")
    socket.create_connection((host.strip("[]"), int(port)), _TCP_TIMEOUT_SECONDS).close()
    connection = run_in_daemon_thread(
        lambda: ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    )
    wait([connection], _CONNECT_TIMEOUT_SECONDS)
    if not connection.done():
        raise TimeoutError(
            f"no answer within {_CONNECT_TIMEOUT_SECONDS} seconds. The address must be that of the "
            "head node's GCS server, and this machine must have joined with `ray start`."
        )
    connection.result()


def _list_node_cpu_counts() -> list[int]:
    """Return the number of CPUs of each live node that has any."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    cpu_counts = [int(node["Resources"].get("CPU", 0)) for node in nodes if node["Alive"]]
    return [cpu_count for cpu_count in cpu_counts if cpu_count]


def _select_task_cpu_count(thread_count: int) -> int:
    """A task must fit on every node, so that any node can take it over."""
    return min([thread_count, *_list_node_cpu_counts()])
