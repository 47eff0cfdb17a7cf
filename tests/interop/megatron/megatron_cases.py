"""Saves of Megatron-LM, each with the values that its live parameters and optimizer had."""

import contextlib
import dataclasses
import itertools
import re
from pathlib import Path
from unittest import mock

import megatron_jobs  # isort: skip
import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.utils import unwrap_model
from megatron.training import checkpointing
from three_trainers import Job

STEPS = 2
GROUP_MARKS = ("wd_mult", "max_lr", "is_expert_parallel")
# torch_dist gives the norms the names that they have with Transformer Engine. The legacy format has the live ones.
LIVE_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


def _own_states(optimizer, parameter):
    """The group and the states that this rank has of a parameter, with NaN where another rank has the elements."""
    for link in optimizer.chained_optimizers:
        if parameter in getattr(link, "model_param_group_index_map", ()):
            span = link._get_model_param_range_map(parameter)["param"]
            states = {}
            for name, part in link._get_main_param_and_optimizer_states(parameter).items():
                whole = states["fp32" if name == "param" else name] = torch.full(parameter.shape, torch.nan)
                whole.view(-1)[span.start : span.end] = part.detach()
            return link.param_groups[link.model_param_group_index_map[parameter][0]], states
        master = getattr(parameter, "main_param", parameter)
        for group in () if hasattr(link, "model_param_group_index_map") else link.param_groups:
            if any(member is master for member in group["params"]):
                return group, link.optimizer.state[master] | ({} if master is parameter else {"fp32": master})
    return None, {}


def _own_boxes(chunks, optimizer):
    """Yields (path, whole shape, offsets, values, marks of the group). Megatron itself says where each box lies."""
    for chunk in unwrap_model(chunks):
        for place in chunk.sharded_state_dict().values():
            if not isinstance(place, ShardedTensor | ShardedTensorFactory):
                continue
            group, states = _own_states(optimizer, place.data)
            for state, values in {None: place.data, **states}.items():
                if isinstance(place, ShardedTensorFactory):
                    parts = dataclasses.replace(place, data=values.detach()).build()
                else:
                    parts = [dataclasses.replace(place, data=values.detach(), dtype=values.dtype)]
                for part in parts:
                    path = f"optim/{part.key}/{state}" if state else f"model/{part.key}"
                    stacked = part.data.reshape((1,) * part.prepend_axis_num + part.data.shape).clone()
                    marks = group and tuple(group[mark] for mark in GROUP_MARKS)
                    yield path, part.global_shape, part.global_offset, stacked, marks


def _live_values(chunks, optimizer):
    by_rank, tensors, groups = [None] * dist.get_world_size(), {}, {}
    dist.all_gather_object(by_rank, list(_own_boxes(chunks, optimizer)))
    for path, shape, offsets, values, marks in (box for boxes in by_rank for box in boxes):
        whole = tensors.setdefault(path, torch.full(shape, torch.nan, dtype=values.dtype))
        box = whole[tuple(slice(start, start + size) for start, size in zip(offsets, values.shape, strict=True))]
        box.copy_(box.where(~box.isnan(), values))
        if marks:
            groups[path.split("/")[1]] = marks
    assert not any(tensor.isnan().any() for tensor in tensors.values())
    return tensors | {f"optim/{name}/step": torch.tensor(STEPS) for name in groups}, groups


def _legacy_names(name, shape):
    """Yields each name that the legacy format has for a stacked weight, with its index in that."""
    for stored, live in LIVE_NORMS.items():
        name = name.replace(stored, live)
    name = re.sub(r"layers\.(?!\d)", "layers.{}.", name).replace("experts.experts.", "experts.local_experts.{}.")
    for index in itertools.product(*map(range, shape[: name.count("{}")])):
        yield name.format(*index), index


def _unstacked(tensors, groups):
    rows, marks = {}, {}
    for path, tensor in tensors.items():
        stacked = path.split("/")[1]
        for name, index in _legacy_names(stacked, tensors[f"model/{stacked}"].shape):
            rows[path.replace(stacked, name)] = tensor[index] if tensor.ndim else tensor
            marks |= {name: groups[stacked]} if stacked in groups else {}
    return rows, marks


def with_grouped_order():
    """IMITATED: registers every expert's fc1 before any fc2, as Transformer Engine's grouped experts do."""
    construct = SequentialMLP.__init__

    def grouped(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        first = torch.nn.ModuleList(expert.linear_fc1 for expert in self.local_experts)
        self._modules = {"first": first, **self._modules}

    return mock.patch.object(SequentialMLP, "__init__", grouped)


def without_sequence_parallelism():
    """Experts under tensor parallelism ask for it while they train, and Megatron's own norms do not have it."""
    return mock.patch.object(MoELayer, "training", property(lambda _: False, lambda *_: None), create=True)


def with_prediction_layers():
    def model(config, layers, *args, vp_stage, **kwargs):
        spec = gpt_layer_specs.get_gpt_mtp_block_spec(config, layers, False, vp_stage=vp_stage)
        return GPTModel(config, layers, *args, vp_stage=vp_stage, mtp_block_spec=spec, **kwargs)

    return mock.patch.object(megatron_jobs, "GPTModel", model)


def with_gathered_buffers():
    """The layout dp_zero_gather_scatter, which no argument chooses any more."""
    build = checkpointing._build_sharded_state_dict_metadata
    layout = {"distrib_optim_sharding_type": "dp_zero_gather_scatter"}
    return mock.patch.object(checkpointing, build.__name__, lambda *args, **kwargs: build(*args, **kwargs) | layout)


def save(job, folder, change=contextlib.nullcontext):
    """Trains, and saves into folder/save. Returns {path in the tree: tensor} and {name: the marks of its group}."""
    saving = mock.patch.object(checkpointing, "save_checkpoint", wraps=checkpointing.save_checkpoint)
    live = []

    def record(_, chunks, optimizer, *rest):
        live.extend(_live_values(chunks, optimizer))
        return mock.DEFAULT

    with contextlib.chdir(folder), change(), saving as spy:
        spy.side_effect = record
        megatron_jobs.train(job.but(stop=STEPS, save_in=Path("save")))
    return _unstacked(*live) if "--ckpt-format torch " in f"{job.flags} " else live


def megatron(model, ranks, flags):
    return Job("megatron", model, ranks, f"--bf16 --no-save-rng {flags}")
