"""Reads a list route to its end."""

from collections.abc import Iterator
from typing import Any

from plait.api.connection import Connection
from plait.api.schemas import Item, Page


def read_pages(
    connection: Connection,
    route: str,
    page: type[Page[Item]],
    *,
    patience: float | None = None,
    **query: Any,
) -> Iterator[Item]:
    """Every item at `route`, fetched a page at a time."""
    while True:
        answer = connection.call("GET", route, query=query, patience=patience)
        piece = page.model_validate_json(answer)
        yield from piece.items
        if piece.next is None:
            return
        query["cursor"] = piece.next
