"""Write one of the benchmark's checkpoints with the real frameworks.

usage: python bench_inputs.py NAME FOLDER        with tests/interop/writers on PYTHONPATH

FOLDER gets ckpt/, and truth.json: the shape, digests and statistics of each tensor, taken from the live objects.
"""

import io
import json
import os
import pickle
import sys
from functools import partial
from pathlib import Path

import bench_titan
import cases
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

WORLD_SIZE = 4


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        x = x + self.out(sum(self.qkv(self.norm(x)).chunk(3, dim=-1)))
        return x + self.down(self.up(x).tanh())


class Model(nn.Module):
    """The tensors of a transformer: 160 million values at width 1024."""

    def __init__(self, width):
        super().__init__()
        self.embed = nn.Embedding(32 * width, width)
        self.layers = nn.Sequential(*(Block(width) for _ in range(10)))

    def forward(self, tokens):
        return self.layers(self.embed(tokens)).square().mean()


def batch():
    return torch.arange(16) + 16 * dist.get_rank()


def describe(tensor):
    wide = tensor.double()
    return {
        "shape": list(tensor.shape),
        "digest": {name: cases.digest(tensor.to(getattr(torch, name))) for name in ("float32", "bfloat16")},
        "min": wide.min().item(),
        "max": wide.max().item(),
        "rms": wide.square().mean().sqrt().item(),
    }


def write_truth(tensors):
    """`tensors` yields (path in the tree, whole tensor), and may gather as it goes: every rank must drain it."""
    first = not dist.is_initialized() or dist.get_rank() == 0
    truth = {path: describe(tensor) for path, tensor in tensors if first}
    if first:
        Path("truth.json").write_text(json.dumps(truth))


