"""Train, save and load with FSDP2, as PyTorch's own recipe does. Every function runs on all ranks."""

import small_nets
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import tree_checks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def world_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def shard(model, mesh=None, **options):
    mesh = mesh or world_mesh()
    for module in model.modules():
        if isinstance(module, small_nets.Block):
            fully_shard(module, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def shard_over_tp(model, tp):
    """FSDP2 over tensor parallel: each block's `up` is cut by rows of its weight, and its `down` by columns."""
    mesh = init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))
    for block in model.blocks:
        # The activation stays a DTensor, since an uneven cut cannot be rebuilt from a local tensor.
        plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
        parallelize_module(block, mesh["tp"], plan)
    return shard(model, mesh["dp"])


def train(model, optimizer, steps, inputs=small_nets.batch):
    for step in steps:
        model(inputs(step)).backward()
        optimizer.step()
        optimizer.zero_grad()


def state_dict(model, optimizer):
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state}


def save(model, optimizer, folder):
    dcp.save(state_dict(model, optimizer), checkpoint_id=folder)


def load(model, optimizer, folder):
    state = state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def live(model, optimizer):
    """{path: tensor or DTensor}, straight from the objects that train."""
    states = {name: optimizer.state[weight] for name, weight in model.named_parameters() if weight in optimizer.state}
    return tree_checks.by_path(model.state_dict(), states)


def _copies(tensors, unwrap):
    with torch.no_grad():
        return {path: (unwrap(each) if isinstance(each, DTensor) else each).clone() for path, each in tensors.items()}


def whole(tensors):
    return _copies(tensors, DTensor.full_tensor)


def local(tensors):
    return _copies(tensors, DTensor.to_local)
