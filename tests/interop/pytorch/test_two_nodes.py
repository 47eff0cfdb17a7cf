"""Two torchrun nodes on the loopback interface share one checkpoint."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import forked_ranks
import fsdp_jobs
import pytest
import torch
import torch.distributed.checkpoint as dcp
import tree_checks
from torch.distributed.tensor import Shard, distribute_tensor

NODES = 2


def weights():
    generator = torch.Generator().manual_seed(0)
    return {f"layers.{i}.weight": torch.randn(1001 + 100 * i, 769, generator=generator) for i in range(12)}


def save(folder):
    mesh = fsdp_jobs.world_mesh()
    model = {
        name: distribute_tensor(weight, mesh, [Shard(0)], src_data_rank=None) for name, weight in weights().items()
    }
    dcp.save({"model": model}, checkpoint_id=folder)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Saved by 3 ranks, so that dcp.load of the files themselves would read 4/3 of a node's share."""
    folder = tmp_path_factory.mktemp("shared")
    forked_ranks.launch(3, save, folder)
    return folder


def torchrun(ranks_per_node, command_of_node):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nnodes={NODES}",
        f"--nproc-per-node={ranks_per_node}",
    ]
    launcher += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    with contextlib.ExitStack() as stack:
        nodes = []
        for node in range(NODES):
            words = [*launcher, f"--node-rank={node}", *map(str, command_of_node(node))]
            nodes.append(stack.enter_context(subprocess.Popen(words)))
            stack.callback(nodes[-1].terminate)
        assert [node.wait(timeout=240) for node in nodes] == [0] * NODES


def test_each_node_reads_only_its_share(ckptfs, checkpoint, tmp_path):
    trees = [ckptfs.mount(checkpoint) for _ in range(NODES)]
    torchrun(1, lambda node: [Path(__file__).with_name("node_load.py"), trees[node], tmp_path / f"{node}.pt"])
    for node in range(NODES):
        expected = {f"model/{name}": weight.chunk(NODES)[node] for name, weight in weights().items()}
        share = sum(shard.nbytes for shard in expected.values())
        for way, (shards, count) in torch.load(tmp_path / f"{node}.pt").items():
            tree_checks.assert_identical(shards, expected, f"node {node}, {way}")
            # The lower bound shows that the counter sees the daemon's reads at all.
            assert 1.0 <= count / share <= 1.1, f"node {node}, {way}"


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_export_part_auto_splits_the_work_between_the_ranks(ckptfs, checkpoint, tmp_path):
    out = tmp_path / "out"
    export = [
        ckptfs.program,
        "export",
        "--state",
        ckptfs.state,
        "--part",
        "auto",
        checkpoint,
        "views/dim0=5/export/dcp",
    ]
    torchrun(2, lambda _: ["--no-python", *export, out])
    model = {name: torch.zeros_like(weight) for name, weight in weights().items()}
    dcp.load({"model": model}, checkpoint_id=out, no_dist=True)
    tree_checks.assert_identical(model, weights())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_an_export_does_not_load_until_its_last_rank_is_done(ckptfs, checkpoint, tmp_path, monkeypatch):
    out = tmp_path / "out"
    model = {name: torch.zeros_like(weight) for name, weight in weights().items()}
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in (2, 0, 1):
        with pytest.raises(dcp.CheckpointException):
            dcp.load({"model": model}, checkpoint_id=out, no_dist=True)
        monkeypatch.setenv("RANK", str(rank))
        ckptfs.run("export", "--part", "auto", checkpoint, "views/dim0=5/export/dcp", out)
    dcp.load({"model": model}, checkpoint_id=out, no_dist=True)
    tree_checks.assert_identical(model, weights())