def save_fsdp(width, axis, dtype):
    torch.manual_seed(0)
    model = Model(width).to(dtype)
    mesh = init_device_mesh("cpu", (WORLD_SIZE,))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, shard_placement_fn=lambda parameter: Shard(min(axis, parameter.ndim - 1)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(batch()).backward()
    optimizer.step()
    weights, optim = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": optim}, checkpoint_id="ckpt")
    tensors = {f"model/{name}": weight for name, weight in weights.items()}
    for name, states in optim["state"].items():
        tensors |= {f"optim/{name}/{key}": state for key, state in states.items()}
    write_truth((path, x.full_tensor() if isinstance(x, DTensor) else x) for path, x in tensors.items())


def save_run(width, steps):
    """A run in whose last step but one a row was scaled."""
    torch.manual_seed(0)
    model = Model(width)
    mesh = init_device_mesh("cpu", (WORLD_SIZE,))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    accident = {"path": "model/layers.7.up.weight", "step": f"step-{steps - 1}", "row": 5, "rank": 0}
    for step in range(1, steps + 1):
        model(batch()).backward()
        optimizer.step()
        optimizer.zero_grad()
        weights, optim = get_state_dict(model, optimizer)
        if step == steps - 1 and dist.get_rank() == 0:
            weights["layers.7.up.weight"].to_local()[accident["row"]] *= 10
        dcp.save({"model": weights, "optimizer": optim}, checkpoint_id=f"ckpt/step-{step}")
    if dist.get_rank() == 0:
        Path("truth.json").write_text(json.dumps(accident))


def save_three_steps(width):
    """A run whose checkpoints hold weights alone. The truth is their mean."""
    with torch.device("meta"):
        model = fully_shard(Model(width), mesh=init_device_mesh("cpu", (WORLD_SIZE,)))
    weights, steps = model.to_empty(device="cpu").state_dict(), (100, 200, 300)

    def at_step(name, step):
        torch.manual_seed((step + list(weights).index(name)) * WORLD_SIZE + dist.get_rank())
        weights[name].to_local().uniform_(-1, 1)
        return weights[name]

    def mean(name):
        return (sum(at_step(name, step).double() for step in steps) / len(steps)).float().full_tensor()

    for step in steps:
        dcp.save({"model": {name: at_step(name, step) for name in weights}}, checkpoint_id=f"ckpt/step-{step}")
    write_truth((f"model/{name}", mean(name)) for name in weights)


def new_engine(stage):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo will do, and needs no compiler
    torch.manual_seed(0)
    model = Model(1024)
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": stage}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    return model, engine


def save_zero(stage):
    model, engine = new_engine(stage)
    engine.backward(engine(batch()))
    engine.step()
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    engine.save_checkpoint("ckpt", tag="step1")

    def tensors():
        for name, parameter in model.named_parameters():
            yield f"optim/{name}/fp32", safe_get_full_fp32_param(parameter)
            for key in ("exp_avg", "exp_avg_sq"):
                yield f"optim/{name}/{key}", safe_get_full_optimizer_state(parameter, key)

    write_truth(tensors())


def save_safetensors(width):
    torch.manual_seed(0)
    weights = Model(width).state_dict()
    os.mkdir("ckpt")
    safetensors.torch.save_file(weights, "ckpt/model.safetensors")
    write_truth((f"model/{name}", weight) for name, weight in weights.items())


def write_rank_file(path, pieces):
    """Write items as DCP does, and return the (offset, length) of each."""
    windows = []
    with open(path, "wb") as file:
        for piece in pieces:
            item = io.BytesIO()
            torch.save(piece.clone(memory_format=torch.contiguous_format), item)
            windows.append((file.tell(), file.write(item.getvalue())))
    return windows


def save_many_ranks(ranks, count, piece_shape, axis=0, alike=False):
    """A DCP checkpoint of more ranks than one machine can run, put together from torch's own classes.

    With `alike`, all ranks hold the same values and their files are links to one, which spares gigabytes of disk.
    """
    torch.manual_seed(0)
    names = [f"layers.{number}.weight" for number in range(count)]
    files = [f"__{rank}_0.distcp" for rank in range(ranks)]
    os.mkdir("ckpt")
    pieces, windows = [], []
    for rank, file in enumerate(files):
        if alike and rank:
            os.link(f"ckpt/{files[0]}", f"ckpt/{file}")
            pieces.append(pieces[0])
            windows.append(windows[0])
        else:
            pieces.append(torch.randn(count, *piece_shape))
            windows.append(write_rank_file(f"ckpt/{file}", pieces[rank]))

    shape = [size * ranks if i == axis else size for i, size in enumerate(piece_shape)]
    properties = metadata.TensorProperties(torch.float32)
    entries = {f"model.{name}": metadata.TensorStorageMetadata(properties, torch.Size(shape), []) for name in names}
    storage = {}
    for rank, file in enumerate(files):
        start = [size * rank if i == axis else 0 for i, size in enumerate(piece_shape)]
        for name, window in zip(names, windows[rank], strict=True):
            # New objects for each piece, as when ranks send their plans: the pickle would shrink if they were shared.
            key = f"model.{name}"
            entries[key].chunks.append(metadata.ChunkStorageMetadata(torch.Size(start), torch.Size(piece_shape)))
            storage[metadata.MetadataIndex(key, start, rank)] = _StorageInfo(file, *window)
    paths = {f"model.{name}": ("model", name) for name in names}
    with open("ckpt/.metadata", "wb") as file:
        pickle.dump(metadata.Metadata(entries, paths, storage, metadata.StorageMeta(), "1.0.0"), file)
    write_truth((f"model/{name}", torch.cat([own[i] for own in pieces], axis)) for i, name in enumerate(names))


INPUTS = {
    "rows": partial(cases.run_ranks, WORLD_SIZE, save_fsdp, 1024, 0, torch.float32),
    "columns": partial(cases.run_ranks, WORLD_SIZE, save_fsdp, 1024, 1, torch.float32),
    "bfloat16": partial(cases.run_ranks, WORLD_SIZE, save_fsdp, 1448, 0, torch.bfloat16),
    "tenth-of-bytes": partial(cases.run_ranks, WORLD_SIZE, save_fsdp, 324, 0, torch.float32),
    "run": partial(cases.run_ranks, WORLD_SIZE, save_run, 512, 6),
    "three-steps": partial(cases.run_ranks, WORLD_SIZE, save_three_steps, 1792),
    "titan": partial(cases.run_ranks, WORLD_SIZE, bench_titan.save, write_truth),
    "zero3": partial(cases.run_ranks, WORLD_SIZE, save_zero, 3),
    "zero2-one-rank": partial(cases.run_ranks, 1, save_zero, 2),
    "safetensors": partial(save_safetensors, 1792),
    "million-pieces": partial(save_many_ranks, 1024, 1000, (2, 16), alike=True),
    "tenth-of-pieces": partial(save_many_ranks, 1024, 100, (2, 16), alike=True),
    "100000-tensors": partial(save_many_ranks, 2, 100_000, (2, 16), alike=True),
    "1000-tensors": partial(save_many_ranks, 2, 1000, (2, 16), alike=True),
    "64-rows": partial(save_many_ranks, 64, 1, (64, 1024)),
    "64-columns": partial(save_many_ranks, 64, 1, (1024, 16), axis=1),
}

if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in INPUTS:
        sys.exit(f"usage: bench_inputs.py {'|'.join(INPUTS)} FOLDER")
    with cases.new_case(Path(sys.argv[2]).resolve()):
        INPUTS[sys.argv[1]]()
