"""Runs ColabFold offline on a model of two blocks: fold.py MODE ARGS.

"parameters" writes random ones to the data folder, "float32" is the plain command in float32, and
"voltur" is `voltur colabfold` as if on a T4. "voltur-alone" also hides colabfold-legacy-kernels.
"voltur-api" hides them too, and calls `colabfold.batch.run` as a notebook does.
"""

import functools
import socket
import sys
from pathlib import Path

mode, *arguments = sys.argv[1:]


def refuse(*args, **options):
    raise SystemExit("ColabFold tried to reach the network")


socket.socket.connect = socket.getaddrinfo = refuse
if mode in ("voltur-alone", "voltur-api"):
    sys.modules["colabfold_legacy_kernels"] = None

import jax  # noqa: E402
import numpy as np  # noqa: E402
import voltur  # noqa: E402
from alphafold.model import config, model  # noqa: E402
from colabfold import batch  # noqa: E402
from colabfold.alphafold import models  # noqa: E402
from colabfold.batch import run  # noqa: E402
from voltur._cli import main  # noqa: E402
from weights import random_parameters  # noqa: E402


def shallow_config(name, full=config.model_config):
    result = full(name)
    trunk = result.model.embeddings_and_evoformer
    trunk.evoformer_num_block, trunk.extra_msa_stack_num_block = 2, 1
    return result


def write_parameters(runner, features, **options):
    if not runner.multimer_mode:
        features = jax.tree.map(lambda x: x[:1], features)
    length = features["aatype"].shape[-1]
    sizes = {"prev_msa_first_row": (256,), "prev_pair": (length, 128), "prev_pos": (37, 3)}
    previous = {name: np.zeros((length, *size), "float16") for name, size in sizes.items()}
    shapes = jax.eval_shape(runner.init, jax.random.PRNGKey(0), {**features, "prev": previous})
    flat = {
        f"{module}//{name}": x
        for module, arrays in random_parameters(shapes).items()
        for name, x in arrays.items()
    }
    folder = Path(arguments[arguments.index("--data") + 1], "params")
    np.savez(folder / "random.npz", **flat)
    for number in range(1, 6):
        kind = "multimer_v3" if runner.multimer_mode else "ptm"
        (folder / f"params_model_{number}_{kind}.npz").symlink_to("random.npz")
    sys.exit(0)


config.model_config = shallow_config
if mode.startswith("voltur"):
    models._on_gpu, models._compute_capability = lambda: True, lambda: 75
    if mode == "voltur-api":
        voltur.colabfold.install()
        queries, is_complex = batch.get_queries(arguments[0])
        settings = {"num_models": 1, "num_recycles": 0, "max_msa": "4:8", "data_dir": Path()}
        settings |= {"msa_mode": "single_sequence", "save_pair_representations": True}
        run(queries, arguments[1], is_complex=is_complex, **settings)
        sys.exit()
    sys.exit(main.main(["colabfold", *arguments]))
if mode == "parameters":
    models.get_model_haiku_params = lambda **options: {}
    model.RunModel.predict = write_parameters
batch.run = functools.partial(batch.run, use_bfloat16=False)
sys.argv[1:] = arguments
batch.main()
