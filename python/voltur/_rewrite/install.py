"""`voltur.install`."""

from collections.abc import Callable
from types import ModuleType

import jax

from voltur._rewrite import by_name, internals, matmuls, target, tracing
from voltur._rewrite.installation import Change, Installation, original, replace
from voltur._rewrite.target import Target
from voltur._runtime import dispatch

_NAME = "dot_product_attention"


def recognised(what: str, changes: Callable[[], list[Change]]) -> list[Change]:
    try:
        return changes()
    except internals.UNRECOGNISED as cause:
        target.warn_once(f"{what} stays as it is, because an interface has changed: {cause!r}")
        return []


def installed(to: Target, products: bool = True, attention: bool = True) -> Installation:
    """This starts no backend, so a program may still configure JAX."""

    def stand_in(module: ModuleType) -> list[Change]:
        return recognised(
            f"{module.__name__}'s attention",
            lambda: [(module, _NAME, by_name.stand_in(original(module, _NAME), to))],
        )

    changes = recognised("every matmul", lambda: matmuls.changes(to)) if products else []
    if attention:
        changes += stand_in(jax.nn) + recognised("other attention", lambda: tracing.changes(to))
    installation = replace(changes)
    if attention:
        installation._add_on_import("tokamax", stand_in)
    # JAX's caches of traced and compiled functions know nothing of these changes.
    installation._afterwards.append(jax.clear_caches)
    jax.clear_caches()
    return installation


def install(
    implementation: str | None = None, *, products: bool = True, attention: bool = True
) -> Installation:
    """Puts the whole program's matmuls on the tensor cores, and its attention on our kernels.

    With no GPU or no library, this warns once and changes nothing. It starts JAX's backend.

    Args:
        implementation: None, "xla", "sm70", "sm75", "sm80", or one of those three with "-host".
        products: Whether to route bfloat16 and float32 matmuls as `voltur.dot_general` does.
        attention: Whether to replace `jax.nn.dot_product_attention`, tokamax's, and any attention
            that a framework or the program writes out inside `jit`.

    Returns:
        An object whose `undo()` restores everything. It is also a context manager.
    """
    to = Target(dispatch.requested(implementation))
    return replace([]) if to.library is None else installed(to, products, attention)
