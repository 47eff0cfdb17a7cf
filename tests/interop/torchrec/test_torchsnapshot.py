"""torchsnapshot writes each kind of entry that it has, and the mount must show what it was given."""

import json
import os

import forked_ranks
import pytest
import torch
import torch.distributed as dist
import torchsnapshot
import tree_checks
from torch import nn
from torch.distributed._shard import sharded_tensor

VALUES = {"rate": 0.1, "name": "a/b", "done": True, "count": -(2**40), "none": None, "pair": (1, 2), "empty": []}


def job():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)), nn.Linear(8, 90))
    model.register_buffer("phase", torch.randn(3, dtype=torch.complex64))
    model.register_buffer("half_precision", torch.randn(3, 2).bfloat16())
    groups = [{"params": model[:6].parameters()}, {"params": model[6].parameters(), "lr": 0.5}]
    optimizer = torch.optim.AdamW(groups)
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    return model, optimizer


def take(path, replicated, batched):
    os.environ["TORCHSNAPSHOT_MAX_CHUNK_SIZE_BYTES_OVERRIDE"] = "1000"
    if not batched:
        os.environ["TORCHSNAPSHOT_DISABLE_BATCHING"] = "1"
    model, optimizer = job()
    rank = dist.get_rank()
    start, rows = (0, 3) if rank == 0 else (3, 2)
    shard = sharded_tensor.Shard.from_tensor_and_offsets(
        torch.arange(20.0).view(5, 4)[start : start + rows], [start, 0], rank
    )
    table = sharded_tensor.init_from_local_shards([shard], 5, 4)
    torch.manual_seed(rank)
    generator = torch.get_rng_state()
    state = {"model": model, "optim": optimizer, "rng_state": torchsnapshot.RNGState()}
    state |= {"progress": torchsnapshot.StateDict(VALUES), "tables": torchsnapshot.StateDict({"100%/a": table})}
    torchsnapshot.Snapshot.take(str(path), state, replicated=replicated)
    return generator


@pytest.mark.parametrize("batched", [True, False], ids=["batched", "files"])
@pytest.mark.parametrize("replicated", [[], ["model/**", "optim/**"]], ids=["each-rank", "replicated"])
def test_a_data_parallel_job(ckptfs, tmp_path, replicated, batched):
    generators = forked_ranks.launch(2, take, tmp_path / "ckpt", replicated, batched)
    assert '"ChunkedTensor"' in (tmp_path / "ckpt/.snapshot_metadata").read_text()
    assert (tmp_path / "ckpt/batched").exists() == batched
    model, optimizer = job()
    (tmp_path / "names").write_text("\n".join(name for name, _ in model.named_parameters()))
    mount = ckptfs.mount(tmp_path / "ckpt", "--names", tmp_path / "names")
    states = {name: optimizer.state[parameter] for name, parameter in model.named_parameters()}
    tree_checks.assert_identical(tree_checks.read_tree(mount), tree_checks.by_path(model.state_dict(), states))
    assert torch.load(mount / "export/optimizer.pt")["param_groups"] == optimizer.state_dict()["param_groups"]
    for name, value in VALUES.items():
        assert json.loads((mount / f"extra/progress/{name}.json").read_text()) == json.loads(json.dumps(value))
    extras = tree_checks.read_tree(mount, ("extra/",))
    assert torch.equal(extras["extra/tables/100%25%2Fa"], torch.arange(20.0).view(5, 4))
    for rank, generator in enumerate(generators):
        assert torch.equal(extras[f"extra/rng_state/rank{rank}/rng_state"], generator)
    ckptfs.run("check", tmp_path / "ckpt")
