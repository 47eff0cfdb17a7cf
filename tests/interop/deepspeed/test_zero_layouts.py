"""Data-parallel layouts that DeepSpeed's converters refuse or get wrong, judged by the live engine."""

from unittest import mock

import forked_ranks
import pytest
import small_nets
import torch
import torch.distributed as dist
import tree_checks
import zero_jobs
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime import engine as engine_module
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from zero_jobs import BF16, BF16_OPTIMIZER, FP16, zero

CONFIGS = {
    "round-robin": zero(2, round_robin_gradients=True) | BF16,
    "round-robin-aligned": zero(2, round_robin_gradients=True, parameter_alignment=True) | BF16,
    "elastic": zero(2, elastic_checkpoint=True) | BF16,
    "elastic-aligned": zero(1, elastic_checkpoint=True, parameter_alignment=True),
    "bf16-optimizer": zero(1) | BF16_OPTIMIZER,
    "zero2-fp16": zero(2) | FP16,
    "zero3-fp16": zero(3) | FP16,
    "zero2-legacy-files": zero(2) | {"checkpoint": {"checkpoint_serialization": False}},
}
# Name: (config, whether the optimizer counts as fused).
STAGE_0 = {"fp32": ({}, False), "bf16": (BF16, False), "fp16": (FP16, False), "fp16-fused": (FP16, True)}


def trained(config):
    model = small_nets.Net(small_nets.Sizes())
    # DeepSpeed wants a CPU with float16 instructions, although torch computes in float16 on any.
    get_accelerator().is_fp16_supported = lambda: True
    engine = zero_jobs.start(model, small_nets.adamw(model), config)
    zero_jobs.train(engine, range(2))
    assert engine.skipped_steps == 0
    return engine


def save_zero(folder, config):
    engine = trained(config)
    engine.save_checkpoint(folder)
    return zero_jobs.live(engine)


@pytest.mark.parametrize("name", CONFIGS)
def test_zero(ckptfs, tmp_path, name):
    live = forked_ranks.launch(3, save_zero, tmp_path, CONFIGS[name])[0]
    tree_checks.assert_identical(tree_checks.read_tree(ckptfs.mount(tmp_path)), live)


def save_with_fp32_modules(folder, modules):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(3)))
    for layer in model:
        layer.register_forward_pre_hook(lambda module, inputs: inputs[0].to(module.weight.dtype))
    config = zero(3, sub_group_size=1) | BF16 | {"data_types": {"keep_in_fp32_modules": modules}}
    engine = zero_jobs.start(model, torch.optim.AdamW(model.parameters()), config)
    zero_jobs.train(engine, range(2), lambda _: engine(torch.randn(8, 4)).square().mean())
    engine.save_checkpoint(folder)
    return zero_jobs.live(engine)


@pytest.mark.parametrize("modules", [[], ["1"]], ids=["one-dtype", "two-dtypes"])
def test_a_group_that_zero_3_sorted_by_dtype_has_no_known_order(ckptfs, tmp_path, modules):
    live = forked_ranks.launch(2, save_with_fp32_modules, tmp_path, modules)[0]
    tree = ckptfs.mount(tmp_path)
    tree_checks.assert_identical(tree_checks.read_tree(tree), live)
    assert (tree / "export" / "optimizer.pt").exists() == (not modules)


def save_with_batch_norm(folder, stage):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    zero_jobs.start(model, torch.optim.AdamW(model.parameters()), zero(stage)).save_checkpoint(folder)
    return model.state_dict()._metadata


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_the_versions_of_the_modules_are_exported(ckptfs, tmp_path, stage):
    versions = forked_ranks.launch(1, save_with_batch_norm, tmp_path, stage)[0]
    assert torch.load(ckptfs.mount(tmp_path) / "export" / "state.pt")["model"]._metadata == versions


