"""Backing up and restoring the database."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warmfm.cli.context import load_config, open_or_create_database
from warmfm.cli.output import console

if TYPE_CHECKING:
    from warmfm.storage.backups import RecordCounts


def back_up_database(file: Annotated[Path, typer.Argument(metavar="file", dir_okay=False)]) -> None:
    """Write records, models, keys and settings to one file. The service can keep running."""
    from warmfm.storage import backups
    from warmfm.storage.connection import describe_database, open_database

    config = load_config()
    # Without a migration, the release that wrote the database can restore the backup.
    with open_database(config, create=False, upgrade=False) as engine, console.status("Backing up"):
        counts = backups.create_backup(config, engine, file)
    console.print(
        f"Wrote {file} ({file.stat().st_size:,} bytes) from {describe_database(config, engine)}: "
        f"{_format_counts(counts)}."
    )


def restore_database(
    file: Annotated[Path, typer.Argument(metavar="file", exists=True, dir_okay=False)],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", "--force", help="Replace the data that is there.")
    ] = False,
) -> None:
    """Load a backup. Keys revoked and users erased in this database stay so."""
    from warmfm.snapshots.paths import SnapshotPaths
    from warmfm.storage.connection import describe_database
    from warmfm.storage.restores import restore_backup

    config = load_config()
    with open_or_create_database() as engine, console.status("Restoring"):
        result = restore_backup(config, engine, file, overwrite)
    with suppress(OSError):  # the directory's owner deletes it once it sees the restore
        SnapshotPaths(config.data_dir, engine.url).delete_files()
    database = describe_database(config, engine)
    console.print(f"Restored {file} into {database}: {_format_counts(result.counts)}.")
    if result.revoked_key_count:
        console.print(f"Keys in the backup that stay revoked: {result.revoked_key_count:,}.")
    if result.erased_id_count:
        console.print(f"User ids in the backup that stay erased: {result.erased_id_count:,}.")


def _format_counts(counts: RecordCounts) -> str:
    return (
        f"{counts.interactions:,} interactions, {counts.items:,} items, "
        f"{counts.user_records:,} user records"
    )
