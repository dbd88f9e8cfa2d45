"""`warmfm import`. DuckDB and SQLAlchemy are imported lazily, to keep `--help` fast."""

import gc
import json
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from warmfm.cli import context, output
from warmfm.cli.import_sources import open_source
from warmfm.errors import InvalidInput
from warmfm.files.options import ImportOptions

if TYPE_CHECKING:
    from warmfm.ingest.file_import import FileImport

_PREVIEW_ROW_COUNT = 5
# Above the number of containers in a chunk of records, which reference counting alone frees.
_GC_THRESHOLD = 50_000


class ImportKind(StrEnum):
    interactions = "interactions"
    items = "items"
    users = "users"


def _create_option(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, show_default=False)


def import_file(
    what: ImportKind,
    file: Annotated[
        str | None,
        typer.Argument(
            help="CSV, JSON, JSON Lines, XML, Parquet or Excel; - for standard input.",
            show_default=False,
        ),
    ] = None,
    from_url: Annotated[
        str | None,
        _create_option(
            "A postgresql://, mysql:// or sqlite:/// database to read instead of a file. "
            "WARMFM_SOURCE_URL or WARMFM_SOURCE_PASSWORD keeps a password off the command line.",
            "URL",
        ),
    ] = None,
    query: Annotated[str | None, _create_option("The SELECT to run there.", "SQL")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and show only.")] = False,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Store the rest, and save these to a file.")
    ] = False,
    rejects: Annotated[Path | None, _create_option("Where skipped rows go.", "FILE")] = None,
    column: Annotated[list[str] | None, _create_option("A column's role.", "NAME=ROLE")] = None,
    type: Annotated[str | None, _create_option("The type of rows that have none.")] = None,
    rename_type: Annotated[list[str] | None, _create_option("Translate a type.", "OLD=NEW")] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Mark items that the file lacks as unavailable.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Even over a fifth of them.")] = False,
    date_format: Annotated[
        str | None,
        _create_option("day-first, month-first, unix, serial, or a pattern like %d.%m.%Y."),
    ] = None,
    timezone: Annotated[str, typer.Option(help="The zone of times that name none.")] = "UTC",
    decimal: Annotated[str | None, _create_option("The decimal mark: . or ,")] = None,
    missing: Annotated[
        list[str] | None,
        _create_option("A text that means no value. '' keeps NULL and the like as text."),
    ] = None,
    header: Annotated[
        str | None, _create_option("Names for a file without a header.", "A,B,C")
    ] = None,
    separator: Annotated[str | None, _create_option("Such as ';', '::' or 'tab'.")] = None,
    multiline: Annotated[
        bool | None,
        typer.Option(
            "--multiline/--no-multiline",
            help="Whether a quoted cell spans lines that could also be rows.",
            show_default=False,
        ),
    ] = None,
    encoding: Annotated[str | None, _create_option("Such as cp1252 or shift_jis.")] = None,
    sheet: Annotated[str | None, _create_option("The sheet of a workbook.")] = None,
) -> None:
    """Load a file or a query's rows. All are checked first, and none is stored twice."""
    if full and what != "items":
        raise InvalidInput("--full applies only to items")
    options = ImportOptions(
        subject=what.value,
        roles=_parse_name_pairs("--column", column),
        header=header.split(",") if header else None,
        separator="\t" if separator in ("tab", "\\t") else separator,
        multiline=multiline,
        encoding=encoding,
        sheet=sheet,
        decimal=decimal,
        date_format=date_format,
        timezone=timezone,
        missing=missing or [],
        type=type,
        renamed_types=_parse_name_pairs("--rename-type", rename_type),
    )
    gc.set_threshold(_GC_THRESHOLD)
    with ExitStack() as stack:
        source = stack.enter_context(open_source(file, from_url, query, options))
        from warmfm.ingest.file_import import prepare_import

        engine = stack.enter_context(context.open_or_create_database(dry_run))
        with output.create_progress_bar() as progress:
            progress.add_task(f"Checking {source.name}", total=None)
            file_import = stack.enter_context(prepare_import(engine, source.content, options))
        _print_column_mapping(file_import, source.noun)
        _check_bad_rows(file_import, source.noun, skip_bad_rows)
        if full and (line := file_import.withdraw_missing(force)) is not None:
            output.print_escaped(
                f"--full marks nothing as unavailable, because {file_import.table.row_label} "
                f"{line} has no readable id and could be any item."
            )
        if dry_run:
            _print_preview(file_import)
        else:
            _save_bad_rows(file_import, rejects or Path(f"{source.name}.rejected.csv"))
            _store_rows(file_import)


