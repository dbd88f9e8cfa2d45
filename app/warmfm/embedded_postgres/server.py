"""Creates, starts and stops the Postgres server of one data directory.

The server and each of its children inherit a lock on `server.lock`. A free lock proves that
all have exited, which a process id cannot: ids are reused, and zombies keep theirs.
"""

import hashlib
import os
import pwd
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from psycopg import pq

from warmfm.config import Config
from warmfm.embedded_postgres import binaries, locks
from warmfm.errors import Unavailable, WarmfmError
from warmfm.private_directory import ensure_private_directory

_ROLE = "warmfm"
# The socket is in the data directory, where no cleanup of /tmp deletes it. Its path must be short,
# so the server binds it relative to that directory, and clients connect through a symbolic link.
_SOCKET_DIRECTORY = "warmfm-socket"
_SOCKET_NAME = ".s.PGSQL.5432"
_LINK_DIRECTORY_PREFIX = "/tmp/warmfm-"  # not TMPDIR, which can be long
_POLL_INTERVAL_SECONDS = 0.02
_RESPONSE_TIMEOUT_SECONDS = 30
_SHUTDOWN_TIMEOUT_SECONDS = 300
_SETTINGS = {
    "listen_addresses": "",
    "port": "5432",
    "max_connections": "200",
    "shared_buffers": "256MB",
    # systemd's RemoveIPC deletes the default, POSIX shared memory, when its owner logs out.
    "dynamic_shared_memory_type": "mmap",
    "min_dynamic_shared_memory": "32MB",  # used first, which avoids writes to the mapped files
    "work_mem": "32MB",
    "max_wal_size": "2GB",
    "log_checkpoints": "off",
    # Statements and the details of errors would put users' ids in the log.
    "log_min_error_statement": "panic",
    "log_error_verbosity": "terse",
}


