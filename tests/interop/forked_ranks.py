"""Gloo ranks that start in a fraction of a second, and hand back what they computed."""

import multiprocessing
import os
import sys
import tempfile

import cases
import torch
import torch.distributed as dist

# Importing these takes far longer than any job here, so a fork server does it once for all ranks of all tests.
SLOW_IMPORTS = [
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
    "deepspeed",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "torchrec",
]


def _run_rank(rank, world_size, folder, function, args):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_SIZE=str(world_size))
    with cases.process_group(rank, world_size, dist.FileStore(f"{folder}/store", world_size)):
        torch.save(function(*args), f"{folder}/{rank}.pt")


def launch(world_size, function, *args):
    """Call function(*args) on each rank of a new default process group, and return the results in rank order."""
    multiprocessing.set_forkserver_preload([name for name in SLOW_IMPORTS if name.split(".")[0] in sys.modules])
    with tempfile.TemporaryDirectory() as folder:
        arguments = (world_size, folder, function, args)
        torch.multiprocessing.start_processes(_run_rank, arguments, nprocs=world_size, start_method="forkserver")
        return [torch.load(f"{folder}/{rank}.pt", weights_only=False) for rank in range(world_size)]
