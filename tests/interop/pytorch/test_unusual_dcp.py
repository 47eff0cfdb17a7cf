"""Sound DCP checkpoints of less usual kinds show what torch's own loader reads from them."""

import json
import re
import shutil

import forked_ranks
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import ShardMetadata, init_from_local_shards
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

WORLD_SIZE = 4
WEIGHT = torch.arange(20.0).view(10, 2)
ROWS = [1, 2, 3, 4]


def own_state(rank):
    """The large tensor differs from other ranks' only in its middle."""
    large = torch.zeros(100_000)
    large[50_000] = rank
    return {
        "model": {"a.weight": WEIGHT},
        "epoch": 7,
        "rng": torch.full((2,), rank, dtype=torch.uint8),
        "loader": {"position": 100 + rank, "queue": torch.arange(rank + 1), "large": large},
    }


def save_all(folder):
    rank = dist.get_rank()
    for name, shape, cut in ("idle", (2, 2), [Shard(0), Replicate()]), ("busy", (4,), [Shard(0)]):
        state = {"a.weight": distribute_tensor(WEIGHT, init_device_mesh("cpu", shape), cut)}
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / name), save_distributed=True))

    start = np.cumsum([0, *ROWS])[rank]
    where = ShardMetadata([start, 0], [np.int32(ROWS[rank]), 2], f"rank:{rank}/cpu")
    table = init_from_local_shards([LocalShard(WEIGHT[start : start + ROWS[rank]].clone(), where)], 10, 2)
    dcp.save({"model": {"a.weight": table}}, checkpoint_id=folder / "numpy")

    dcp.save(own_state(rank), checkpoint_id=folder / "own", use_collectives=False)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    forked_ranks.launch(WORLD_SIZE, save_all, folder)
    return folder


def weight_of(tree):
    return torch.load(tree / "model" / "a.weight.pt")


def test_a_rank_with_nothing_to_write_is_not_lost(ckptfs, saved, tmp_path):
    assert [file.name[:11] for file in sorted((saved / "idle").iterdir())] == ["shard-00001", "shard-00003"]
    assert torch.equal(weight_of(ckptfs.mount(saved / "idle")), WEIGHT)
    ckptfs.run("check", saved / "idle")
    ckptfs.run("export", saved / "idle", "export/model.safetensors", tmp_path / "out.safetensors")


def test_a_rank_whose_shard_is_gone_is_lost(ckptfs, saved, tmp_path):
    copy = shutil.copytree(saved / "busy", tmp_path / "copy", ignore=shutil.ignore_patterns("shard-00002-*"))
    assert re.search("shard-00002-.*is missing", ckptfs.run("check", copy, status=1).stdout)
    ckptfs.run("export", copy, "export/model.safetensors", tmp_path / "out.safetensors", status=2)


def test_the_file_of_a_single_writer_holds_whole_tensors(ckptfs, tmp_path):
    dcp.save({"a.weight": WEIGHT}, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path)), no_dist=True)
    file = tmp_path / "model-00001-of-00001.safetensors"
    assert torch.equal(weight_of(ckptfs.mount(file)), WEIGHT)
    assert torch.equal(weight_of(ckptfs.mount(shutil.copy(file, tmp_path / "renamed.safetensors"))), WEIGHT)


def test_the_file_of_one_rank_does_not(ckptfs, saved, tmp_path):
    first, second, *_ = sorted((saved / "busy").iterdir())
    for file in first, shutil.copy(second, tmp_path / "renamed.safetensors"):
        assert "\nmodel/" not in ckptfs.run("ls", file).stdout


def test_offsets_and_sizes_may_be_numpy_integers(ckptfs, saved):
    assert b"numpy" in (saved / "numpy" / ".metadata").read_bytes()
    assert torch.equal(weight_of(ckptfs.mount(saved / "numpy")), WEIGHT)


def test_each_rank_keeps_its_own_values(ckptfs, saved):
    tree = ckptfs.mount(saved / "own")
    assert torch.equal(weight_of(tree), WEIGHT)
    assert torch.equal(torch.load(tree / "extra" / "rng.pt"), own_state(0)["rng"])
    assert "different values for 4 keys" in (tree / "problems.txt").read_text()
    for rank in range(WORLD_SIZE):
        folder, own = tree / "extra" / f"rank{rank}", own_state(rank)
        assert torch.equal(torch.load(folder / "rng.pt"), own["rng"])
        assert json.loads((folder / "loader" / "position.json").read_text()) == own["loader"]["position"]
        for name in "queue", "large":
            assert torch.equal(torch.load(folder / "loader" / f"{name}.pt"), own["loader"][name])
    ckptfs.run("check", saved / "own")
