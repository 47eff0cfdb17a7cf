"""Resumes FSDP2 through Reader, under torchrun. usage: reader_job.py JOBS.pt OUT

Each job is (a function that makes the model and the optimizer, a function that trains them, Reader's arguments).
"""

import os
import socket
import subprocess
import sys

import ckptfs.torch
import fsdp_jobs
import proc_stats
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import tree_checks
from torch.distributed.checkpoint.state_dict import set_state_dict
from torch.distributed.tensor import DTensor


def trained_state(model, optimizer):
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return fsdp_jobs.whole(
        tree_checks.by_path(trained, {name: optimizer.state[each] for name, each in trained.items()})
    )


def own_bytes(model, optimizer):
    """Tied weights count once."""
    tensors = [
        each.to_local() if isinstance(each, DTensor) else each for each in fsdp_jobs.live(model, optimizer).values()
    ]
    return sum({each.data_ptr(): each.nbytes for each in tensors}.values())


def resume(start, train, options, state_folder):
    model, optimizer = start()
    state = fsdp_jobs.state_dict(model, optimizer)
    # The modules that a first load imports would count as bytes read. The load that counts has no index either.
    dcp.load({}, storage_reader=ckptfs.torch.Reader(**options, state=f"{state_folder}/first"))
    before = proc_stats.bytes_read(os.getpid())
    dcp.load(state, storage_reader=ckptfs.torch.Reader(**options, state=f"{state_folder}/second"))
    shares = (proc_stats.bytes_read(os.getpid()) - before) / own_bytes(model, optimizer)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    loaded = trained_state(model, optimizer)
    losses = train(model, optimizer)
    return {"shares": shares, "loaded": loaded, "losses": losses, "trained": trained_state(model, optimizer)}


def under_torchrun(ranks, jobs, folder):
    """Return each rank's {job: result}. `shares` is the bytes that the rank read, over those that it holds."""
    torch.save(jobs, folder / "jobs.pt")
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *place]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([*torchrun, __file__, folder / "jobs.pt", folder], env=variables, timeout=900, check=True)
    return [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    jobs, out = torch.load(sys.argv[1], weights_only=False), sys.argv[2]
    torch.save({name: resume(*job, out) for name, job in jobs.items()}, f"{out}/{dist.get_rank()}.pt")
    dist.destroy_process_group()
