"""Command output. Results go to standard output, progress and messages to standard error."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

# Markup is off because users' text passes through, and soft wrap avoids line breaks in paths.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

_NON_TERMINAL_WIDTH = 10_000


def create_progress_bar() -> Progress:
    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def print_escaped(text: str) -> None:
    """Escape control characters, so that a file's text cannot control the terminal."""
    print(
        "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
    )


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    rich_table = Table(box=box.SIMPLE_HEAD, show_header=any(header), show_edge=False)
    for name in header:
        rich_table.add_column(_format_cell(name), overflow="fold")
    for row in rows:
        rich_table.add_row(*map(_format_cell, row))
    stdout_console = Console()
    if not stdout_console.is_terminal:
        stdout_console.width = _NON_TERMINAL_WIDTH
    stdout_console.print(Text(title, style="bold"), rich_table, "")


def _format_cell(value: object) -> Text:
    if isinstance(value, float):
        return Text(f"{value:.4g}")
    text = "-" if value is None else str(value)
    return Text("".join(char if char.isprintable() else repr(char)[1:-1] for char in text))
