"""Orbax and TensorStore write with each of their options, and the mount must show the arrays that they were given."""

import json
import os
import shutil

import jax
import jax.numpy as jnp
import jax_trees
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from flax import nnx
from jax_trees import flat, served

DTYPES = "float32 float16 bfloat16 int32 int8 uint16 bool complex64 float8_e4m3fn float8_e5m2".split()


def weights(seed=0):
    random = np.random.default_rng(seed)
    tree = {name: jnp.asarray(random.normal(size=(8, 6)) * 9).astype(name) for name in DTYPES}
    # The twins differ only in their values, and both lie within the root of the B-tree.
    tree |= {"twin": {name: jnp.asarray(random.normal(size=5), "float32") for name in ("a", "b/c", "d.e")}}
    large = jnp.asarray(random.normal(size=(1024, 4, 260)), "float32")
    return tree | {"large": large, "zeros": jnp.zeros((16, 4)), "scalar": jnp.float32(2.5)}


def named(arrays):
    return {name.replace("/", "%2F"): array for name, array in flat(arrays).items()}


@pytest.mark.parametrize("chunk_bytes", [None, 200_000])
@pytest.mark.parametrize("compressed", [True, False], ids=["zstd", "raw"])
@pytest.mark.parametrize("zarr3", [False, True], ids=["zarr2", "zarr3"])
@pytest.mark.parametrize("ocdbt", [True, False], ids=["ocdbt", "folders"])
def test_every_layout(ckptfs, tmp_path, ocdbt, zarr3, compressed, chunk_bytes):
    tree = {"params": jax_trees.shard(weights(), jax_trees.mesh(2, 2)), "step": 7, "name": "tiny", "none": None}
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3, use_compression=compressed)
    options = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=chunk_bytes), tree)
    ocp.Checkpointer(handler).save(tmp_path / "ckpt", args=ocp.args.PyTreeSave(tree, save_args=options))
    mount = ckptfs.mount(tmp_path / "ckpt")
    assert served(mount, "model/") == named(tree["params"])
    assert np.load(mount / "extra/step.npy") == 7
    assert json.loads((mount / "extra/name.json").read_text()) == "tiny"
    assert (mount / "problems.txt").read_text() == ""
    ckptfs.run("check", tmp_path / "ckpt")


def with_array(folder, driver, metadata, values):
    """A checkpoint whose only array TensorStore has written with these settings, which Orbax itself never chooses."""
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(folder, {"params": {"w": values}})
    shutil.rmtree(folder / "params.w")
    tree = json.loads((folder / "_METADATA").read_text())
    (folder / "_METADATA").write_text(json.dumps({"tree_metadata": tree["tree_metadata"]}))
    spec = {"driver": driver, "kvstore": f"file://{folder}/params.w", "metadata": {"shape": values.shape, **metadata}}
    ts.open(spec, create=True, dtype=values.dtype).result().write(values).result()


