"""The changes that an `install()` makes to a client's code."""

from collections.abc import Iterable
from typing import Any


class Installation:
    """What `install()` replaced. As a context manager, it undoes itself on exit."""

    def __init__(self, replaced: list[tuple[Any, str, Any]]) -> None:
        self._replaced = replaced

    def undo(self) -> None:
        """Puts the client's own code back. Functions that are already traced keep our kernels."""
        while self._replaced:
            setattr(*self._replaced.pop())

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def replace(changes: Iterable[tuple[Any, str, Any]]) -> Installation:
    """Sets each (owner, attribute, value). If an attribute is missing, none is set."""
    changes = list(changes)
    former = [(owner, name, getattr(owner, name)) for owner, name, _ in changes]
    for change in changes:
        setattr(*change)
    return Installation(former)
