"""Random calls of the ops that take many arrays."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from voltur._testing.comparison import Sample
from voltur._testing.tape import HostArray


class Draw:
    def __init__(self, dtype: str = "float16", seed: int = 0) -> None:
        self.rng, self.dtype = np.random.default_rng(seed), jnp.dtype(dtype)

    def normal(self, *shape: int) -> HostArray:
        return self.rng.standard_normal(shape).astype(self.dtype)

    def weights(self, *shape: int, inputs: int | None = None) -> HostArray:
        return np.asarray(self.rng.standard_normal(shape) / np.sqrt(inputs or shape[0]), self.dtype)

    def layer(self, depth: int, width: int) -> tuple[HostArray, HostArray]:
        return self.weights(depth, width), self.normal(width)

    def norm(self, width: int) -> tuple[HostArray, HostArray]:
        scale, offset = 0.2 * self.rng.standard_normal((2, width), np.float32)
        return 1 + scale, offset

    def mask(self, *shape: int) -> HostArray:
        return self.rng.random(shape) < 0.8

    def matmul(self, route: str, rows: int, depth: int, columns: int, batch: int = 2) -> Sample:
        """Its gradients read each operand the other way round."""
        args = self.normal(batch, rows, depth), self.normal(batch, depth, columns)
        numbers = ((2,), (1,)), ((0,), (0,))
        return Sample("dot_general_by_route", (*args, numbers), {"route": route})

    def packed_attention(self, rows: int, length: int, dim: int, column: bool = False) -> Sample:
        p = self.normal(*((length, rows) if column else (rows, length)), 4, 2, dim)
        args = (p, self.normal(2, length, length), self.mask(rows, length), self.normal(2, dim))
        return Sample("packed_attention", args, {"sm_scale": dim**-0.5, "column": column})

    def ln_projection(self, rows: int, depth: int, width: int, heads: int) -> Sample:
        w = self.weights(4, depth, width, inputs=depth) if width else None
        wb = self.weights(depth, heads) if heads else None
        args = (self.normal(rows, depth), *self.norm(depth), w, wb, self.mask(rows))
        return Sample("ln_projection", args)

    def output_projection(self, rows: int, depth: int, width: int) -> Sample:
        args = (self.normal(rows, depth), *self.layer(depth, width), self.normal(rows, width))
        return Sample("output_projection", (*args, self.mask(rows)))

    def transition(self, rows: int, depth: int, hidden: int, activation: str = "relu") -> Sample:
        w1, b1 = self.layer(depth, hidden * (1 + (activation == "swiglu")))
        if activation == "relu":  # away from its kink, where any rounding changes a slope by 1
            b1 = (7 * np.sign(b1)).astype(self.dtype)
        args = (self.normal(rows, depth), *self.norm(depth), w1, b1, *self.layer(hidden, depth))
        return Sample("transition", (*args, self.mask(rows)), {"activation": activation})

    def ln_gated_dual_proj(self, rows: int, depth: int, inner: int) -> Sample:
        layers = (*self.layer(depth, 2 * inner), *self.layer(depth, 2 * inner))
        args = (self.normal(rows, depth), *self.norm(depth), *layers, self.normal(rows))
        return Sample("ln_gated_dual_proj", args)

    def trimul_epilogue_ln(self, rows: int, depth: int, inner: int) -> Sample:
        product = 1e5 * self.rng.standard_normal((inner, rows), np.float32)
        args = (product, self.normal(rows, depth), *self.norm(depth), *self.norm(inner))
        layers = (*self.layer(inner, depth), *self.layer(depth, depth))
        return Sample("trimul_epilogue_ln", (*args, *layers, self.mask(rows)))

    def opm_projection(self, rows: int, depth: int, width: int) -> Sample:
        layers = (*self.layer(depth, width), *self.layer(depth, width))
        args = (self.normal(2, rows, depth), *self.norm(depth), *layers, self.normal(2, rows))
        return Sample("opm_projection", args)

    def opm_update(self, rows: int, depth: int, columns: int, width: int) -> Sample:
        norm = self.rng.integers(1, 4, (rows, columns)).astype(np.float32)
        args = (self.normal(rows, depth), self.weights(depth, columns, width), self.normal(width))
        return Sample("opm_update", (*args, norm, self.normal(rows, columns, width)))

    def outer_product_mean(self, rows: int, length: int, depth: int, inner: int) -> Sample:
        arrays = (*self.norm(depth), *self.layer(depth, inner), *self.layer(depth, inner))
        named = dict(zip(("scale", "offset", "lw", "lb", "rw", "rb"), arrays, strict=True))
        named |= {"wo": self.weights(inner, inner, 24, inputs=inner**2), "bo": self.normal(24)}
        mask = self.mask(rows, length) | (np.arange(rows) == 0)[:, None]
        return Sample("outer_product_mean", (self.normal(rows, length, depth), mask), named)

    def triangle_multiplication(
        self, length: int, depth: int, inner: int, **options: object
    ) -> Sample:
        for names, pair in {
            "scale offset": self.norm(depth),
            "wp bp": self.layer(depth, 2 * inner),
            "wg bg": self.layer(depth, 2 * inner),
            "center_scale center_offset": self.norm(inner),
            "wo bo": self.layer(inner, depth),
            "output_wg output_bg": self.layer(depth, depth),
        }.items():
            options |= zip(names.split(), pair, strict=True)
        args = (self.normal(length, length, depth), self.mask(length, length))
        return Sample("triangle_multiplication", args, options)

    def triangle_attention(self, length: int, depth: int, dim: int, **options: object) -> Sample:
        options |= {name: self.weights(depth, 4, dim) for name in ("wq", "wk", "wv", "wg")}
        options |= zip(("scale", "offset"), self.norm(depth), strict=True)
        options |= {
            "wb": self.weights(depth, 4),
            "bg": self.normal(4, dim),
            "bo": self.normal(depth),
        }
        options["wo"] = self.weights(4, dim, depth, inputs=4 * dim)
        args = (self.normal(length, length, depth), self.mask(length, length))
        return Sample("triangle_attention", args, options)

    def floats(self, *shape: int) -> HostArray:
        return self.rng.standard_normal(shape, np.float32)

    def morpho_attention(
        self, length: int, dim: int, heads: int, cube: int, **options: object
    ) -> Sample:
        gates = 1 + 0.3 * self.floats(2, heads, cube)
        args = (
            self.normal(2, length, dim),
            self.weights(dim, heads * cube),
            *gates,
            self.weights(dim, dim),
        )
        return Sample("morpho_attention", args, options | {"num_heads": heads, "cube_m": cube})

    def _projection(
        self, tokens: int, n: int, width: int, mixes: int
    ) -> tuple[HostArray, HostArray]:
        return self.normal(tokens, n, width), self.floats(mixes, n * width) / (n * width) ** 0.5

    def expand(self, tokens: int, n: int, width: int) -> Sample:
        return Sample("expand", (self.normal(tokens, width),), {"n": n})

    def pre_norm_fn(self, tokens: int, n: int, width: int) -> Sample:
        return Sample(
            "pre_norm_fn",
            (*self._projection(tokens, n, width, n * (n + 2)), self.floats(n * width)),
        )

    def pre_split_mixes(self, tokens: int, n: int, width: int = 0) -> Sample:
        args = (self.floats(tokens, n * (n + 2)), self.floats(3), self.floats(n * (n + 2)))
        return Sample("pre_split_mixes", args, {"n": n, "post_mult": 2.0, "pre_eps": 0.01})

    def sinkhorn_normalize(self, tokens: int, n: int, width: int = 0) -> Sample:
        return Sample("sinkhorn_normalize", (2 * self.floats(tokens, n, n),))

    def head_compute_mix(self, tokens: int, n: int, width: int = 0) -> Sample:
        return Sample("head_compute_mix", (self.floats(tokens, n), self.floats(1), self.floats(n)))

    def pre_apply_mix(self, tokens: int, n: int, width: int) -> Sample:
        return Sample("pre_apply_mix", (self.normal(tokens, n, width), self.floats(tokens, n, 1)))

    def post(self, tokens: int, n: int, width: int) -> Sample:
        args = (self.normal(tokens, width), self.normal(tokens, n, width))
        return Sample("post", (*args, self.floats(tokens, n, 1), self.floats(tokens, n, n)))

    def pre(self, tokens: int, n: int, width: int, **options: object) -> Sample:
        args = self._projection(tokens, n, width, n * (n + 2))
        return Sample("pre", (*args, 1 + 0.2 * self.floats(3), self.floats(n * (n + 2))), options)

    def head(self, tokens: int, n: int, width: int) -> Sample:
        args = (*self._projection(tokens, n, width, n), 1 + 0.2 * self.floats(1), self.floats(n))
        return Sample("head", args, {"norm_weight": 1 + 0.2 * self.floats(n * width)})

    def _pool(self, shape: tuple[int, ...], stored: str | None) -> HostArray:
        if stored == "int8":
            return self.rng.integers(-128, 128, shape, np.int8)
        return (
            (64 * self.floats(*shape)).astype(jnp.dtype(stored)) if stored else self.normal(*shape)
        )

    def tree(self, batch: int, tokens: int) -> HostArray:
        """Each token's row holds itself and its ancestors. The first is the root."""
        mask = np.tile(np.eye(tokens, dtype=bool), (batch, 1, 1))
        for b, t in np.ndindex(batch, tokens):
            mask[b, t] |= mask[b, self.rng.integers(max(t, 1))]
        return mask

    def selection(self, *shape: int, blocks: int) -> HostArray:
        """Distinct blocks in any order, and some -1."""
        order = self.rng.random((*shape[:-1], max(blocks, shape[-1]))).argsort()
        return np.where(self.mask(*shape), order[..., : shape[-1]], -1).astype(np.int32)

    def cache(
        self,
        lengths: Sequence[int],
        key_heads: int,
        dims: tuple[int, int],
        page_size: int,
        stored: str | None,
    ) -> tuple[tuple[HostArray, ...], dict[str, HostArray]]:
        """Shuffled pages, their table and the lengths; and any scales."""
        most = -(-max(lengths) // page_size) + 1
        table = self.rng.permutation(len(lengths) * most).reshape(-1, most).astype(np.int32)
        shapes = [(table.size, page_size, key_heads, dim) for dim in dims]
        pools = [self._pool(shape, stored) for shape in shapes]
        scales = self.rng.uniform(0.01, 0.02, (2, key_heads)).astype(np.float32)
        named = {"k_scale": scales[0], "v_scale": scales[1]} if stored else {}
        return (*pools, table, np.array(lengths, np.int32)), named

    def paged_attention(
        self,
        lengths: Sequence[int],
        tokens: int,
        heads: tuple[int, int] = (4, 2),
        dims: tuple[int, int] = (64, 64),
        page_size: int = 16,
        stored: str | None = None,
        **options: object,
    ) -> Sample:
        cache, scales = self.cache(lengths, heads[1], dims, page_size, stored)
        query = self.normal(len(lengths), tokens, heads[0], dims[0])
        return Sample("paged_attention", (query, *cache), options | scales)

    def append_kv(
        self,
        lengths: Sequence[int],
        tokens: int,
        dims: tuple[int, int] = (32, 32),
        rotated: int = 0,
        stored: str | None = None,
        **options: object,
    ) -> Sample:
        """From one fused array, for 4 heads on 2."""
        cache, scales = self.cache(lengths, 2, dims, 16, stored)
        if rotated:
            angles = 3 * self.floats(max(lengths), rotated // 2)
            options |= {"cos": np.cos(angles), "sin": np.sin(angles)}
        qkv = self.normal(len(lengths), tokens, 6 * dims[0] + 2 * dims[1])
        return Sample("append_kv", (qkv, *cache), options | scales)

    def _latent_cache(
        self, lengths: Sequence[int], width: int, page_size: int, stored: str | None
    ) -> tuple[tuple[HostArray, ...], dict[str, HostArray]]:
        (pages, _, *rest), scales = self.cache(lengths, 1, (width, 0), page_size, stored)
        return (pages[:, :, 0], *rest), {"kv_scale": scales["k_scale"][0]} if stored else {}

    def latent_attention(
        self,
        lengths: Sequence[int],
        tokens: int,
        heads: int = 5,
        dims: tuple[int, int] = (512, 64),
        page_size: int = 16,
        stored: str | None = None,
        **options: object,
    ) -> Sample:
        cache, scale = self._latent_cache(lengths, sum(dims), page_size, stored)
        queries = (self.normal(len(lengths), tokens, heads, dim) for dim in dims)
        options = {"scale": sum(dims) ** -0.5} | options | scale
        return Sample("latent_attention", (*queries, *cache), options)

    def append_latent(
        self,
        lengths: Sequence[int],
        tokens: int,
        dims: tuple[int, int] = (72, 16),
        stored: str | None = None,
        **options: object,
    ) -> Sample:
        cache, scale = self._latent_cache(lengths, sum(dims), 16, stored)
        angles = 3 * self.floats(max(lengths), dims[1] // 2)
        options |= {"cos": np.cos(angles), "sin": np.sin(angles)} | scale
        new = (self.normal(len(lengths), tokens, dim) for dim in dims)
        return Sample("append_latent", (*new, *cache), options)

    def quantized_matmul(
        self, rows: int, depth: int, columns: int, bits: int = 4, group_size: int | None = 32
    ) -> Sample:
        groups = -(-depth // (group_size or depth)), columns
        packed = self.rng.integers(-(2**31), 2**31, (-(-depth * bits // 32), columns), np.int32)
        scales = (self.rng.uniform(1, 4, groups) / 2**bits / depth**0.5).astype(np.float32)
        zero_points = self.rng.integers(0, 2**bits, groups, np.uint8)
        args = self.normal(rows, depth), packed, scales, zero_points, bits, group_size
        return Sample("quantized_matmul", args)