def grid(*shape):
    return {"chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}}}


def sub_chunks(*codecs, **settings):
    settings |= {"chunk_shape": [2, 3, 2], "codecs": ["bytes", *codecs]}
    return grid(4, 6, 4) | {"codecs": [{"name": "sharding_indexed", "configuration": settings}]}


ZSTD = {"compressor": {"id": "zstd"}, "chunks": [3, 4, 2]}
SETTINGS = {
    "edges": ("zarr", ZSTD),
    "fortran": ("zarr", ZSTD | {"order": "F"}),
    "big-endian": ("zarr", ZSTD | {"dtype": ">f4", "dimension_separator": "/"}),
    "fill": ("zarr", ZSTD | {"compressor": None, "dtype": "<f4", "fill_value": 1.5}),
    "no-index": ("zarr3", grid(3, 4, 2) | {"chunk_key_encoding": {"name": "v2"}}),
    "sub-chunks": ("zarr3", sub_chunks({"name": "zstd", "configuration": {"checksum": True}})),
    "index-first": ("zarr3", sub_chunks(index_location="start", index_codecs=["bytes"])),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_edges_sub_chunks_and_fill(ckptfs, tmp_path, name):
    values = np.arange(7 * 11 * 5, dtype="float32").reshape(7, 11, 5)
    values[:4, :6], values[3:, 8:] = 0, 1.5
    with_array(tmp_path / "ckpt", *SETTINGS[name], values)
    mount = ckptfs.mount(tmp_path / "ckpt")
    assert served(mount, "model/") == flat({"w": values})
    assert np.array_equal(np.load(mount / "views/dim1=2/rank1/model/w.npy"), values[:, 6:])


@pytest.mark.parametrize(
    ("codec", "driver", "metadata"),
    [
        ("blosc", "zarr", {"compressor": {"id": "blosc"}}),
        ("gzip", "zarr3", sub_chunks("gzip")),
        ("transpose", "zarr3", {"codecs": [{"name": "transpose", "configuration": {"order": [2, 1, 0]}}]}),
    ],
)
def test_an_unknown_codec_is_named(ckptfs, tmp_path, codec, driver, metadata):
    with_array(tmp_path / "ckpt", driver, metadata, np.ones((7, 11, 5), "float32"))
    assert f"codec '{codec}'" in ckptfs.run("ls", tmp_path / "ckpt", status=2).stderr


def test_four_bit_numbers_do_not_pass_for_bytes(ckptfs, tmp_path):
    tree = {"params": {"w": jnp.ones(3), "q": jnp.array([-1, 2], "int4")}}
    ocp.PyTreeCheckpointer().save(tmp_path / "ckpt", tree)
    mount = ckptfs.mount(tmp_path / "ckpt")
    assert served(mount, "model/").keys() == {"w"}
    assert list(np.load(mount / "extra/params/q/codes.npy") & 15) == [15, 2]
    assert "int4" in (mount / "problems.txt").read_text()


def test_each_network_keeps_its_own_optimizer(ckptfs, tmp_path):
    def network(value):
        params = {"w": jnp.full(3, value)}
        return {"params": params, "opt_state": optax.adam(0.1).update(params, optax.adam(0.1).init(params))[1]}

    tree = {"critic": network(1.0), "generator": network(2.0)}
    ocp.PyTreeCheckpointer().save(tmp_path / "ckpt", tree)
    mount, (adam, _) = ckptfs.mount(tmp_path / "ckpt"), tree["critic"]["opt_state"]
    assert served(mount, "model/") == flat(tree["critic"]["params"])
    assert served(mount, "optim/w/") == flat({"mu": adam.mu["w"], "nu": adam.nu["w"]})


def test_nnx(ckptfs, tmp_path):
    model = nnx.Sequential(nnx.Linear(4, 6, rngs=nnx.Rngs(0)), nnx.Linear(6, 2, rngs=nnx.Rngs(1)))
    optimizer = nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda model: model(jnp.ones(4)).sum())(model))
    ocp.PyTreeCheckpointer().save(tmp_path / "ckpt", {"model": nnx.state(model), "optimizer": nnx.state(optimizer)})
    mount = ckptfs.mount(tmp_path / "ckpt")
    assert served(mount, "model/") == flat(nnx.to_pure_dict(nnx.state(model)))
    nu = nnx.to_pure_dict(nnx.state(optimizer))["opt_state"][0]["nu"]["layers"][1]["kernel"]
    assert served(mount, "optim/layers.1.kernel/")["nu"] == jax_trees.described(nu)


def test_a_managers_run_leaves_out_the_save_in_progress(ckptfs, tmp_path, monkeypatch):
    run, seen = tmp_path / "run", []
    finalize = ocp.StandardCheckpointHandler.finalize

    def look_before_commit(handler, directory):
        finalize(handler, directory)
        seen.append((len(list(run.glob("[0-9]*"))), sorted(os.listdir(ckptfs.mount(run)))))

    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
    with ocp.CheckpointManager(run, options=options, metadata={"model": "tiny"}) as manager:
        for step in 1, 2, 3:
            state, data = ocp.args.StandardSave({"params": weights(step)}), ocp.args.JsonSave({"seen": 8 * step})
            manager.save(step, args=ocp.args.Composite(state=state, data=data), metrics={"loss": 1 / step})
            manager.wait_until_finished()
            if step == 2:
                monkeypatch.setattr(ocp.StandardCheckpointHandler, "finalize", look_before_commit)
    ((folders, listed),) = seen
    assert folders == 3
    assert [name for name in listed if name[0].isdigit()] == ["1", "2"]
    mount = ckptfs.mount(run)
    for step in 1, 2, 3:
        assert served(mount / str(step), "model/") == named(weights(step))
        assert json.loads((mount / f"{step}/extra/data.json").read_text()) == {"seen": 8 * step}
        assert json.loads((mount / f"{step}/extra/metrics.json").read_text()) == {"loss": 1 / step}
    ckptfs.run("diff", run / "1", run / "2", status=1)
