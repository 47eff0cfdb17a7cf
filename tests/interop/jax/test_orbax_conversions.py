"""Orbax restores what convert writes, and one run goes on alike under optax's AdamW and under torch's."""

import jax
import jax.numpy as jnp
import jax_trees
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax.training.train_state import TrainState
from jax_trees import flat, mesh
from torch import nn

SAVED_AT, END = 4, 9
OPTIONS = {"eps": 1e-8, "weight_decay": 0.1}
RATE, BETAS = 0.03, (0.8, 0.95)
LAYERS = ("frozen", "up", "down")


def batch(step):
    return np.random.default_rng(step).normal(size=(2, 16, 12)).astype("float32")


def initial(seed):
    """All the layers have one shape, so that only their names tell them apart."""
    random = np.random.default_rng(100 + seed)
    shapes = {"weight": (12, 12), "bias": (12,)}
    return {
        layer: {name: random.normal(0, 0.3, shape).astype("float32") for name, shape in shapes.items()}
        for layer in LAYERS
    }


class TorchJob:
    def __init__(self, seed, frozen=True):
        self.model = nn.ModuleDict({layer: nn.Linear(12, 12) for layer in LAYERS})
        state = {f"{layer}.{name}": torch.tensor(x) for layer, own in initial(seed).items() for name, x in own.items()}
        self.model.load_state_dict(state)
        self.model.frozen.requires_grad_(not frozen)
        trained = [(name, parameter) for name, parameter in self.model.named_parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, RATE, BETAS, **OPTIONS)

    def train(self, start, end):
        losses = []
        for step in range(start, end):
            x, y = torch.tensor(batch(step))
            for layer in LAYERS:
                x = self.model[layer](x).tanh()
            loss = (x - y).square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def save(self, path, step):
        torch.save({"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict(), "step": step}, path)

    def load(self, path):
        saved = torch.load(path)
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        return saved["step"]


def jax_state(seed, on, frozen=True, rate=RATE):
    tx = optax.adamw(rate, *BETAS, **OPTIONS)
    if frozen:
        labels = {layer: "frozen" if layer == "frozen" else "trained" for layer in LAYERS}
        tx = optax.chain(optax.clip(1e9), optax.partition({"frozen": optax.set_to_zero(), "trained": tx}, labels))
    state = TrainState.create(apply_fn=None, params=initial(seed), tx=tx)
    return jax_trees.shard(state.replace(step=jnp.int32(0)), on)


@jax.jit
def jax_step(state, x, y):
    def loss_of(params, x):
        for layer in LAYERS:
            x = jnp.tanh(x @ params[layer]["weight"].T + params[layer]["bias"])
        return jnp.square(x - y).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params, x)
    return state.apply_gradients(grads=gradients), loss


def jax_train(state, end):
    losses = []
    for step in range(int(state.step), end):
        state, loss = jax_step(state, *batch(step))
        losses.append(float(loss))
    return state, losses


def save(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def restore(path, like=None, on=None):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, like and jax_trees.abstract(like, on))


def assert_goes_on(losses, unbroken):
    assert len(losses) == END - SAVED_AT
    np.testing.assert_allclose(losses, unbroken, rtol=2e-6)


def test_from_optax_to_torch(ckptfs, tmp_path):
    state, _ = jax_train(jax_state(0, mesh(2, 2)), SAVED_AT)
    save(tmp_path / "source", state)
    job = TorchJob(1)
    job.train(0, 1)
    job.save(tmp_path / "like.pt", 1)
    done = ckptfs.run("convert", tmp_path / "source", tmp_path / "out.pt", "--like", tmp_path / "like.pt")
    assert "template's rate" in done.stderr
    assert "does not carry" not in done.stderr
    assert_goes_on(job.train(job.load(tmp_path / "out.pt"), END), jax_train(state, END)[1])


@pytest.mark.parametrize("template_steps", [0, 1])
def test_from_torch_to_a_managers_step(ckptfs, tmp_path, template_steps):
    job = TorchJob(0)
    job.train(0, SAVED_AT)
    job.save(tmp_path / "source.pt", SAVED_AT)
    # The rate is wrong until the schedule's own count has reached the source's step.
    like, _ = jax_train(jax_state(1, mesh(2, 2), rate=lambda n: jnp.where(n < SAVED_AT, 0.5, RATE)), template_steps)
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(template_steps, args=ocp.args.Composite(state=ocp.args.StandardSave(like)))
    out = tmp_path / "run" / str(SAVED_AT)
    ckptfs.run("convert", tmp_path / "source.pt", out, "--like", tmp_path / "run" / str(template_steps))
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        wanted = ocp.args.Composite(state=ocp.args.StandardRestore(jax_trees.abstract(like, mesh(3, 2))))
        state = manager.restore(manager.latest_step(), args=wanted).state
    assert len(state.params["up"]["weight"].addressable_shards) == 6
    assert_goes_on(jax_train(state, END)[1], job.train(SAVED_AT, END))


def test_from_torch_without_a_template(ckptfs, tmp_path):
    job = TorchJob(0, frozen=False)
    job.train(0, SAVED_AT)
    job.save(tmp_path / "source.pt", SAVED_AT)
    ckptfs.run("convert", tmp_path / "source.pt", tmp_path / "out", "--to", "orbax")
    state = restore(tmp_path / "out", jax_state(1, mesh(1, 1), frozen=False), mesh(4, 2))
    assert flat(restore(tmp_path / "out")) == flat(state)
    assert_goes_on(jax_train(state, END)[1], job.train(SAVED_AT, END))


@pytest.mark.parametrize("frozen_in_source", [True, False])
def test_jobs_that_train_other_layers_are_refused(ckptfs, tmp_path, frozen_in_source):
    job = TorchJob(0, frozen=frozen_in_source)
    job.train(0, SAVED_AT)
    job.save(tmp_path / "source.pt", SAVED_AT)
    save(tmp_path / "like", jax_state(1, mesh(1, 1), frozen=not frozen_in_source))
    done = ckptfs.run("convert", tmp_path / "source.pt", tmp_path / "out", "--like", tmp_path / "like", status=2)
    assert "frozen." in done.stderr


def test_weights_alone_start_the_templates_optimizer_afresh(ckptfs, tmp_path):
    torch.save(TorchJob(0).model.state_dict(), tmp_path / "source.pt")
    like, _ = jax_train(jax_state(1, mesh(2, 2), rate=lambda _: RATE), 1)
    save(tmp_path / "like", like)
    ckptfs.run("convert", tmp_path / "source.pt", tmp_path / "out", "--like", tmp_path / "like")
    assert flat(restore(tmp_path / "out", like, mesh(1, 2))) == flat(jax_state(0, mesh(1, 1), rate=lambda _: RATE))


def test_a_tree_keeps_its_keys_statistics_and_other_optimizers(ckptfs, tmp_path):
    def tree(seed):
        params = initial(seed)
        tx = optax.inject_hyperparams(optax.adafactor)(0.1 + seed, min_dim_size_to_factor=2)
        _, opt_state = tx.update(params, tx.init(params), params)
        stats = {"mean": jnp.arange(4.0) + seed}
        return {"params": params, "opt_state": opt_state, "batch_stats": stats, "key": jax.random.key(seed)}

    source, like = (jax_trees.shard(tree(seed), mesh(2, 2)) for seed in (0, 1))
    save(tmp_path / "source", source)
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(1, args=ocp.args.StandardSave(like))
    ckptfs.run("convert", tmp_path / "source", tmp_path / "out", "--like", tmp_path / "run/1")
    found = restore(tmp_path / "out/default", like, mesh(3, 1))
    assert found.pop("key") == jax.device_put(source.pop("key"), jax_trees.sharding(0, mesh(3, 1)))
    assert flat(found) == flat(source)


def test_a_large_array_is_cut_into_chunks(ckptfs, tmp_path):
    weights = {"a.wide": torch.randn(2, 4099, 4099), "a.half": torch.randn(5, 3).bfloat16()}
    torch.save(weights, tmp_path / "source.pt")
    ckptfs.run("convert", tmp_path / "source.pt", tmp_path / "out", "--to", "orbax")
    assert len(list((tmp_path / "out/params.a.wide").glob("[0-9]*"))) == 4
    found = restore(tmp_path / "out")["params"]["a"]
    assert np.array_equal(found["wide"], weights["a.wide"])
    assert found["half"].dtype == jnp.bfloat16
    assert np.array_equal(found["half"].astype("float32"), weights["a.half"].float())


@pytest.mark.parametrize("case", ["deep-tree", "manager-scanned", "nnx-v1", "plain-lion", "two-process"])
def test_a_fixture_in_its_own_layout_restores_like_itself(ckptfs, fixtures, tmp_path, case):
    source = fixtures / f"orbax-{case}/ckpt"
    ckptfs.run("convert", source, tmp_path / "out", "--like", source)
    folder = next(source.rglob("_METADATA")).parent.relative_to(source)
    checkpointer = ocp.PyTreeCheckpointer()
    leaves = checkpointer.metadata(source / folder).item_metadata.tree
    options = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), leaves)
    wanted = flat(checkpointer.restore(source / folder, restore_args=options))
    assert flat(checkpointer.restore(tmp_path / "out" / folder)) == wanted
