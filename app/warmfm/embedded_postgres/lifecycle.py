"""Shares the embedded Postgres: the first client process starts it, and the last stops it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from warmfm.config import Config
from warmfm.embedded_postgres import locks
from warmfm.embedded_postgres.server import PostgresServer
from warmfm.errors import Unavailable

_LINK_CHECK_INTERVAL_SECONDS = 0.1


def is_initialized(config: Config) -> bool:
    return PostgresServer(config).is_initialized()


@contextmanager
def run_embedded_postgres(config: Config) -> Iterator[str]:
    """Yield the server's URL, which stays the same across restarts."""
    server = PostgresServer(config)
    clients_lock_path = config.data_dir / "clients.lock"
    with ExitStack() as stack:
        with _hold_lifecycle_lock(config):
            client_lock = stack.enter_context(
                locks.acquire_file_lock(clients_lock_path, shared=True)
            )
            server.start()
        try:
            with _maintain_socket_link(server):
                yield server.url
        finally:
            with _hold_lifecycle_lock(config):
                client_lock.close()
                if not locks.is_locked(clients_lock_path):
                    server.stop()


def restart_if_dead(config: Config) -> bool:
    """Restart the embedded server if it has died, and return whether it had."""
    if config.database_url:
        return False
    server = PostgresServer(config)
    with _hold_lifecycle_lock(config):
        if server.is_alive():
            return False
        server.start()
    return True


@contextmanager
def _maintain_socket_link(server: PostgresServer) -> Iterator[None]:
    """Recreate the link, for this process and its children, if a cleanup of /tmp deleted it."""
    stop_event = threading.Event()

    def check_link() -> None:
        while not stop_event.wait(_LINK_CHECK_INTERVAL_SECONDS):
            with suppress(Unavailable, OSError):  # new connections then fail with the path
                server.ensure_socket_link()

    thread = threading.Thread(target=check_link, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


@contextmanager
def _hold_lifecycle_lock(config: Config) -> Iterator[None]:
    try:
        config.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        with locks.acquire_file_lock(config.data_dir / "turn.lock"):
            yield
    except OSError as error:
        raise Unavailable(
            f"Cannot run the embedded Postgres in {config.data_dir}: {error}. "
            "WARMFM_DATA_DIR and WARMFM_CACHE_DIR set its directories."
        ) from None
