"""The import options, which resolve what cannot be detected from a file's content."""

import re
from dataclasses import dataclass, field
from typing import Literal

from warmfm.errors import InvalidInput

Subject = Literal["interactions", "items", "users"]

_SEPARATOR = re.compile(r'(?=.*\W)[^"\r\n\0]{1,16}')


@dataclass(frozen=True)
class ImportOptions:
    subject: Subject
    roles: dict[str, str] = field(default_factory=dict)  # by column name
    header: list[str] | None = None  # for a file that has none
    separator: str | None = None
    multiline: bool | None = None  # whether a quoted cell spans lines that could also be rows
    encoding: str | None = None
    sheet: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    timezone: str = "UTC"
    missing: list[str] = field(default_factory=list)  # texts that stand for an empty cell
    type: str | None = None  # of interactions that have none
    renamed_types: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InvalidInput("--decimal must be . or ,")
        if self.separator is not None and not _SEPARATOR.fullmatch(self.separator):
            raise InvalidInput(
                "--separator is 'tab', or up to 16 characters such as ';' or '::' that are not "
                "all letters or digits and include no quote or line break"
            )
