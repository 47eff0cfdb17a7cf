"""A view's ranks equal the local shards that torch itself gets by loading the checkpoint on that mesh."""

import forked_ranks
import fsdp_jobs
import pytest
import small_nets
import torch
import tree_checks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

SPLITS = "split=*.up.weight:0,split=*.up.bias:0,split=*.down.weight:1"
# Spec: the axis that each dimension of a mesh of 4 ranks cuts.
DTENSOR_SPECS = {"dim0=4": [0], "dim1=4": [1], "dim0=2,dim1=2": [0, 1], "dim1=2,dim0=2": [1, 0]}
# Spec: the size of the tensor-parallel dimension.
FSDP_SPECS = {"dim0=4": 1, f"dim0=2,tp=2,{SPLITS}": 2, f"dim0=1,tp=4,{SPLITS}": 4}
# FSDP2 leaves buffers whole, but no checkpoint tells them from parameters.
SIZES = small_nets.Sizes(frozen=False)


def save_source(folder):
    model = fsdp_jobs.shard(small_nets.Net(SIZES))
    optimizer = small_nets.adamw(model)
    fsdp_jobs.train(model, optimizer, range(2))
    fsdp_jobs.save(model, optimizer, folder)
    tensors = fsdp_jobs.live(model, optimizer)
    return fsdp_jobs.whole(tensors), fsdp_jobs.local(tensors)


def distributed(tensors, axes):
    mesh = init_device_mesh("cpu", (4,) if len(axes) == 1 else (2, 2))
    return {
        path: distribute_tensor(tensor, mesh, [Shard(axis) if axis < tensor.ndim else Replicate() for axis in axes])
        for path, tensor in tensors.items()
    }


def loaded_by_fsdp(folder, tp):
    model = small_nets.Net(SIZES, seed=1)
    model = fsdp_jobs.shard(model) if tp == 1 else fsdp_jobs.shard_over_tp(model, tp)
    optimizer = small_nets.adamw(model)
    fsdp_jobs.load(model, optimizer, folder)
    return fsdp_jobs.live(model, optimizer)


def local_shards(folder, tensors):
    layouts = {("dtensor", spec): distributed(tensors, axes) for spec, axes in DTENSOR_SPECS.items()}
    layouts |= {("fsdp2", spec): loaded_by_fsdp(folder, tp) for spec, tp in FSDP_SPECS.items()}
    return {key: fsdp_jobs.local(layout) for key, layout in layouts.items()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A checkpoint of 3 ranks, its tensors, and each rank's shards."""
    folder = tmp_path_factory.mktemp("source")
    wholes, shards = zip(*forked_ranks.launch(3, save_source, folder), strict=True)
    return folder, wholes[0], shards


@pytest.fixture(scope="module")
def shards_by_rank(source):
    return forked_ranks.launch(4, local_shards, *source[:2])


@pytest.mark.parametrize(
    ("judge", "spec"), [*(("dtensor", spec) for spec in DTENSOR_SPECS), *(("fsdp2", spec) for spec in FSDP_SPECS)]
)
def test_each_rank_equals_the_local_shard(ckptfs, source, shards_by_rank, judge, spec):
    view = ckptfs.mount(source[0]) / "views" / spec
    for rank, shards in enumerate(shards_by_rank):
        expected = shards[judge, spec]
        tree_checks.assert_identical(tree_checks.read_tree(view / f"rank{rank}"), expected, f"rank {rank}")
        from_pt = {path: torch.load(view / f"rank{rank}" / f"{path}.pt") for path in expected}
        tree_checks.assert_identical(from_pt, expected, f"rank {rank}, as .pt")
    assert not (view / "rank4").exists()


def test_the_saved_view_holds_what_each_rank_had(ckptfs, source):
    folder, _, shards_by_rank = source
    view = ckptfs.mount(folder) / "views" / "saved"
    for rank, shards in enumerate(shards_by_rank):
        # DCP gives a replicated tensor to whichever rank has the least to write.
        cut = {path: shard for path, shard in shards.items() if shard.numel() and shard.ndim}
        shown = tree_checks.read_tree(view / f"rank{rank}")
        tree_checks.assert_identical({path: shown[path] for path in cut}, cut, f"rank {rank}")


def load_from_views(views):
    return {
        spec: fsdp_jobs.local(loaded_by_fsdp(views / spec / "export" / "dcp", tp)) for spec, tp in FSDP_SPECS.items()
    }


def test_fsdp2_loads_the_dcp_export_of_its_own_view(ckptfs, source, shards_by_rank):
    loaded_by_rank = forked_ranks.launch(4, load_from_views, ckptfs.mount(source[0]) / "views")
    for rank, (loaded, shards) in enumerate(zip(loaded_by_rank, shards_by_rank, strict=True)):
        for spec in FSDP_SPECS:
            tree_checks.assert_identical(loaded[spec], shards["fsdp2", spec], f"{spec}, rank {rank}")
