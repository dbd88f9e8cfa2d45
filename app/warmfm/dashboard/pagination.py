"""Numbered pages of a long list."""

from typing import Annotated, Any, NamedTuple

from fastapi import Query

from warmfm.dashboard.rendering import build_url

PageNumber = Annotated[int, Query(alias="page", ge=1, le=10**6)]


class Pagination(NamedTuple):
    number: int  # starts at 1
    start: int
    stop: int
    previous_url: str | None
    next_url: str | None


def build_pagination(
    number: int, page_size: int, total_count: int, path: str, /, **query: Any
) -> Pagination:
    """Return page `number` of `total_count` entries, or the last page if there are fewer."""
    page_count = max(-(-total_count // page_size), 1)
    number = min(number, page_count)
    return Pagination(
        number,
        (number - 1) * page_size,
        min(number * page_size, total_count),
        build_url(path, **query, page=number - 1) if number > 1 else None,
        build_url(path, **query, page=number + 1) if number < page_count else None,
    )
