"""`warmfm report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import orjson
import typer

from warmfm.cli import context, output
from warmfm.errors import InvalidInput

if TYPE_CHECKING:
    from sqlalchemy import Engine

    from warmfm.schemas.reports import ReportQuery
    from warmfm.schemas.responses import Report, ReportMetrics

_METRIC_HEADER = (
    "requests",
    "impressions",
    "clicks",
    "click rate",
    "purchases",
    "purchase rate",
    "revenue",
    "revenue per request",
)


def print_report(
    scenario: Annotated[
        str | None, typer.Option(help="Only this one, by day.", metavar="NAME", show_default=False)
    ] = None,
    start: Annotated[
        str | None,
        typer.Option("--from", help="The first date in UTC, or a time.", metavar="DATE"),
    ] = None,
    end: Annotated[
        str | None, typer.Option("--to", help="The last date in UTC, or a time.", metavar="DATE")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    export: Annotated[
        Path | None,
        typer.Option(
            help="Instead, write a row for each impression to a .csv, .jsonl or .parquet file.",
            metavar="FILE",
        ),
    ] = None,
) -> None:
    """Show the impressions, clicks and attributed revenue of each scenario, and its experiments."""
    from warmfm.cli import experiment_tables
    from warmfm.storage import reports, rollup
    from warmfm.storage.connection import begin_snapshot

    query = _parse_query({"scenario": scenario, "from": start, "to": end})
    if export:
        from warmfm.files.writers import get_copy_options

        if as_json:
            raise InvalidInput("--json and --export cannot be combined")
        get_copy_options(export)  # fail on an unsupported path before starting the database
    with context.open_existing_database() as engine:
        rollup.run_to_completion(engine)  # no trainer may be running
        if export:
            row_count = _export_impressions(engine, query, export)
            output.print_escaped(f"Wrote {row_count:,} rows to {export}.")
            return
        with begin_snapshot(engine) as conn:
            report = reports.read_report(conn, query.scenario, query.start, query.end)
            experiments = experiment_tables.read_experiments(conn, query)
        if as_json:
            document = {**report, "experiments": experiments}
            print(orjson.dumps(document, option=orjson.OPT_INDENT_2).decode())
        else:
            _print_tables(report, by_day=scenario is not None)
            for experiment in experiments:
                experiment_tables.print_experiment(experiment)


def _parse_query(parameters: dict[str, str | None]) -> ReportQuery:
    from warmfm.schemas.records import validate_model
    from warmfm.schemas.reports import ReportQuery

    return validate_model(ReportQuery, parameters)


def _export_impressions(engine: Engine, query: ReportQuery, path: Path) -> int:
    from warmfm.files.writers import write_blocks
    from warmfm.storage import impression_exports, reports
    from warmfm.storage.connection import begin_snapshot

    with begin_snapshot(engine) as conn, output.create_progress_bar() as progress:
        progress.add_task("Exporting impressions", total=None)
        reports.check_scenario_known(conn, query.scenario)
        blocks = impression_exports.stream_impression_blocks(
            conn, query.scenario, query.start, query.end
        )
        return write_blocks(blocks, path)


def _print_tables(report: Report, by_day: bool) -> None:
    if not (scenarios := report["scenarios"]):
        print("There are no scenarios. Only a request with a `scenario` is measured.")
        return
    rows = [(entry["name"], *_format_metrics(entry)) for entry in scenarios]
    output.print_table("Scenarios", ("scenario", *_METRIC_HEADER), rows)
    if by_day and (days := scenarios[0]["days"]):
        rows = [(day["date"], *_format_metrics(day)) for day in days]
        output.print_table("By day (UTC)", ("date", *_METRIC_HEADER), rows)


def _format_metrics(metrics: ReportMetrics) -> tuple[str, ...]:
    return (
        f"{metrics['requests']:,}",
        f"{metrics['impressions']:,}",
        f"{metrics['clicks']:,}",
        f"{metrics['click_rate']:.2%}",
        f"{metrics['purchases']:,}",
        f"{metrics['purchase_rate']:.2%}",
        f"{metrics['revenue']:,.2f}",
        f"{metrics['revenue_per_request']:,.4f}",
    )
