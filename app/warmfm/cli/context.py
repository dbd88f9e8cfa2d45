"""Loads the configuration, and opens its database for the duration of one command."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from warmfm.cli.output import console
from warmfm.errors import InvalidInput

if TYPE_CHECKING:
    from sqlalchemy import Engine

    from warmfm.config import Config


def load_config() -> Config:
    from pydantic import ValidationError

    from warmfm.config import Config

    try:
        return Config()
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InvalidInput(
            f"WARMFM_{str(first_error['loc'][0]).upper()}: {first_error['msg']}"
        ) from None


def open_existing_database() -> AbstractContextManager[Engine]:
    """Open an existing installation. A command run without its environment must not create one."""
    from warmfm.storage.connection import open_database

    return open_database(load_config(), create=False)


@contextmanager
def open_or_create_database(dry_run: bool = False) -> Iterator[Engine]:
    """Open the installation, and create it if it is missing: for `dry_run`, a temporary one."""
    from warmfm.embedded_postgres.binaries import is_download_pending
    from warmfm.storage.connection import InstallationNotFound, open_database

    config = load_config()
    if is_download_pending(config):
        console.print(f"Downloading Postgres into {config.cache_dir}. This happens once.")
    with ExitStack() as stack:
        try:
            engine = stack.enter_context(open_database(config, create=not dry_run))
        except InstallationNotFound:
            console.print("There is no installation yet, so the dry run uses default settings.")
            directory = Path(stack.enter_context(TemporaryDirectory(prefix="warmfm-dry-run-")))
            config = config.model_copy(update={"data_dir": directory, "database_url": None})
            engine = stack.enter_context(open_database(config))
        yield engine
