"""ColabDesign's design model, with no parameter file."""

import jax
import numpy as np

# ColabDesign 1.1.1 uses these names, which jax 0.6 dropped.
for alias in ("map", "flatten", "unflatten", "leaves"):
    setattr(jax, f"tree_{alias}", getattr(jax.tree, alias))

# It also uses these keywords, which later versions dropped.
clip = jax.numpy.clip
jax.numpy.clip = lambda x, a_min=None, a_max=None, **bounds: clip(
    x, bounds.get("min", a_min), bounds.get("max", a_max)
)

import colabdesign  # noqa: E402


def shorten(model):
    trunk = model._cfg.model.embeddings_and_evoformer
    trunk.evoformer_num_block, trunk.extra_msa_stack_num_block = 2, 1


def designer(multimer, half, length, is_short=True):
    """A model with templates, and the arguments of its gradient."""
    options = {"use_multimer": multimer, "use_templates": True, "use_bfloat16": half}
    model = colabdesign.mk_af_model("hallucination", model_names=[], **options)
    if is_short:
        shorten(model)
    model.prep_inputs(length=length)
    model.restart(seed=0)
    model.set_opt(dropout=False, soft=1.0)
    sizes = {"prev_msa_first_row": (256,), "prev_pair": (length, 128), "prev_pos": (37, 3)}
    previous = {name: np.zeros((length, *size), "float32") for name, size in sizes.items()}
    return model, {**model._inputs, "opt": model.opt, "prev": previous}


def parameter_shapes(multimer, is_short=True):
    model, inputs = designer(multimer, False, 9, is_short)
    runner, shapes = model._model["runner"], []

    def apply(_, key, features):
        shapes.append(jax.eval_shape(runner.init, key, features))
        zeros = jax.tree.map(lambda x: jax.numpy.zeros(x.shape, x.dtype), shapes[0])
        return runner.apply_fn(zeros, key, features)

    runner.apply = apply
    jax.eval_shape(model._model["fn"], model._params, None, inputs, jax.random.PRNGKey(0))
    return shapes[0]
