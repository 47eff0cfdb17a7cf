"""Primed TorchRec checkpoints load in the real job, which then trains on as if it had never stopped."""

import forked_ranks
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchrec_fixtures as job
import tree_checks
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.optim import RowWiseAdagrad

BEFORE, AFTER = range(job.STEPS), range(job.STEPS, job.STEPS + 2)
# Its update depends on the number of forward passes since a row was last seen, so a wrong `iter` shows in the weights.
RMSPROP = {"optimizer": EmbOptimType.ROWWISE_RMSPROP_AR, "ar_alpha": 0.5, "beta2": 0.9}
# by_table is data-parallel, few_rows has stateless SGD, and the other two have different Adagrads.
MIXED = {
    "fused_params": {},
    "fused_by_table": {
        "few_rows": torch.optim.SGD,
        "by_row": torch.optim.Adagrad,
        "by_column": RowWiseAdagrad,
    },
    "data_parallel": ["by_table"],
    "dense_kind": torch.optim.Adam,
}


def snapshot(model, optimizer):
    return job.live_tensors(job.state_dict(model, optimizer))


def save(model, optimizer, folder, left_out):
    state = job.state_dict(model, optimizer)
    state["optim"]["state"] = {
        name: {key: tensor for key, tensor in states.items() if not key.endswith(left_out)}
        for name, states in state["optim"]["state"].items()
    }
    dcp.save(state, checkpoint_id=folder)


def load(model, optimizer, folder):
    state = job.state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optim"])


def interrupt(fused_params, folder, left_out, evaluates=False):
    """Saves without the states whose names end so. Returns the tensors at the save, and at the end of the run."""
    model, optimizer = job.build(fused_params)
    if evaluates:
        with torch.no_grad():
            model(job.batch(torch.Generator().manual_seed(0)))
    job.train(model, optimizer, BEFORE)
    save(model, optimizer, folder, left_out)
    saved = snapshot(model, optimizer)
    job.train(model, optimizer, AFTER)
    return saved, snapshot(model, optimizer)


def resume(fused_params, unloadable, complaint, export):
    model, optimizer = job.build(fused_params)
    with pytest.raises(dcp.CheckpointException, match=complaint):
        load(model, optimizer, unloadable)
    load(model, optimizer, export)
    loaded = snapshot(model, optimizer)
    job.train(model, optimizer, AFTER)
    return loaded, snapshot(model, optimizer)


def assert_resumes(unbroken, fused_params, saved, export):
    resumed = forked_ranks.launch(2, resume, fused_params, saved, r"Missing key.*\.iter", export)[0]
    for ours, theirs, when in zip(resumed, unbroken, ["after loading", "after training"], strict=True):
        tree_checks.assert_identical(ours, theirs, when)


@pytest.mark.parametrize("left_out", [".iter", "by_row.iter"])
def test_iter_from_the_files(ckptfs, tmp_path, left_out):
    unbroken = forked_ranks.launch(2, interrupt, RMSPROP, tmp_path, left_out, left_out != ".iter")[0]
    ckptfs.run("prime", tmp_path)
    assert_resumes(unbroken, RMSPROP, tmp_path, ckptfs.mount(tmp_path) / "export/dcp")


@pytest.mark.parametrize("fused_params", [RMSPROP, job.ROWWISE_ADAGRAD], ids=["rmsprop", "global-decay"])
def test_iter_after_an_evaluation_needs_step(ckptfs, tmp_path, fused_params):
    unbroken = forked_ranks.launch(2, interrupt, fused_params, tmp_path, ".iter", True)[0]
    assert "--step" in ckptfs.run("prime", tmp_path, status=2).stderr
    ckptfs.run("prime", "--step", job.STEPS + 1, tmp_path)
    assert_resumes(unbroken, fused_params, tmp_path, ckptfs.mount(tmp_path) / "export/dcp")


