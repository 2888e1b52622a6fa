"""Stand-ins for those of ColabFold's Haiku modules that ask no selector for a fused kernel."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax

from voltur._clients import alphafold2_layers, haiku_modules, loading
from voltur._clients.haiku_modules import Layer
from voltur._ops.alphafold import outer_product, pipelines
from voltur._rewrite import installation
from voltur._rewrite.installation import Change

# From a module's global config and dtype, the keyword for our ops. None if they stand aside.
Choose = Callable[[Any, Any], dict[str, Any] | None]

SUBBATCH_BYTES = 64 * 2**20
_PIPELINES = (
    *("MSARowAttentionWithPairBias", "MSAColumnAttention"),
    *("TriangleAttention", "TriangleMultiplication"),
)


def _outer_product_mean(model: ModuleType, choose: Choose) -> Any:
    """The model takes a deep MSA's through a float32 matmul. Before 2.3.28 it takes any so."""
    own_rows = getattr(model, "OPM_REASSOCIATE_ROWS", 0)
    few = own_rows or outer_product.FEW_ROWS

    def ours(
        module: Any, act: Any, mask: Any, is_training: bool = True, residual: Any = None
    ) -> Any:
        if len(act) <= own_rows or not (chosen := choose(module.global_config, act.dtype)):
            return None
        update: Callable[..., Any] = functools.partial(
            outer_product.outer_product_mean,
            **haiku_modules.outer_product_mean(module, act) | chosen,
            residual=residual,
        )
        if len(act) <= few:
            return update(act, mask)
        # A shallow MSA comes padded to the full depth.
        return jax.lax.cond(
            mask[few:].any(), lambda: update(act, mask), lambda: update(act[:few], mask[:few])
        )

    return haiku_modules.subclass(installation.original(model, "OuterProductMean"), ours)


def _with_layer(base: Any, layer: Layer, choose: Choose) -> Any:
    signature = inspect.signature(base.__call__)

    def ours(*args: Any, residual: Any = None, **options: Any) -> jax.Array | None:
        given = signature.bind(*args, **options).arguments
        given.pop("is_training", None)
        module, x, *rest = given.values()
        chosen = choose(module.global_config, x.dtype)
        if chosen is None or not (residual is None or residual is x):
            return None
        return layer(module, chosen["implementation"], x, *rest, add_input=residual is x)

    return haiku_modules.subclass(base, ours)


def _for_bfloat16(choose: Choose) -> Choose:
    """Only a whole module can keep bfloat16 in float16 between its kernels."""

    def chosen(config: Any, dtype: Any) -> dict[str, Any] | None:
        keyword = choose(config, dtype)
        gains = keyword and pipelines.gains_from_fp16("ColabFold", keyword["implementation"], dtype)
        return keyword if gains else None

    return chosen


def _adding_in_the_kernels(theirs: Callable[..., Any], classes: tuple[Any, ...]) -> Any:
    """For `dropout_wrapper`, which adds a module's result to its input in a pass of its own."""

    @functools.wraps(theirs)
    def wrapper(
        module: Any,
        input_act: Any,
        mask: Any,
        safe_key: Any,
        global_config: Any,
        output_act: Any = None,
        is_training: bool = True,
        **options: Any,
    ) -> Any:
        drops = not global_config.deterministic and (global_config.eval_dropout or is_training)
        if drops or type(module) not in classes:
            leading = module, input_act, mask, safe_key, global_config, output_act, is_training
            return theirs(*leading, **options)
        residual = input_act if output_act is None else output_act
        return module(input_act, mask, is_training=is_training, residual=residual, **options)

    return wrapper


def _in_large_subbatches(model: ModuleType, theirs: Callable[..., Any], choose: Choose) -> Any:
    """For `inference_subbatch`. Attention with one query needs little more memory than its inputs,
    yet the model takes that over templates 128 pairs at a time: most of a recycle's launches."""

    @functools.wraps(theirs)
    def subbatch(
        module: Any, subbatch_size: Any, batched_args: Any, *args: Any, **options: Any
    ) -> Any:
        x = batched_args[0]
        has_one_query = isinstance(module, model.GlobalAttention) or (
            isinstance(module, model.Attention) and x.shape[1] == 1
        )
        if has_one_query and subbatch_size and choose(module.global_config, x.dtype):
            turns = sum(y.size * y.dtype.itemsize for y in batched_args) // SUBBATCH_BYTES + 1
            subbatch_size = max(subbatch_size, -(-len(x) // turns))
        return theirs(module, subbatch_size, batched_args, *args, **options)

    return subbatch


def changes(model: ModuleType, choose: Choose) -> Iterator[Change]:
    def takes(name: str, *arguments: str) -> bool:
        return loading.parameters(model, f"{name}.__call__") == [*arguments]

    name, first = "inference_subbatch", ["module", "subbatch_size", "batched_args"]
    if loading.parameters(model, f"mapping.{name}")[:3] == first:
        theirs = installation.original(model.mapping, name)
        yield model.mapping, name, _in_large_subbatches(model, theirs, choose)

    leading = "self", "act", "mask", "is_training"
    if takes("OuterProductMean", *leading, "residual") and hasattr(model, "OPM_REASSOCIATE_ROWS"):
        yield model, "OuterProductMean", _outer_product_mean(model, choose)
    for name in _PIPELINES:
        layer = alphafold2_layers.LAYERS["modules", name]
        if takes(name, *haiku_modules.arguments(layer, required=True), "is_training", "residual"):
            yield (
                model,
                name,
                _with_layer(installation.original(model, name), layer, _for_bfloat16(choose)),
            )
    if not takes("OuterProductMean", *leading) or hasattr(model.fused_ops, "transition"):
        return

    # 2.3.20 has no selector for a whole module.
    classes = {"OuterProductMean": _outer_product_mean(model, choose)}
    for (file, name), layer in alphafold2_layers.LAYERS.items():
        arguments = haiku_modules.arguments(layer, required=True)
        if file == "modules" and name not in classes and takes(name, *arguments, "is_training"):
            classes[name] = _with_layer(installation.original(model, name), layer, choose)
    yield from ((model, name, x) for name, x in classes.items())
    theirs = installation.original(model, "dropout_wrapper")
    yield model, "dropout_wrapper", _adding_in_the_kernels(theirs, tuple(classes.values()))