def stage_0_states(wrapper):
    """(parameter, its states) in the optimizer's order."""
    if isinstance(wrapper, FP16_Optimizer):
        for group, master in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat, strict=True):
            flat = wrapper.optimizer.state[master] | {"fp32": master.detach()}
            sizes = [weight.numel() for weight in group]
            for i, weight in enumerate(group):
                yield weight, {key: x.split(sizes)[i].view(weight.shape) if x.ndim else x for key, x in flat.items()}
    elif hasattr(wrapper, "fp32_groups"):
        for group, masters in zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True):
            for weight, master in zip(group, masters, strict=True):
                yield weight, wrapper.optimizer.state[master] | {"fp32": master.detach()}
    else:
        yield from ((weight, wrapper.state[weight]) for group in wrapper.param_groups for weight in group["params"])


def save_stage_0(folder, config, fused):
    # The engine picks FP16_Optimizer by the optimizer's class. FusedAdam needs a compiler, so AdamW takes its place.
    with mock.patch.object(engine_module, "FusedAdam", torch.optim.AdamW if fused else engine_module.FusedAdam):
        engine = trained(config)
    assert isinstance(engine.optimizer, FP16_Optimizer) == fused
    engine.save_checkpoint(folder)
    states = {engine.param_names[weight]: state for weight, state in stage_0_states(engine.optimizer)}
    return list(states), tree_checks.by_path(engine.module.state_dict(), states)


@pytest.mark.parametrize("name", STAGE_0)
def test_stage_0(ckptfs, tmp_path, name):
    names, live = forked_ranks.launch(2, save_stage_0, tmp_path / "ckpt", *STAGE_0[name])[0]
    (tmp_path / "names.txt").write_text("".join(f"{name}\n" for name in names))
    tree = ckptfs.mount(tmp_path / "ckpt", "--names", tmp_path / "names.txt")
    tree_checks.assert_identical(tree_checks.read_tree(tree), live)

    # No file has the names: without them, a state may go unnamed but never under a wrong one.
    for path, tensor in tree_checks.read_tree(ckptfs.mount(tmp_path / "ckpt", "--no-overlay")).items():
        assert path.startswith("optim/#") or torch.equal(tensor, live[path]), path


def save_and_partition(folder):
    """This rank's slices of ZeRO-3's flat buffers, padding included."""
    engine = trained(zero(3, sub_group_size=50) | BF16)
    engine.save_checkpoint(folder)
    wrapper, states = engine.optimizer, {}
    for group, master in zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True):
        flat = wrapper.optimizer.state[master] | {"fp32": master.detach()}
        sizes = [weight.partition_numel() for weight in group]
        for i, weight in enumerate(group):
            states[engine.param_names[weight]] = {key: x.split(sizes)[i] if x.ndim else x for key, x in flat.items()}
    return tree_checks.by_path({}, states)


def test_the_flat_view_equals_the_partitions_of_zero_3(ckptfs, tmp_path):
    partitions = forked_ranks.launch(4, save_and_partition, tmp_path)
    view = ckptfs.mount(tmp_path) / "views" / "flat=4"
    for rank, expected in enumerate(partitions):
        tree_checks.assert_identical(tree_checks.read_tree(view / f"rank{rank}", ("optim/",)), expected, f"rank {rank}")


def partition_weights(file):
    model = small_nets.Net(small_nets.Sizes())
    if dist.get_rank() == 0:
        torch.save({"model": model.state_dict()}, file)
    zero_jobs.start(model, small_nets.adamw(model), zero(3))
    shards = {}
    for name, weight in model.named_parameters():
        # DeepSpeed leaves a weight's padding unset.
        shards[f"model/{name}"] = shard = weight.ds_tensor.detach().clone()
        shard[max(0, weight.ds_numel - dist.get_rank() * len(shard)) :] = 0
    return shards


@pytest.mark.parametrize("world_size", [3, 5])
def test_the_flat_view_of_a_plain_file_is_how_zero_3_cuts_it(ckptfs, tmp_path, world_size):
    partitions = forked_ranks.launch(world_size, partition_weights, tmp_path / "model.pt")
    view = ckptfs.mount(tmp_path / "model.pt") / "views" / f"flat={world_size}"
    for rank, expected in enumerate(partitions):
        shown = tree_checks.read_tree(view / f"rank{rank}")
        tree_checks.assert_identical({path: shown[path] for path in expected}, expected, f"rank {rank}")
