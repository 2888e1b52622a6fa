"""AlphaFold3's Haiku modules as calls of ours; see `haiku_modules.with_layer`.

DeepMind's classes take only the leading arguments. alphafold3-colabfold adds the rest.
"""

import importlib
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from voltur._clients import haiku_modules
from voltur._clients.haiku_modules import DIRECTIONS, Layer
from voltur._ops.alphafold import modules, outer_product
from voltur._rewrite import installation

# alphafold3-colabfold runs many models on the same classes. In the modules here, these differ from
# AlphaFold3 at most by their widths, the outer product mean and the bias of the column attention.
_TRANSPOSES_BIAS = {
    "alphafold3": False,
    "openbind0": False,
    "openfold3": True,
    "protenix1": True,
    "protenix2": True,
    "boltz2": True,
}


def _model(module: Any) -> str:
    config = module.global_config
    older = "openfold3" if getattr(config, "of3_weights", False) else "alphafold3"
    return getattr(config, "model", older)


def _weights(scope: str, like: jax.Array, *shape: int) -> jax.Array:
    with hk.name_scope(scope):
        return jnp.asarray(hk.get_parameter("weights", shape, like.dtype), like.dtype)


def _added(update: jax.Array, x: jax.Array, residual: jax.Array | None) -> jax.Array:
    """The kernels have added a residual that is their own input."""
    return update if residual is None or residual is x else residual + update


def _transition(
    module: Any,
    name: str | None,
    act: jax.Array,
    broadcast_dim: int | None = 0,
    mask: jax.Array | None = None,
    residual: jax.Array | None = None,
) -> jax.Array | None:
    if _model(module) not in _TRANSPOSES_BIAS:
        return None
    width = act.shape[-1]
    hidden = int(width * module.config.num_intermediate_factor)
    update = modules.transition(
        *(act, *haiku_modules.norm("input_layer_norm", width)),
        *(_weights("transition1", act, width, 2 * hidden), None),
        *(_weights("transition2", act, hidden, width), None),
        None if mask is None else jnp.broadcast_to(mask, act.shape[:-1]),
        activation="swiglu",
        add_input=residual is act,
        implementation=name,
    )
    return _added(update, act, residual)


def _triangle_multiplication(
    module: Any, name: str | None, act: jax.Array, mask: jax.Array, residual: Any = None
) -> jax.Array | None:
    if _model(module) not in _TRANSPOSES_BIAS:
        return None
    width = act.shape[-1]
    inner = getattr(module.config, "hidden_dim", None) or width

    def both_sides(scope: str) -> jax.Array:
        """AlphaFold3 interleaves their channels."""
        interleaved = _weights(scope, act, width, 2 * inner).reshape(width, inner, 2)
        return interleaved.swapaxes(1, 2).reshape(width, 2 * inner)

    p: dict[str, Any] = {"wp": both_sides("projection"), "wg": both_sides("gate")}
    p["scale"], p["offset"] = haiku_modules.norm("left_norm_input", width)
    p["center_scale"], p["center_offset"] = haiku_modules.norm("center_norm", inner)
    update = modules.triangle_multiplication(
        act,
        mask,
        direction=DIRECTIONS[module.config.equation],
        wo=_weights("output_projection", act, inner, width),
        output_wg=_weights("gating_linear", act, width, width),
        add_input=residual is act,
        implementation=name,
        **p,
    )
    return _added(update, act, residual)


def _triangle_attention(
    module: Any,
    name: str | None,
    act: jax.Array,
    pair_mask: jax.Array,
    residual: jax.Array | None = None,
    keep_mask: jax.Array | None = None,
) -> jax.Array | None:
    """The mask only hides padding, so it is its own transpose."""
    config, width = module.config, act.shape[-1]
    is_variant = keep_mask is not None or getattr(config, "dual_output", False)
    if is_variant or _model(module) not in _TRANSPOSES_BIAS:
        return None
    heads = config.num_head
    dim = getattr(config, "qkv_dim", None) or max(width // heads, 16)

    def transposed(scope: str, *shape: int) -> jax.Array:
        return _weights(scope, act, *shape, width).reshape(heads, dim, width).transpose(2, 0, 1)

    scale, offset = haiku_modules.norm("act_norm", width)
    update = modules.self_attention(
        *(act, pair_mask, None),
        column=module.transpose,
        scale=scale,
        offset=offset,
        wq=transposed("q_projection", heads, dim),
        wk=transposed("k_projection", heads, dim),
        wv=_weights("v_projection", act, width, heads, dim),
        wg=transposed("gating_query", heads * dim),
        bg=None,
        wo=_weights("output_projection", act, heads * dim, width).reshape(heads, dim, width),
        bo=None,
        wb=_weights("pair_bias_projection", act, width, heads),
        transposes_bias=_TRANSPOSES_BIAS[_model(module)],
        add_input=residual is act,
        implementation=name,
    )
    return _added(update, act, residual)


def _outer_product_mean(
    module: Any, name: str | None, act: jax.Array, mask: jax.Array
) -> jax.Array | None:
    if _model(module) != "alphafold3":
        return None
    p = haiku_modules.outer_product_mean(module, act, biased=False)
    return outer_product.outer_product_mean(act, mask, implementation=name, **p)


def _pairformer_block(
    module: Any,
    name: str | None,
    act: jax.Array,
    pair_mask: jax.Array,
    single_act: Any = None,
    seq_mask: Any = None,
    use_dropout: Any = False,
    extra_pair_bias: Any = None,
    keep_mask: Any = None,
) -> Any:
    """Algorithm 17 of the paper. The model's own block adds each update in a pass of XLA's, which
    together move nearly as many bytes as our kernels."""
    is_plain = use_dropout is False and extra_pair_bias is None and keep_mask is None
    if not (is_plain and getattr(module, "with_pair_attention", True)):
        return None
    classes = importlib.import_module(module.__module__)
    config, settings = module.config, module.global_config
    if _model(module) != "alphafold3" or not _are_ours(classes):
        return None
    for direction in DIRECTIONS.values():
        scope = f"triangle_multiplication_{direction}"
        update = classes.TriangleMultiplication(getattr(config, scope), settings, name=scope)
        act = update(act, pair_mask, residual=act)
    for scope, is_column in (("pair_attention1", False), ("pair_attention2", True)):
        update = classes.GridSelfAttention(config.pair_attention, settings, is_column, name=scope)
        act = update(act, pair_mask, residual=act)
    update = classes.TransitionBlock(config.pair_transition, settings, name="pair_transition")
    act = update(act, residual=act)
    if not module.with_single:
        return act

    width, attention = act.shape[-1], config.single_attention
    bias = modules.pair_bias(
        *(act, *haiku_modules.norm("single_pair_logits_norm", width)),
        _weights("single_pair_logits_projection", act, width, attention.num_head),
        implementation=name,
    )
    single_act += classes.diffusion_transformer.self_attention(
        single_act, seq_mask, bias, attention, settings, name="single_attention_"
    )
    update = classes.TransitionBlock(config.single_transition, settings, name="single_transition")
    return act, update(single_act, residual=single_act)


def _are_ours(classes: Any) -> bool:
    """Only our stand-ins are sure to take a residual."""
    return all(installation.original(classes, x) is not getattr(classes, x) for x in LAYERS)


LAYERS: dict[str, Layer] = {
    "PairFormerIteration": _pairformer_block,
    "TransitionBlock": _transition,
    "TriangleMultiplication": _triangle_multiplication,
    "GridSelfAttention": _triangle_attention,
    "OuterProductMean": _outer_product_mean,
}
