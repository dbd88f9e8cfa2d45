"""The commands that run until they are stopped."""

from typing import Annotated

import typer

from warmfm.cli.context import load_config

Host = Annotated[str, typer.Option("--host", help="The address to listen on.")]
Port = Annotated[int, typer.Option("--port", min=0, max=65535, help="0 takes any free one.")]


def start_server(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    worker_count: Annotated[
        int,
        typer.Option(
            "--workers", min=1, max=256, help="API processes. Each holds a replica in memory."
        ),
    ] = 1,
    with_trainer: Annotated[
        bool, typer.Option("--trainer/--no-trainer", help="Also run the background worker.")
    ] = True,
) -> None:
    """Run the API and the trainer, and the embedded Postgres if no database URL is set."""
    from warmfm.server.serve import create_listener, run_server

    run_server(load_config(), create_listener(host, port), worker_count, with_trainer)


def start_trainer() -> None:
    """Run the background worker alone. Extra ones wait as standbys."""
    from warmfm.server.serve import run_trainer_only

    run_trainer_only(load_config())


def start_demo(
    host: Host = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option("--port", min=0, max=65535, help="8000, or any free one if that is taken."),
    ] = None,
) -> None:
    """Serve a generated fashion shop, from a data folder of its own."""
    from warmfm.cli.demo import run_demo

    run_demo(load_config(), host, port)
