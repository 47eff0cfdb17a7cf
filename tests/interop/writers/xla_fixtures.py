"""Write the torch_xla cases: SPMD over a 2 x 3 mesh of CPU devices, driven by one process.

usage: python xla_fixtures.py OUTDIR        in the environment `xla`
"""

import os

import cases
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import nn
from torch_xla.experimental.distributed_checkpoint import CheckpointManager, SPMDSavePlanner

MESH_SHAPE = (2, 3)
STEPS = 3
# The mesh axes that cut each axis of a parameter; the compiler places the parameters that are not listed.
# Each uses the whole mesh: when one process holds two replicas of a shard, SPMDSavePlanner (2.9) drops both, silently.
PARTITIONS = {
    "embed.weight": ("x", "y"),
    "up.weight": ("y", "x"),
    "down.weight": (None, ("x", "y")),
    "head.weight": (("x", "y"), None),
}
# Fewer chunks, for the case that holds two checkpoints.
MANAGER_PARTITIONS = {"head.weight": PARTITIONS["head.weight"]}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.up = nn.Linear(7, 13, bias=False)
        self.down = nn.Linear(13, 5, bias=False)
        self.head = nn.Linear(5, 9)
        self.register_buffer("scale", torch.linspace(0.5, 1.5, 3))

    def forward(self, tokens):
        return self.head(self.down(self.up(self.embed(tokens)).tanh())) * self.scale.mean()


def start_runtime(mesh_shape=MESH_SHAPE):
    """Start SPMD on CPU devices and return their mesh. Call it once in a process, before any other use of XLA."""
    devices = int(np.prod(mesh_shape))
    os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(devices))
    xr.use_spmd()
    return xs.Mesh(np.arange(devices), mesh_shape, ("x", "y"))


def build(mesh, partitions=PARTITIONS):
    """The sharded model and its optimizer, which has no state yet."""
    torch.manual_seed(0)
    model = Net().to(torch_xla.device())
    for name, partition in partitions.items():
        xs.mark_sharding(model.get_parameter(name), mesh, partition)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def train(model, optimizer, steps):
    """Take the steps numbered in `steps`; a batch depends only on the step."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        tokens = torch.randint(11, (12,), generator=generator).to(torch_xla.device())
        target = torch.randn(12, 9, generator=generator).to(torch_xla.device())
        optimizer.zero_grad()
        nn.functional.mse_loss(model(tokens), target).backward()
        optimizer.step()
        torch_xla.sync(wait=True)


def state_dict(model, optimizer):
    return {"model": model.state_dict(), "optim": optimizer.state_dict()}


def live_tensors(model, optimizer):
    """{path in the tree: whole tensor}, put together by XLA."""
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        tensors |= {f"optim/{name}/{key}": tensor for key, tensor in optimizer.state.get(parameter, {}).items()}
    return {path: tensor.cpu().clone() for path, tensor in tensors.items()}


def check_complete(folder):
    metadata = dcp.FileSystemReader(folder).read_metadata()
    dropped = metadata.planner_data.keys() - metadata.state_dict_metadata.keys()
    assert not dropped, f"SPMDSavePlanner dropped {sorted(dropped)}"


def describe(model, about):
    cases.write_param_names(name for name, _ in model.named_parameters())
    cases.write_about(
        ["torch-xla", "torch"],
        """SPMD in one process (world size 1) over a 2 x 3 mesh of CPU devices, so one file holds every device's chunks.
        Parameters are cut unevenly or replicated; head.weight has an empty chunk. AdamW, saved as
        {'model': model.state_dict(), 'optim': optimizer.state_dict()}: its ids are integers. Nothing is imitated.""",
        about,
    )


def write_with_planner(mesh, steps, about):
    model, optimizer = build(mesh)
    train(model, optimizer, range(steps))
    dcp.save(state_dict(model, optimizer), storage_writer=dcp.FileSystemWriter("ckpt"), planner=SPMDSavePlanner())
    check_complete("ckpt")
    cases.write_expected(live_tensors(model, optimizer))
    describe(model, about)


def write_with_manager(mesh):
    model, optimizer = build(mesh, MANAGER_PARTITIONS)
    manager = CheckpointManager("ckpt", save_interval=2, chkpt_on_preemption=False)
    for step in range(1, 5):
        train(model, optimizer, [step - 1])
        if manager.save(step, state_dict(model, optimizer)):
            check_complete(f"ckpt/{step}")
            cases.write_expected(live_tensors(model, optimizer), f"expected-{step}.tsv")
    describe(model, "ckpt/ is a CheckpointManager's base folder, with steps 2 and 4; see expected-<step>.tsv for each.")


def main():
    out = cases.output_folder()
    mesh = start_runtime()
    with cases.process_group():
        with cases.new_case(out / "xla-spmd"):
            write_with_planner(mesh, STEPS, f"Saved by dcp.save with SPMDSavePlanner after {STEPS} steps.")
        with cases.new_case(out / "xla-missing-state"):
            write_with_planner(
                mesh, 0, "Saved with SPMDSavePlanner before the first step: all of `optim` is one bytes item."
            )
        with cases.new_case(out / "xla-manager"):
            write_with_manager(mesh)


if __name__ == "__main__":
    main()
