"""The Postgres binaries: conda-forge's build, downloaded once for all data directories."""

import asyncio
import shutil
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from warmfm.config import Config
from warmfm.embedded_postgres import locks
from warmfm.errors import Unavailable

MAJOR_VERSION = 18  # a data directory opens only with the major version that created it


def is_download_pending(config: Config) -> bool:
    """Return whether opening the configured database first downloads the binaries."""
    return not (config.database_url or config.postgres_bin or _get_marker_path(config).exists())


def get_bin_directory(config: Config) -> Path:
    """Return the directory of the binaries, downloading them on first use."""
    if config.postgres_bin:
        return config.postgres_bin
    marker_file = _get_marker_path(config)
    prefix = marker_file.parent
    if not marker_file.exists():
        config.cache_dir.mkdir(parents=True, exist_ok=True)
        with locks.acquire_file_lock(config.cache_dir / "install.lock"):
            if not marker_file.exists():
                _install_binaries(prefix)
                marker_file.touch()
    return prefix / "bin"


def _get_marker_path(config: Config) -> Path:
    return config.cache_dir / f"postgres-{MAJOR_VERSION}" / ".installed"


def _install_binaries(prefix: Path) -> None:
    shutil.rmtree(prefix, ignore_errors=True)
    try:
        # In a separate thread, because the caller's may already run an event loop.
        with (
            tempfile.TemporaryDirectory(dir=prefix.parent) as cache_directory,
            ThreadPoolExecutor() as pool,
        ):
            pool.submit(asyncio.run, _download_packages(prefix, Path(cache_directory))).result()
    except Exception as error:  # rattler's errors share no narrower base
        reason = str(error).partition("\n")[0]
        raise Unavailable(
            f"Could not download Postgres from conda-forge ({reason}). Set WARMFM_DATABASE_URL "
            "to a Postgres 15 or later, or WARMFM_POSTGRES_BIN to a directory of Postgres binaries."
        ) from None
    _make_readable(prefix)


async def _download_packages(prefix: Path, cache_directory: Path) -> None:
    import rattler

    packages = await rattler.solve(
        ["conda-forge"],
        [f"postgresql {MAJOR_VERSION}.*"],
        gateway=rattler.Gateway(cache_dir=cache_directory / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        packages, prefix, cache_dir=cache_directory / "packages", show_progress=False
    )


def _make_readable(prefix: Path) -> None:
    """The unprivileged user must be able to run the binaries regardless of root's umask."""
    for path in [prefix.parent, prefix, *prefix.rglob("*")]:
        if not path.is_symlink():
            mode = path.stat().st_mode
            path.chmod(mode | (0o055 if mode & stat.S_IXUSR else 0o044))
