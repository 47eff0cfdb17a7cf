"""A row-wise view of a TorchRec checkpoint is what each rank of the real job holds."""

import forked_ranks
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchrec_fixtures
import tree_checks

# Tables that the job cuts by rows. On 3 ranks, the last gets none of few_rows.
ROW_WISE = ["by_row", "few_rows"]
OPTIMIZERS = {
    "rowwise-adagrad": torchrec_fixtures.ROWWISE_ADAGRAD,
    "partial-rowwise-adam": torchrec_fixtures.PARTIAL_ROWWISE_ADAM,
}


def row_wise_shards(state):
    tensors = tree_checks.by_path(state["model"], state["optim"]["state"])
    return {
        path: tensor.local_shards()[0].tensor.detach().clone()
        for path, tensor in tensors.items()
        if any(f".{table}.weight" in path for table in ROW_WISE)
    }


def train_and_save(fused_params, folder):
    model, optimizer = torchrec_fixtures.build(fused_params)
    torchrec_fixtures.train(model, optimizer, range(3))
    state = torchrec_fixtures.state_dict(model, optimizer)
    dcp.save(state, checkpoint_id=folder)
    return row_wise_shards(state), torchrec_fixtures.live_tensors(state)


@pytest.fixture(scope="module", params=OPTIMIZERS)
def job(request, tmp_path_factory):
    """The checkpoint of 3 ranks, each rank's shards, and the whole tensors."""
    folder = tmp_path_factory.mktemp("torchrec")
    shards, wholes = zip(*forked_ranks.launch(3, train_and_save, OPTIMIZERS[request.param], folder), strict=True)
    assert any(path.endswith(".iter") for path in shards[0]) == (request.param == "rowwise-adagrad")
    return folder, shards, wholes[0]


def test_each_rank_equals_the_live_shards(ckptfs, job):
    folder, shards_by_rank, _ = job
    view = ckptfs.mount(folder) / "views" / "dim0=3"
    for rank, shards in enumerate(shards_by_rank):
        shown = tree_checks.read_tree(view / f"rank{rank}")
        tree_checks.assert_identical({path: shown[path] for path in shards}, shards, f"rank {rank}")


@pytest.mark.parametrize("world_size", [2, 4])
def test_another_world_size_repeats_iter_and_cuts_the_rest(ckptfs, job, world_size):
    folder, _, whole = job
    view = ckptfs.mount(folder) / "views" / f"dim0={world_size}"
    tensors = {path: tensor for path, tensor in whole.items() if ".by_row." in path or ".by_table." in path}
    for rank in range(world_size):
        expected = {
            path: tensor[:1] if path.endswith(".iter") else torch.chunk(tensor, world_size)[rank]
            for path, tensor in tensors.items()
        }
        shown = tree_checks.read_tree(view / f"rank{rank}")
        tree_checks.assert_identical({path: shown[path] for path in expected}, expected, f"rank {rank}")


def test_the_row_wise_state_of_column_shards_has_no_cut_and_is_reported(ckptfs, job):
    folder, _, whole = job
    view = ckptfs.mount(folder) / "views" / "dim0=2"
    rows = torchrec_fixtures.TABLES["by_column"][0]
    uncut = [path for path, tensor in whole.items() if ".by_column." in path and tensor.shape == (3 * rows,)]
    assert uncut
    assert not tree_checks.index(view / "rank0").keys() & uncut
    assert "by_column" in (view / "problems.txt").read_text()
