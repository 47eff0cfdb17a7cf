"""FSDP2 saves on 3 ranks without the late layers' state; primed, it resumes on 4."""

import cases
import priming_job as job
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor


def build(seed):
    torch.manual_seed(seed)
    model = job.Net()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    return model, torch.optim.AdamW(job.two_groups(model), lr=0.01)


def gathered(model, optimizer):
    values = job.live_values(model, optimizer)
    return {path: value.full_tensor() if isinstance(value, DTensor) else value for path, value in values.items()}


def save(folder):
    model, optimizer = build(seed=0)
    job.train(model, optimizer, job.BEFORE, dist.get_rank())
    job.save(model, optimizer, folder / "ckpt")
    values = gathered(model, optimizer)
    if dist.get_rank() == 0:
        torch.save(values, folder / "live.pt")


@torch.no_grad()
def carry_over(values):
    """The run that never met a checkpoint: the 3 ranks' live tensors, put straight into a job of 4."""
    model, optimizer = build(seed=1)
    for path, value in values.items():
        _, name, *key = path.split("/")
        parameter = model.get_parameter(name)
        if value.ndim:
            value = distribute_tensor(value, parameter.device_mesh, parameter.placements)
        if key:
            optimizer.state[parameter][key[0]] = value
        else:
            parameter.copy_(value)
    return model, optimizer


def finish(model, optimizer):
    job.train(model, optimizer, job.AFTER, dist.get_rank())
    return {path: job.bits(value) for path, value in gathered(model, optimizer).items()}


def resume(folder, exports):
    unbroken = finish(*carry_over(torch.load(folder / "live.pt")))
    assert "optim/late.weight/exp_avg" in unbroken
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        job.load(*build(seed=2), folder / "ckpt")
    for export in exports:
        model, optimizer = build(seed=2)
        job.load(model, optimizer, export)
        assert finish(model, optimizer) == unbroken, export


def test_three_ranks_to_four(ckptfs, tmp_path):
    cases.run_ranks(3, save, tmp_path)
    ckptfs.run("prime", tmp_path / "ckpt")
    ckptfs.run("export", "--link", tmp_path / "ckpt", "export/dcp", tmp_path / "linked")
    mount = ckptfs.mount(tmp_path / "ckpt")
    exports = [mount / "export/dcp", mount / "views/dim0=4/export/dcp", tmp_path / "linked"]
    cases.run_ranks(4, resume, tmp_path, exports)
