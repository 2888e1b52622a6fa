"""Runs a function once a module is imported. `voltur run` loads this file before it has voltur."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self.name, self.then, self.is_searching = name, then, False

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    self.cancel()
                    self.then(module)

            loader.exec_module = exec_module
        return spec


def when_imported(name: str, then: Callable[[ModuleType], None]) -> Callable[[], None]:
    """At once, if it already is. Gives a function that cancels the wait."""
    finder = _Finder(name, then)
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, finder)
    return finder.cancel
