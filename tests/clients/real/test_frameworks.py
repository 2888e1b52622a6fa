"""Other people's models, unmodified, under `voltur.install`."""

import os
import re

os.environ["KERAS_BACKEND"] = "jax"

import equinox as eqx
import esm
import jax
import jax.numpy as jnp
import keras
import keras_hub
import numpy as np
import pytest
import transformers
import voltur
from voltur._testing import oracle

LIBRARY = "sm75-host"
KEY = jax.random.key(0)
X = np.random.default_rng(0).standard_normal((2, 24, 32), "float32")
TOKENS = np.random.default_rng(0).integers(1, 50, (2, 24), "int32")
# The second row is padded on the left.
REAL = np.arange(24) >= np.array([[0], [3]])

pytestmark = pytest.mark.filterwarnings("error:voltur")


def flat(tree):
    return np.concatenate([oracle.wide(x).ravel() for x in jax.tree.leaves(tree)])


def rewritten(function, *args):
    """Proves that our attention runs, and that no softmax is left."""
    with voltur.install(LIBRARY):
        lowered = jax.jit(function).lower(*args)
        assert "_attention_v" in lowered.as_text()
        assert not re.search(r"stablehlo.exponential .*tensor<(\d+x){4}", lowered.as_text())
        return lowered.compile()(*args)


def check(function, *args):
    expected = flat(jax.jit(function)(*args))
    assert 1e-6 < oracle.relative_error(flat(rewritten(function, *args)), expected) < 3e-3


def trained(forward):
    def loss(parameters):
        y = forward(parameters)
        return jnp.sin(y).sum(), y

    return jax.grad(loss, has_aux=True)


def check_keras(layer, *args, **options):
    layer(*args, **options)
    state = [x.value for x in layer.non_trainable_variables]
    weights = [x.value for x in layer.trainable_variables]
    check(trained(lambda w: layer.stateless_call(w, state, *args, **options)[0]), weights)


@pytest.mark.parametrize("rate", [0.0, 0.2])
def test_equinox(rate):
    layer = eqx.nn.MultiheadAttention(4, 32, dropout_p=rate, key=KEY)
    arrays, static = eqx.partition(layer, eqx.is_array)
    mask = np.tri(24, k=-1, dtype=bool)
    check(
        trained(lambda a: jax.vmap(lambda x: eqx.combine(a, static)(x, x, x, mask, key=KEY))(X)),
        arrays,
    )


@pytest.mark.parametrize("rate", [0.0, 0.2])
@pytest.mark.parametrize("grouped", [False, True])
def test_keras(rate, grouped):
    layers = keras.layers
    layer = (
        layers.GroupQueryAttention(8, 4, 2, rate)
        if grouped
        else layers.MultiHeadAttention(4, 8, dropout=rate)
    )
    check_keras(
        layer,
        X,
        X,
        attention_mask=np.repeat(REAL[:, None], 24, 1),
        use_causal_mask=True,
        training=True,
    )


SIZES = {
    "vocabulary_size": 50,
    "num_layers": 1,
    "hidden_dim": 32,
    "intermediate_dim": 32,
    "dropout": 0.1,
}
GROUPS = {"num_query_heads": 4, "num_key_value_heads": 2}
HUB = {
    "Gemma": lambda: keras_hub.models.GemmaBackbone(
        **SIZES, **GROUPS, head_dim=8, attention_logit_soft_cap=5
    ),
    "Llama": lambda: keras_hub.models.LlamaBackbone(**SIZES, **GROUPS),
    "GPT-2": lambda: keras_hub.models.GPT2Backbone(**SIZES, num_heads=4),
}


@pytest.mark.parametrize("name", HUB)
def test_keras_hub(name):
    check_keras(
        HUB[name](), {"token_ids": TOKENS, "padding_mask": REAL.astype("int32")}, training=True
    )


def test_keras_hub_decodes_on_its_cache():
    model = keras_hub.models.GemmaCausalLM(HUB["Gemma"]())
    cache = jax.random.normal(KEY, (2, 1, 2, 300, 2, 8))
    check(lambda cache, i: model.call_with_cache(TOKENS[:, :1], cache, i)[1], cache, 270)


def test_keras_fits():
    def losses():
        keras.utils.set_random_seed(0)
        x = keras.Input(X.shape[1:])
        model = keras.Model(x, keras.layers.MultiHeadAttention(4, 8, dropout=0.1)(x, x))
        model.compile("adam", "mse")
        return np.array(model.fit(X, X, epochs=5, verbose=0).history["loss"])

    expected = losses()
    with voltur.install(LIBRARY):
        assert 0 < oracle.relative_error(losses(), expected) < 1e-4


TINY = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 32,
}
FLAX = {
    "BERT": lambda: transformers.FlaxBertModel(transformers.BertConfig(**TINY)),
    "GPT-2": lambda: transformers.FlaxGPT2Model(
        transformers.GPT2Config(50, n_embd=32, n_layer=1, n_head=4)
    ),
    "Llama": lambda: transformers.FlaxLlamaModel(
        transformers.LlamaConfig(**TINY, num_key_value_heads=2)
    ),
}


@pytest.mark.parametrize("name", FLAX)
def test_transformers(name):
    model = FLAX[name]()
    check(
        trained(lambda p: model(TOKENS, REAL, params=p, dropout_rng=KEY, train=True)[0]),
        model.params,
    )


def test_transformers_decodes_on_its_cache():
    model = FLAX["Llama"]()
    options = {
        "attention_mask": np.ones((2, 300), "int32"),
        "position_ids": np.tile(np.arange(4), (2, 1)),
    }
    check(
        lambda cache: model(TOKENS[:, :4], past_key_values=cache, **options)[0],
        model.init_cache(2, 300),
    )


def test_tokamax():
    import tokamax

    q = jnp.asarray(X.reshape(2, 24, 4, 8))
    options = {"mask": jnp.asarray(REAL[:, None, None]), "is_causal": True, "logits_soft_cap": 5.0}
    check(
        trained(lambda q: tokamax.dot_product_attention(q, q, q, **options, implementation="xla")),
        q,
    )


def assert_as_exact_as_bfloat16(logits, weights):
    """`logits` takes a dtype, and gives a function of the weights."""
    half = jax.tree.map(lambda x: jnp.asarray(x, "bfloat16"), weights)
    exact = flat(jax.jit(logits("float32"))(jax.tree.map(lambda x: x.astype("float32"), half)))
    native = oracle.relative_error(flat(jax.jit(logits("bfloat16"))(half)), exact)
    ours = oracle.relative_error(flat(rewritten(logits("bfloat16"), half)), exact)
    print(f"native {native:.2e}, ours {ours:.2e}")
    assert ours <= native


def test_smollm():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = "The tensor cores of a V100 multiply float16 matrices, and add the products in float32."
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="np").input_ids
    weights = transformers.FlaxLlamaModel.from_pretrained(name).params
    config = transformers.AutoConfig.from_pretrained(name)

    def logits(dtype):
        model = transformers.FlaxLlamaModel(config, dtype=jnp.dtype(dtype), _do_init=False)
        return lambda p: model(tokens, params=p)[0] @ p["embed_tokens"]["embedding"].T

    assert_as_exact_as_bfloat16(logits, weights)


def test_esm():
    tokens, weights = esm.encode(esm.UBIQUITIN), esm.weights()
    assert (esm.logits(weights, tokens).argmax(-1) == tokens).mean() > 0.9
    assert_as_exact_as_bfloat16(lambda dtype: lambda w: esm.logits(w, tokens), weights)
