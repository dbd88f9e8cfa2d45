"""The parent process, which supervises the workers, the trainer, snapshots and Postgres."""

import signal
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import structlog
from prometheus_client.multiprocess import mark_process_dead
from sqlalchemy import Engine

from warmfm.config import Config
from warmfm.embedded_postgres import binaries, lifecycle
from warmfm.errors import InvalidInput, WarmfmError
from warmfm.server import admin_key, entrypoints, logging_config
from warmfm.server.supervisor import SupervisedProcess, start_child_process, stop_processes
from warmfm.snapshots.paths import SnapshotPaths
from warmfm.snapshots.scheduler import SnapshotScheduler
from warmfm.storage.connection import get_database_url, open_database

_POLL_INTERVAL_SECONDS = 0.2
_POSTGRES_RETRY_SECONDS = 2

log = structlog.get_logger()


def create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise InvalidInput(
            f"cannot listen on {host} port {port}: {reason}. Choose another with --port or --host."
        ) from None


def get_listener_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run_server(
    config: Config,
    listener: socket.socket,
    worker_count: int = 1,
    with_trainer: bool = True,
    extend_app: entrypoints.AppExtension | None = None,
) -> None:
    """Run until SIGTERM or SIGINT, then finish the requests that were accepted."""
    logging_config.configure_logging(config.log_level, "serve")
    key = admin_key.load_admin_key(config)
    _log_pending_download(config)
    with (
        open_database(config) as engine,
        TemporaryDirectory(prefix="warmfm-metrics-") as metrics_directory,
    ):
        if not config.admin_key:
            log.info("admin key", file=str(admin_key.get_key_path(config)))
        log.info("listening", url=get_listener_url(listener))
        run_api_worker = partial(
            entrypoints.run_api,
            get_database_url(engine),
            config.data_dir,
            config.log_level,
            listener,
            key,
            Path(metrics_directory),
            extend_app,
        )
        processes = [
            SupervisedProcess(f"api-{index + 1}", run_api_worker) for index in range(worker_count)
        ]
        if with_trainer:
            processes.append(create_trainer_process(engine, config))
        on_exit = partial(mark_process_dead, path=metrics_directory)
        with _create_snapshot_scheduler(engine, config).run_in_background():
            _supervise_processes(config, processes, on_exit, listener.close)


def run_trainer_only(config: Config) -> None:
    logging_config.configure_logging(config.log_level, "serve")
    _log_pending_download(config)
    with (
        open_database(config) as engine,
        _create_snapshot_scheduler(engine, config).run_in_background(),
    ):
        _supervise_processes(config, [create_trainer_process(engine, config)])


def create_trainer_process(
    engine: Engine, config: Config, *, writes_snapshots: bool = True
) -> SupervisedProcess:
    arguments = get_database_url(engine), config.data_dir, config.log_level, writes_snapshots
    return SupervisedProcess("trainer", partial(entrypoints.run_trainer, *arguments))


def _log_pending_download(config: Config) -> None:
    if binaries.is_download_pending(config):
        log.info("downloading postgres", directory=str(config.cache_dir))


def _create_snapshot_scheduler(engine: Engine, config: Config) -> SnapshotScheduler:
    arguments = get_database_url(engine), config.data_dir, config.log_level
    run_builder = partial(entrypoints.run_snapshot_builder, *arguments)
    start_builder = partial(start_child_process, "snapshot", run_builder)
    return SnapshotScheduler(engine, SnapshotPaths(config.data_dir, engine.url), start_builder)


def _supervise_processes(
    config: Config,
    processes: list[SupervisedProcess],
    on_exit: Callable[[int], None] = lambda pid: None,
    on_stop: Callable[[], None] = lambda: None,
) -> None:
    received_signals: list[int] = []
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal_number, lambda received, _: received_signals.append(received))
    try:
        while not received_signals:
            _restart_postgres_if_dead(config)
            for process in processes:
                process.ensure_running(on_exit)
            time.sleep(_POLL_INTERVAL_SECONDS)
    finally:
        log.info("stopping")
        on_stop()
        stop_processes(processes)


def _restart_postgres_if_dead(config: Config) -> None:
    try:
        if lifecycle.restart_if_dead(config):
            log.warning("postgres restarted")
    except (WarmfmError, OSError) as error:  # such as a full disk; reads are still served
        log.error("postgres cannot start", reason=str(error))
        time.sleep(_POSTGRES_RETRY_SECONDS)