def _parse_name_pairs(option: str, texts: list[str] | None) -> dict[str, str]:
    pairs = [text.rpartition("=") for text in texts or ()]
    if not all(name and value for name, _, value in pairs):
        raise InvalidInput(f"{option} takes two names joined by =")
    return {name.strip(): value.strip() for name, _, value in pairs}


def _print_column_mapping(file_import: FileImport, source_noun: str) -> None:
    header = (f"In the {source_noun}", "Read as")
    output.print_table("Columns", header, file_import.parser.column_roles)
    for note in dict.fromkeys(file_import.table.notes):
        output.print_escaped(note)


def _check_bad_rows(file_import: FileImport, source_noun: str, skip: bool) -> None:
    from warmfm.files import rejected_rows

    if not (row_count := rejected_rows.count_row_errors(file_import.table)):
        return
    message = f"{row_count:,} {'row' if row_count == 1 else 'rows'} cannot be used"
    details = rejected_rows.describe_row_errors(file_import.table)
    if not skip:
        raise InvalidInput(
            f"{message}, so nothing was stored:\n{details}\n"
            f"Correct the {source_noun}, or store the other rows with --skip-bad-rows."
        )
    output.print_escaped(f"{message}:\n{details}")


def _save_bad_rows(file_import: FileImport, path: Path) -> None:
    from warmfm.files import rejected_rows

    if rejected_rows.count_row_errors(file_import.table):
        rejected_rows.save_rejected_rows(file_import.table, path)
        output.print_escaped(f"They are skipped, and saved in {path}.")


def _print_preview(file_import: FileImport) -> None:
    for record in file_import.parser.list_first_records(_PREVIEW_ROW_COUNT):
        output.print_escaped(json.dumps(record, ensure_ascii=False))
    withdrawal_note = (
        f", and mark {file_import.withdrawn_count:,} others as unavailable"
        if file_import.withdrawn_count
        else ""
    )
    output.print_escaped(
        f"Would import {file_import.parser.format_summary()}{withdrawal_note}. Nothing was stored."
    )


def _store_rows(file_import: FileImport) -> None:
    with output.create_progress_bar() as progress:
        task = progress.add_task(
            "Storing", total=file_import.parser.record_count + file_import.withdrawn_count
        )
        result = file_import.store_rows(lambda row_count: progress.advance(task, row_count))
    output.print_escaped(f"Imported {file_import.parser.format_summary()}.")
    if result.cancelled_count:
        output.print_escaped(
            f"{result.cancelled_count:,} of them are refunded or cancelled, and were left out."
        )
    if result.duplicate_count:
        new_count = (
            file_import.parser.record_count - result.duplicate_count - result.cancelled_count
        )
        output.print_escaped(
            f"{new_count:,} were new, and {result.duplicate_count:,} were duplicates."
        )
    if result.superseded_count:
        output.print_escaped(
            f"Corrected or removed {result.superseded_count:,} rows of earlier imports."
        )
    if file_import.withdrawn_count:
        output.print_escaped(f"Marked {file_import.withdrawn_count:,} other items as unavailable.")
    if result.retrain_job:
        output.print_escaped(
            f"Retraining is queued as job {result.retrain_job.id}. "
            "`warmfm serve` runs it in the background, or `warmfm retrain` in the foreground."
        )
