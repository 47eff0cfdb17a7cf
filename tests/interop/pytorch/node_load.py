"""One node of test_two_nodes.py: load this rank's share in several ways, counting what the node's daemon reads.

usage: torchrun ... node_load.py MOUNT REPORT
"""

import json
import sys
from pathlib import Path

import proc_stats
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import tree_checks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, empty


def by_dcp(tree, view):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    shapes = {path.removeprefix("model/"): json.loads(row["shape"]) for path, row in tree_checks.index(tree).items()}
    model = {name: empty(shape, device_mesh=mesh, placements=[Shard(0)]) for name, shape in shapes.items()}
    dcp.load({"model": model}, checkpoint_id=view / "export" / "dcp")
    return {f"model/{name}": weight.to_local() for name, weight in model.items()}


def by_rank_files(_, view):
    folder = view / f"rank{dist.get_rank()}"
    return {path: torch.load(folder / f"{path}.pt") for path in tree_checks.index(folder)}


def main(tree, report):
    dist.init_process_group("gloo")
    daemon, results = proc_stats.daemon_of(tree), {}
    for load in (by_dcp, by_rank_files):
        before = proc_stats.bytes_read(daemon)
        shards = load(tree, tree / "views" / f"dim0={dist.get_world_size()}")
        results[load.__name__] = (shards, proc_stats.bytes_read(daemon) - before)
    torch.save(results, report)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
