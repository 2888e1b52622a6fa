import re
import zlib

import jax
import numpy as np


def random_parameters(shapes):
    """The models' own initialisers leave gates, biases and last layers constant."""

    def draw(path, like):
        module, name = (part.key for part in path)
        rng = np.random.default_rng(zlib.crc32(f"{module}/{name}".encode()))
        x = rng.standard_normal(like.shape, np.float32)
        if not name.endswith(("_w", "weights")):
            return 0.1 * x + np.float32(name == "scale")
        stacked = module.count("__layer_stack") or any(
            word in module for word in ("_stack", "evoformer_iteration", "embedding_iter")
        )
        shape = like.shape[stacked:] or (1,)
        inputs = np.prod(shape[:-1]) if name == "output_w" else shape[0]
        if re.search("pair_attention./[qk]_projection", module):  # AlphaFold3 transposes these
            inputs = shape[-1]
        return x / np.float32(np.sqrt(inputs))

    return jax.tree_util.tree_map_with_path(draw, shapes)