class PostgresServer:
    """Callers must hold `turn.lock` to start or stop the server: see `lifecycle`."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._data_directory = config.data_dir / "postgres"
        self._pid_path = self._data_directory / "postmaster.pid"
        self._log_path = config.data_dir / "postgres.log"
        self._lock_path = config.data_dir / "server.lock"
        self._account = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        digest = hashlib.sha256(os.fsencode(f"{os.geteuid()}:{self._data_directory}")).hexdigest()
        self._link_directory = Path(_LINK_DIRECTORY_PREFIX + digest[:16])
        self._socket_directory = self._data_directory / _SOCKET_DIRECTORY
        # requirepeer rejects a socket that another user has put in place of a deleted link.
        server_user = self._account.pw_name if self._account else _get_user_name()
        parameters = f"host={self._link_directory}&port=5432&requirepeer={quote(server_user)}"
        self.url = f"postgresql://{_ROLE}@/postgres?{parameters}"

    def is_initialized(self) -> bool:
        return self._data_directory.exists()

    def ensure_socket_link(self) -> None:
        """Create the link that `url` refers to, if it is missing."""
        ensure_private_directory(self._link_directory, self._account)
        link = self._link_directory / _SOCKET_NAME
        if not os.path.lexists(link):
            with suppress(FileExistsError):
                link.symlink_to(self._socket_directory / _SOCKET_NAME)

    def is_alive(self) -> bool:
        return locks.is_locked(self._lock_path)

    def start(self) -> None:
        """Return once the server accepts connections, whatever its previous state."""
        is_launched = False
        last_response_time = time.monotonic()
        while (ping := self._ping_server()) != pq.Ping.OK:
            if not self.is_alive():
                if is_launched:
                    raise self._create_error("stopped while starting")
                self._launch_server()
                is_launched = True
                last_response_time = time.monotonic()
            elif ping == pq.Ping.REJECT:  # recovering after a crash, for as long as that takes
                last_response_time = time.monotonic()
            elif time.monotonic() > last_response_time + _RESPONSE_TIMEOUT_SECONDS:
                raise self._create_error(f"does not respond in {self._link_directory}")
            time.sleep(_POLL_INTERVAL_SECONDS)

    def stop(self) -> None:
        if self.is_alive():
            with suppress(FileNotFoundError, ProcessLookupError):
                os.kill(int(self._pid_path.read_text().split()[0]), signal.SIGINT)
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
        while self.is_alive() and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
        shutil.rmtree(self._link_directory, ignore_errors=True)

    def _ping_server(self) -> int:
        if not self.is_alive():
            return pq.Ping.NO_RESPONSE
        self.ensure_socket_link()
        return pq.PGconn.ping(f"{self.url}&connect_timeout=2".encode())

    def _launch_server(self) -> None:
        if not self.is_initialized():
            self._initialize_data_directory()
        self._remove_stale_files()
        self._write_peer_auth_rules()
        options = [f"--{name}={value}" for name, value in _SETTINGS.items()]
        server = self._spawn_program(
            "postgres", self._data_directory, "-k", _SOCKET_DIRECTORY, *options
        )
        threading.Thread(target=server.wait, daemon=True).start()  # reaps the process

    def _initialize_data_directory(self) -> None:
        temporary_directory = self._data_directory.with_suffix(".new")
        shutil.rmtree(temporary_directory, ignore_errors=True)
        ensure_private_directory(temporary_directory, self._account)
        options = ("-U", _ROLE, "--encoding=UTF8", "--locale=C", "--auth=reject")
        if self._spawn_program("initdb", temporary_directory, *options, "--no-instructions").wait():
            raise self._create_error("could not be initialized")
        temporary_directory.rename(self._data_directory)

    def _remove_stale_files(self) -> None:
        # A file that names other sockets belongs to a manually started server; Postgres checks it.
        with suppress(FileNotFoundError):
            content = self._pid_path.read_text()
            if not content or _SOCKET_DIRECTORY in content or _LINK_DIRECTORY_PREFIX in content:
                self._pid_path.unlink()
        ensure_private_directory(self._socket_directory, self._account)
        (self._socket_directory / f"{_SOCKET_NAME}.lock").unlink(missing_ok=True)
        # A killed server of release 0.1.0 leaves its socket where the link belongs.
        shutil.rmtree(self._link_directory, ignore_errors=True)

    def _write_peer_auth_rules(self) -> None:
        """Match by user name, because other services may also run as the unprivileged user."""
        rules = {
            "pg_hba.conf": "local all all peer map=owner\n",
            "pg_ident.conf": f'owner "{_get_user_name()}" {_ROLE}\n',
        }
        for file_name, rule in rules.items():
            path = self._data_directory / file_name
            if path.read_text() != rule:
                path.write_text(rule)

    def _spawn_program(
        self, program: str, data_directory: Path, *options: str
    ) -> subprocess.Popen[bytes]:
        account = self._account
        # Through its working directory, the unprivileged user can reach a directory whose
        # parents it cannot traverse.
        directory_argument = (
            "/proc/self/cwd" if account and sys.platform == "linux" else data_directory
        )
        executable = binaries.get_bin_directory(self._config) / program
        command = [executable, "-D", directory_argument, *options]
        with locks.acquire_file_lock(self._lock_path) as lock, self._log_path.open("ab") as log:
            return subprocess.Popen(
                command,
                cwd=data_directory,
                env={"PATH": os.defpath, "LC_ALL": "C", "TZ": "UTC"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,  # Ctrl-C must not stop it before writes have drained
                user=account and account.pw_uid,
                group=account and account.pw_gid,
                extra_groups=[] if account else None,
            )

    def _create_error(self, reason: str) -> Unavailable:
        log_tail = "\n".join(self._log_path.read_text(errors="replace").splitlines()[-4:])
        return Unavailable(f"The embedded Postgres {reason}. {self._log_path} ends:\n{log_tail}")


def _get_user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        raise WarmfmError(
            f"The embedded Postgres needs a named user, and uid {os.geteuid()} has no entry in "
            "/etc/passwd. Run as a user that has one, or set WARMFM_DATABASE_URL."
        ) from None
