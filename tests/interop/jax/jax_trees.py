"""Eight CPU devices, and ways to put trees of arrays on them and to compare those with a mount."""

import json

import jax
import numpy as np
import tree_checks
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)


def mesh(*shape):
    return Mesh(np.array(jax.devices()[: np.prod(shape)]).reshape(shape), ("x", "y"))


def sharding(array, on):
    """Each of the first two axes is cut, if the mesh divides it."""
    axes = [name if length % on.shape[name] == 0 else None for name, length in zip("xy", np.shape(array), strict=False)]
    return NamedSharding(on, PartitionSpec(*axes))


def shard(tree, on):
    return jax.tree.map(lambda array: jax.device_put(array, sharding(array, on)), tree)


def abstract(tree, on):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(x, on)), tree)


def described(array):
    array = np.asarray(array)
    return array.dtype.name, list(array.shape), array.tobytes()


def served(tree, prefix):
    """The tensors whose paths start with the prefix, by the rest of those, as described() gives them."""
    return {
        path.removeprefix(prefix): (row["dtype"], json.loads(row["shape"]), (tree / f"{path}.bin").read_bytes())
        for path, row in tree_checks.index(tree).items()
        if path.startswith(prefix)
    }


def flat(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): described(leaf) for path, leaf in leaves}
