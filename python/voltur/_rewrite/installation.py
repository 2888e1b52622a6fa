"""The changes that an `install()` makes to a client's code."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from voltur._rewrite import imports

Change = tuple[Any, str, Any]  # an owner, its attribute and a value


class Installation:
    """What `install()` replaced. As a context manager, it undoes itself on exit."""

    def __init__(self, replaced: list[Change]) -> None:
        self._replaced: list[_Replaced] = []
        self._afterwards: list[Callable[[], object]] = []
        self._remember(replaced)

    def _remember(self, replaced: list[Change]) -> None:
        entries = [_Replaced(*entry) for entry in replaced]
        self._replaced += entries
        _in_force.extend(entries)

    def _add(self, changes: Iterable[Change]) -> None:
        changes = list(changes)
        former = [(owner, name, getattr(owner, name)) for owner, name, _ in changes]
        for change in changes:
            setattr(*change)
        self._remember(former)

    def _add_on_import(self, name: str, changes: Callable[[ModuleType], Iterable[Change]]) -> None:
        self._afterwards.append(imports.when_imported(name, lambda x: self._add(changes(x))))

    def undo(self) -> None:
        """Takes this installation away, and leaves any others in force.

        The client has its own code back once all are undone, in any order. After a client's own
        `install()`, functions that are already traced keep our kernels.
        """
        while self._replaced:
            entry = self._replaced.pop()
            history = _history(entry.owner, entry.name)
            if entry is history[-1]:
                setattr(entry.owner, entry.name, entry.former)
            else:
                history[history.index(entry) + 1].former = entry.former
            _in_force.remove(entry)
        while self._afterwards:
            self._afterwards.pop()()

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


@dataclass(eq=False)
class _Replaced:
    owner: Any
    name: str
    former: Any


_in_force: list[_Replaced] = []  # oldest first


def _history(owner: Any, name: str) -> list[_Replaced]:
    return [entry for entry in _in_force if entry.owner is owner and entry.name == name]


def original(owner: Any, name: str) -> Any:
    """The client's own attribute, from under all installations.

    A replacement falls back to this, since an earlier replacement may be undone before it is.
    """
    history = _history(owner, name)
    return history[0].former if history else getattr(owner, name)


def replace(changes: Iterable[Change]) -> Installation:
    """Sets each (owner, attribute, value). If an attribute is missing, none is set."""
    installation = Installation([])
    installation._add(changes)
    return installation
