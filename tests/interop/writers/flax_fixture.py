"""Writes the fixture orbax-v04-aggregated. usage: python flax_fixture.py FOLDER

It needs orbax-checkpoint 0.4.4, tensorstore 0.1.51, jax 0.4.20, flax 0.7.5 and optax 0.1.7.
"""

import hashlib
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.training import orbax_utils
from flax.training.train_state import TrainState
from orbax.checkpoint import msgpack_utils

ABOUT = """orbax-checkpoint 0.4.4, tensorstore 0.1.51, jax 0.4.20, flax 0.7.5, optax 0.1.7, CPU.
A linen TrainState with AdamW, saved with Flax's save_args_from_target, which puts the arrays into the msgpack file
`checkpoint`. One array is left to zarr. The size above which msgpack's arrays are cut is LOWERED from 1 GiB.
"""


def row(path, array):
    array = np.asarray(array)
    shape = ",".join(map(str, array.shape))
    return f"{path}\t{array.dtype.name}\t[{shape}]\t{hashlib.sha256(array.tobytes()).hexdigest()}\n"


folder = Path(sys.argv[1]).resolve()
random = np.random.default_rng(0)
shapes = {"kernel": ((9, 20), "float32"), "bias": ((20,), "bfloat16"), "scale": ((), "float32")}
params = {
    layer: {name: jnp.asarray(random.normal(size=shape), dtype) for name, (shape, dtype) in shapes.items()}
    for layer in ("Dense_0", "Dense_1")
}
state = TrainState.create(apply_fn=None, params=params, tx=optax.adamw(0.1))
state = state.apply_gradients(grads=jax.tree_util.tree_map(jnp.sin, params))
options = orbax_utils.save_args_from_target(state)
options.params["Dense_1"]["kernel"] = ocp.SaveArgs()
msgpack_utils.MAX_CHUNK_SIZE = 400
ocp.PyTreeCheckpointer().save(folder / "ckpt", state, save_args=options)
adam = state.opt_state[0]
trees = {"model/{}": state.params, "optim/{}/mu": adam.mu, "optim/{}/nu": adam.nu}
rows = [
    row(path.format(f"{layer}.{name}"), tree[layer][name])
    for path, tree in trees.items()
    for layer in params
    for name in shapes
]
(folder / "expected.tsv").write_text("".join(sorted(rows)))
(folder / "ABOUT").write_text(ABOUT)