def test_iter_written_by_rank_and_a_wrong_one_shows(ckptfs, tmp_path):
    unbroken = forked_ranks.launch(2, interrupt, RMSPROP, tmp_path, ".iter")[0]
    mount = ckptfs.mount(tmp_path)

    def write(count):
        for rank in range(2):
            for table in job.TABLES:
                folder = mount / f"views/dim0=2/rank{rank}/optim/sparse.embedding_bags.{table}.weight"
                torch.save(torch.tensor([count]), folder / f"{table}.iter.pt")

    write(job.STEPS)
    assert_resumes(unbroken, RMSPROP, tmp_path, mount / "export/dcp")
    write(0)
    _, drifted = forked_ranks.launch(2, resume, RMSPROP, tmp_path, "Missing key", mount / "export/dcp")[0]
    path = "model/sparse.embedding_bags.by_row.weight"
    assert not torch.equal(drifted[path], unbroken[1][path])


def save_template(folder):
    dcp.save(job.state_dict(*job.build(RMSPROP)), checkpoint_id=folder)


@torch.no_grad()
def fill(state, tensors):
    """Puts whole tensors straight into this rank's shards."""
    for path, tensor in tree_checks.by_path(state["model"], state["optim"]["state"]).items():
        for _, offsets, piece in job.local_boxes(tensor):
            box = tuple(slice(start, start + size) for start, size in zip(offsets, piece.shape, strict=True))
            piece.copy_(tensors[path][:1] if path.endswith(".iter") else tensors[path][box])


def carry_over(tensors):
    """The run that changes its size without meeting a checkpoint."""
    model, optimizer = job.build(RMSPROP)
    fill(job.state_dict(model, optimizer), tensors)
    job.train(model, optimizer, AFTER)
    return snapshot(model, optimizer)


def test_two_ranks_to_three(ckptfs, tmp_path):
    """One table's `iter` is primed, and the others' are saved."""
    saved, like, out = tmp_path / "saved", tmp_path / "like", tmp_path / "out"
    tensors, _ = forked_ranks.launch(2, interrupt, RMSPROP, saved, "few_rows.iter")[0]
    forked_ranks.launch(3, save_template, like)
    ckptfs.run("prime", saved)
    ckptfs.run("export", "--like", like, saved, "export/dcp", out)
    _, resumed = forked_ranks.launch(3, resume, RMSPROP, ckptfs.mount(saved) / "export/dcp", "Size mismatch", out)[0]
    tree_checks.assert_identical(resumed, forked_ranks.launch(3, carry_over, tensors)[0], "on 3 ranks")


def interrupt_mixed(folder):
    """The data-parallel table has no gradient before the save, and so no state."""
    model, optimizer = job.build(**MIXED)
    late = model.module.sparse.embedding_bags["by_table"].weight
    job.train(model, optimizer, BEFORE, without_gradient=[late])
    dcp.save(job.state_dict(model, optimizer), checkpoint_id=folder)
    job.train(model, optimizer, AFTER)
    return snapshot(model, optimizer)


def resume_mixed(saved, export):
    model, optimizer = job.build(**MIXED)
    job.train(model, optimizer, [99])  # The loader asks only for the states that exist.
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*by_table"):
        load(model, optimizer, saved)
    load(model, optimizer, export)
    job.train(model, optimizer, AFTER)
    return snapshot(model, optimizer)


def test_tables_with_different_optimizers(ckptfs, tmp_path):
    unbroken = forked_ranks.launch(2, interrupt_mixed, tmp_path)[0]
    table = "model/sparse.embedding_bags.by_table.weight"
    assert "no state is missing" in ckptfs.run("prime", "--all", tmp_path).stderr
    assert "--optimizer" in ckptfs.run("prime", tmp_path, table, status=2).stderr
    ckptfs.run("prime", "--optimizer", "adam", tmp_path, table)
    mount = ckptfs.mount(tmp_path)
    assert tree_checks.index(mount).keys() == unbroken.keys()
    resumed = forked_ranks.launch(2, resume_mixed, tmp_path, mount / "export/dcp")[0]
    tree_checks.assert_identical(resumed, unbroken, "after training")
