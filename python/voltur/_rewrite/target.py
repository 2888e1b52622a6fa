"""What a rewrite sends a program's matmuls and attention to, and how it marks each site."""

import contextlib
import functools
import re
import sysconfig
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from jax.extend import source_info_util

from voltur import _plan
from voltur._ops.matmul.lowering import Choice
from voltur._rewrite import graph, recipe
from voltur._rewrite.matching import Site
from voltur._runtime import dispatch, sharding
from voltur._runtime.errors import Unsupported
from voltur._runtime.loader import Library

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(str(Path(file).parent) for file in (jax.__file__, Path(__file__).parent)),
    "<frozen",
)
_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"voltur: {message}", RuntimeWarning, stacklevel=3)


def source_line(info: Any = None) -> str:
    """The innermost line outside the installed packages, of an equation or of the caller."""
    traceback = (info or source_info_util.current()).traceback
    frames = [] if traceback is None else traceback.frames
    own = [
        x
        for x in frames
        if not (x.file_name.startswith(_LIBRARIES) or "site-packages" in x.file_name)
    ]
    return f"{Path(own[0].file_name).name}:{own[0].line_num}" if own else "unknown"


def attention_scope(shape: Sequence[int]) -> Any:
    """A profile shows this name, and `explain` reads it."""
    return jax.named_scope("voltur_attention_" + "x".join(map(str, shape)))


def attention_shape(scopes: str) -> tuple[int, ...] | None:
    found = re.search(r"voltur_attention_([\dx]+)", scopes)
    return tuple(map(int, found[1].split("x"))) if found else None


@dataclass(frozen=True)
class Target:
    name: str | None  # the implementation
    # Gets each site's kind and shape, our result, and the program's own.
    verify: Callable[[str, Sequence[int], Any, Any], None] | None = None

    @functools.cached_property
    def library(self) -> Library | None:
        """None if there is nothing to gain. This starts JAX's backend."""
        try:
            return None if self.name == "xla" else dispatch.prepare(self.name)
        except Unsupported as refusal:
            if self.name is not None:
                raise
            warn_once(f"the program runs unchanged: {refusal}.")
            return None

    @property
    def platform(self) -> str:
        return dispatch.LIBRARIES[self.name].platform if self.name in dispatch.LIBRARIES else "cuda"

    @property
    def matmuls(self) -> Choice | None:
        if self.library is None or _plan.has_bfloat16(self.library.sm):
            return None
        return Choice(self.library, self.name is not None)

    @property
    def takes_attention(self) -> bool:
        return self.library is not None

    def attend(
        self,
        sites: Sequence[Site],
        values: Sequence[graph.Value],
        types: Sequence[Any],
        known: dict[Any, Any],
    ) -> list[Any]:
        """The values, with these sites on our op. Raises if they cannot have these types.

        `known` is as in `graph.evaluate`.
        """
        for site in sites:
            operands = [graph.evaluate(x, known) for x in site.operands]
            with attention_scope(site.recipe.shape):
                result = recipe.run(site.recipe, self.name, *operands)
            known[site.result.op] = result.astype(site.result.dtype)
        return _conformed([graph.evaluate(x, known) for x in values], types)


def _conformed(results: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    """With the types of the results that they replace. Raises if they cannot have those."""
    results = list(map(sharding.sharded_as, results, types))
    for result, kind in zip(results, types, strict=True):
        found, wanted = (
            (x.shape, x.dtype, sharding.varying_axes(x)) for x in (jax.typeof(result), kind)
        )
        if found != wanted:
            raise TypeError(f"its result would be {jax.typeof(result)}, not {kind}")
    return results


@contextlib.contextmanager
def leaving_alone() -> Iterator[None]:
    """Whatever goes wrong in a rewrite, the program must still run."""
    try:
        yield
    except Exception as cause:
        reason = str(cause).partition("\n")[0] or repr(cause)
        warn_once(f"an attention may stay the program's own: {reason}")
