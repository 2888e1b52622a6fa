"""AlphaFold2's Haiku modules, in ColabDesign and in ColabFold 2.3.20, as calls of ours.

See `haiku_modules.with_layer`.
"""

import functools
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from voltur._clients import haiku_modules
from voltur._clients.haiku_modules import DIRECTIONS, Layer
from voltur._ops import norm
from voltur._ops.alphafold import modules, outer_product


def _pair_mask(module: Any, mask: jax.Array) -> Any:
    """ColabDesign's gamma branch, which has this setting, may mask pairs that others read."""
    return modules.Hiding(mask) if "use_dgram_pred" in module.global_config else mask


def _attention_parameters(config: Any, x: jax.Array) -> dict[str, Any] | None:
    width, weights = x.shape[-1], functools.partial(hk.get_parameter, dtype=x.dtype)
    total, heads = config.get("key_dim", width), config.num_head
    if not config.gating or config.get("value_dim", width) != total:
        return None
    scale, offset = haiku_modules.norm("query_norm", width)
    projections = {"wq": "query_w", "wk": "key_w", "wv": "value_w", "wg": "gating_w"}
    with hk.name_scope("attention"):
        return {
            "scale": scale,
            "offset": offset,
            **{key: weights(w, [width, heads, total // heads]) for key, w in projections.items()},
            "bg": weights("gating_b", [heads, total // heads]),
            "wo": weights("output_w", [heads, total // heads, width]),
            "bo": weights("output_b", [width]),
        }


def _layer_norm(module: Any, name: str | None, x: jax.Array) -> jax.Array | None:
    if module.axis != (-1,) or module.param_axis not in (None, (-1,)):
        return None
    if not (module._temp_create_scale and module._temp_create_offset):
        return None
    scale, offset = haiku_modules.scale_and_offset(x.shape[-1])
    return norm.layer_norm(x, scale, offset, eps=module.eps, implementation=name)


def _transition(
    module: Any, name: str | None, act: jax.Array, mask: jax.Array, *, add_input: bool = False
) -> jax.Array:
    """AlphaFold2's ignores the mask too."""
    width = act.shape[-1]
    hidden = int(width * module.config.num_intermediate_factor)
    return modules.transition(
        act,
        *haiku_modules.norm("input_layer_norm", width),
        *haiku_modules.linear("transition1", width, hidden, act.dtype),
        *haiku_modules.linear("transition2", hidden, width, act.dtype),
        add_input=add_input,
        implementation=name,
    )


def _triangle_multiplication(
    module: Any,
    name: str | None,
    left_act: jax.Array,
    left_mask: jax.Array,
    *,
    add_input: bool = False,
) -> jax.Array | None:
    config, width = module.config, left_act.shape[-1]
    if config.equation not in DIRECTIONS:
        return None
    linear = functools.partial(haiku_modules.linear, dtype=left_act.dtype)
    hidden, fused = config.num_intermediate_channel, config.fuse_projection_weights

    def both_sides(scope: str) -> Any:
        if fused:
            return linear(scope, width, 2 * hidden)
        sides = [linear(f"{side}_{scope}", width, hidden) for side in ("left", "right")]
        return [jnp.concatenate(halves, -1) for halves in zip(*sides, strict=True)]

    p: dict[str, Any] = {}
    p["scale"], p["offset"] = haiku_modules.norm(
        "left_norm_input" if fused else "layer_norm_input", width
    )
    p["wp"], p["bp"] = both_sides("projection")
    p["wg"], p["bg"] = both_sides("gate")
    center = "center_norm" if fused else "center_layer_norm"
    p["center_scale"], p["center_offset"] = haiku_modules.norm(center, hidden)
    p["wo"], p["bo"] = linear("output_projection", hidden, width)
    p["output_wg"], p["output_bg"] = linear("gating_linear", width, width)
    direction = DIRECTIONS[config.equation]
    return modules.triangle_multiplication(
        left_act,
        _pair_mask(module, left_mask),
        direction=direction,
        add_input=add_input,
        implementation=name,
        **p,
    )


def _triangle_attention(
    module: Any,
    name: str | None,
    pair_act: jax.Array,
    pair_mask: jax.Array,
    *,
    add_input: bool = False,
) -> jax.Array | None:
    config, width = module.config, pair_act.shape[-1]
    if (p := _attention_parameters(config, pair_act)) is None:
        return None
    p["wb"] = hk.get_parameter("feat_2d_weights", (width, config.num_head), pair_act.dtype)
    mask, column = _pair_mask(module, pair_mask), config.orientation == "per_column"
    return modules.self_attention(
        pair_act, mask, None, column=column, add_input=add_input, implementation=name, **p
    )


def _row_attention(
    module: Any,
    name: str | None,
    msa_act: jax.Array,
    msa_mask: jax.Array,
    pair_act: jax.Array,
    pair_mask: jax.Array | None = None,
    *,
    add_input: bool = False,
) -> jax.Array | None:
    """Only the gamma branch has the pair mask."""
    config, width = module.config, pair_act.shape[-1]
    if pair_act.dtype != msa_act.dtype:
        return None
    if (p := _attention_parameters(config, msa_act)) is None:
        return None
    wb = hk.get_parameter("feat_2d_weights", (width, config.num_head), pair_act.dtype)
    bias = modules.pair_bias(
        pair_act, *haiku_modules.norm("feat_2d_norm", width), wb, implementation=name
    )
    if pair_mask is not None:
        bias += (1e9 * (pair_mask - 1.0)).astype(bias.dtype)
    return modules.self_attention(
        msa_act, msa_mask, bias, column=False, add_input=add_input, implementation=name, **p
    )


def _column_attention(
    module: Any,
    name: str | None,
    msa_act: jax.Array,
    msa_mask: jax.Array,
    *,
    add_input: bool = False,
) -> jax.Array | None:
    if (p := _attention_parameters(module.config, msa_act)) is None:
        return None
    return modules.self_attention(
        msa_act, msa_mask, None, column=True, add_input=add_input, implementation=name, **p
    )


def _outer_product_mean(
    module: Any, name: str | None, act: jax.Array, mask: Any
) -> jax.Array | None:
    """The gamma branch passes a dict, which may also mask the covariances."""
    masks = mask if isinstance(mask, dict) else {"msa": mask}
    if masks.get("cov") is not None:
        return None
    p = haiku_modules.outer_product_mean(module, act)
    return outer_product.outer_product_mean(act, masks["msa"], implementation=name, **p)


# By the client's file and class.
LAYERS: dict[tuple[str, str], Layer] = {
    ("common_modules", "LayerNorm"): _layer_norm,
    ("modules", "Transition"): _transition,
    ("modules", "TriangleMultiplication"): _triangle_multiplication,
    ("modules", "TriangleAttention"): _triangle_attention,
    ("modules", "MSARowAttentionWithPairBias"): _row_attention,
    ("modules", "MSAColumnAttention"): _column_attention,
    ("modules", "OuterProductMean"): _outer_product_mean,
}
