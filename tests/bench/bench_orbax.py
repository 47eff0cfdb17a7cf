"""Writes the benchmark's Orbax checkpoint: the Adam run of bench_inputs.py's model, with Orbax's defaults on 4 devices.

usage: python bench_orbax.py orbax FOLDER        in the jax environment
"""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

WIDTH, DEVICES = 1024, 4
LAYER = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
SHAPES = {"embed": (32, 1)} | {f"layers_{n}_{name}": shape for n in range(10) for name, shape in LAYER.items()}

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", DEVICES)
random = np.random.default_rng(0)
rows = NamedSharding(Mesh(np.array(jax.devices()), ("fsdp",)), PartitionSpec("fsdp"))


def tree(scale):
    def array(shape):
        return jax.device_put(scale * random.standard_normal([WIDTH * length for length in shape], np.float32), rows)

    return {name: array(shape) for name, shape in SHAPES.items()}


def describe(array):
    return {"shape": array.shape, "digest": {"float32": hashlib.sha256(np.asarray(array)).hexdigest()}}


folder = Path(sys.argv[2]).resolve()
shutil.rmtree(folder, ignore_errors=True)
params, adam = tree(0.02), optax.scale_by_adam()
state = adam.update(tree(0.001), adam.init(params))[1]
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(folder / "ckpt", {"params": params, "opt_state": (state,)})
trees = {"model/{}": params, "optim/{}/mu": state.mu, "optim/{}/nu": state.nu}
truth = {path.format(name): describe(array) for path, arrays in trees.items() for name, array in arrays.items()}
(folder / "truth.json").write_text(json.dumps(truth))
