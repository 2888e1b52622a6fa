"""Sends every matmul through our routes, by a lowering rule for JAX's own primitive."""

from typing import Any

import jax
from jax.interpreters import mlir

from voltur._ops.matmul import lowering
from voltur._ops.matmul.problem import Problem
from voltur._rewrite import internals
from voltur._rewrite.installation import Change, original
from voltur._rewrite.target import Target

DOT = jax.lax.dot_general_p


def changes(to: Target) -> list[Change]:
    stock = internals.rule_of(original(internals.lowering(DOT, to.platform), "value"), DOT)

    def rule(context: Any, *args: Any, **params: Any) -> Any:
        choice, (left, right), (result,) = to.matmuls, context.avals_in, context.avals_out
        is_ours = (
            choice is not None
            and lowering.suits(left, right, result, params["precision"])
            and lowering.gains(choice, left, right, result, params["dimension_numbers"])
            and not internals.is_for_export(context)
        )
        if choice is None or not is_ours:
            return stock(context, *args, **params)

        def routed(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
            ours = lowering.routed(choice, result, lhs, rhs, **params)
            if to.verify:
                exact = params | {
                    "precision": (jax.lax.Precision.HIGHEST,) * 2,
                    "preferred_element_type": result.dtype,
                }
                sizes = Problem.of(lhs, rhs, params["dimension_numbers"], result.dtype).sizes
                to.verify("matmul", sizes, ours, DOT.bind(lhs, rhs, **exact))
            return ours

        return mlir.lower_fun(routed, multiple_results=False)(context, *args)

    return internals.with_lowering(DOT, to.platform, rule, cacheable=to.verify is None)
