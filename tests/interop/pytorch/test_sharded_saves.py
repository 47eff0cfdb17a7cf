"""Every way in which the installed torch saves a sharded run shows the live values."""

import forked_ranks
import fsdp_jobs
import pytest
import small_nets
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import tree_checks
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

WORLD_SIZE = 4
LAYOUTS = ["fsdp2", "hsdp", "fsdp2-tp", "dtensors"]


def file_system(**options):
    return lambda state, folder: dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, **options))


def hugging_face(**options):
    def write(state, folder):
        files = {name: 1 + i % 2 for i, name in enumerate(state["model"])}
        writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True, **options)
        dcp.save(state["model"], storage_writer=writer)

    return write


def file_a_rank(state, folder):
    folder.mkdir(exist_ok=True)
    torch.save(state, folder / f"rank_{dist.get_rank()}.pt")


WRITERS = {
    "dcp": file_system(),
    "dcp-threads": file_system(thread_count=3),
    "dcp-file-per-item": file_system(single_file_per_rank=False, sync_files=False),
    "dcp-zstd": file_system(_extensions=[ZStandard()]),
    "dcp-safetensors": file_system(serialization_format=SerializationFormat.SAFETENSORS),
    "dcp-rank-local": lambda state, folder: dcp.save(state, checkpoint_id=folder, use_collectives=False),
    "dcp-async": lambda state, folder: dcp.async_save(state, checkpoint_id=folder).result(),
    "hf-sharded": hugging_face(),
    "hf-consolidated": hugging_face(enable_consolidation=True),
    "torch-save": file_a_rank,
}


def trained(model, data_part):
    optimizer = small_nets.adamw(model)
    fsdp_jobs.train(model, optimizer, range(2), lambda step: small_nets.batch(step, part=data_part))
    return fsdp_jobs.state_dict(model, optimizer), fsdp_jobs.whole(fsdp_jobs.live(model, optimizer))


def loose_dtensors():
    """Placements that FSDP2 does not make, on meshes whose ranks are not all in order."""
    torch.manual_seed(0)
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    transposed = dist.DeviceMesh("cpu", [[0, 2], [1, 3]])
    cuts = {
        "last_axis": (fsdp_jobs.world_mesh(), [Shard(2)]),
        "replicated": (fsdp_jobs.world_mesh(), [Replicate()]),
        "grid": (square, [Shard(0), Shard(1)]),
        "one_axis_twice": (square, [Shard(1), Shard(1)]),
        "half_replicated": (square, [Shard(2), Replicate()]),
        "sub_mesh": (square["b"], [Shard(0)]),
        "transposed_mesh": (transposed, [Shard(0), Shard(2)]),
    }
    weights = {name: torch.randn(3, 7, 5) for name in cuts}
    model = {name: distribute_tensor(weights[name], *cut, src_data_rank=None) for name, cut in cuts.items()}
    return {"model": model}, tree_checks.by_path(weights, {})


def save_all(folder):
    # The safetensors writers refuse tied weights.
    rank, sizes = dist.get_rank(), small_nets.Sizes(tied=False)
    replicas = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    runs = {
        "fsdp2": trained(fsdp_jobs.shard(small_nets.Net(sizes)), (rank, 4)),
        "hsdp": trained(fsdp_jobs.shard(small_nets.Net(sizes), replicas), (rank, 4)),
        "fsdp2-tp": trained(fsdp_jobs.shard_over_tp(small_nets.Net(sizes), 2), (rank // 2, 2)),
        "dtensors": loose_dtensors(),
    }
    for layout, (state, _) in runs.items():
        for name, write in WRITERS.items():
            write(state, folder / f"{layout}.{name}")
    unreduced = DTensor.from_local(torch.full((3,), rank + 1.0), fsdp_jobs.world_mesh(), [Partial()])
    file_a_rank({"model": {"plain": torch.ones(2), "unreduced": unreduced}}, folder / "partial")
    return {layout: live for layout, (_, live) in runs.items()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    return folder, forked_ranks.launch(WORLD_SIZE, save_all, folder)[0]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tree_holds_the_live_values(ckptfs, saved, layout, writer):
    folder, live = saved
    tree = ckptfs.mount(folder / f"{layout}.{writer}")
    expected = tree_checks.under("model/" if writer.startswith("hf-") else "", live[layout])
    tree_checks.assert_identical(tree_checks.read_tree(tree), expected)
    assert (tree / "problems.txt").read_text() == ""


def test_one_term_of_an_unreduced_sum_is_not_shown_as_the_tensor(ckptfs, saved):
    tree = ckptfs.mount(saved[0] / "partial")
    row = tree_checks.index(tree).get("model/unreduced")
    if row and row["origin"] == "saved":
        assert torch.equal(torch.load(tree / "model" / "unreduced.pt"), torch.full((3,), 10.0))
    else:
        assert "unreduced" in (tree / "problems.txt").read_text()
