"""A checkpoint without `iter`, as older releases wrote it, is primed and loads into an optimizer that has one."""

import cases
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec_fixtures as job

BEFORE, AFTER = range(job.STEPS), range(job.STEPS, job.STEPS + 2)


def split(model, optimizer):
    """The digests of all but `iter`, and the values of `iter`."""
    tensors = job.live_tensors(job.state_dict(model, optimizer))
    counters = {path: tensor.tolist() for path, tensor in tensors.items() if path.endswith(".iter")}
    return {path: cases.digest(tensor) for path, tensor in tensors.items() if path not in counters}, counters


def save(folder):
    model, optimizer = job.build(job.ROWWISE_ADAGRAD)
    job.train(model, optimizer, BEFORE)
    state = job.state_dict(model, optimizer)
    state["optim"]["state"] = {
        name: {key: tensor for key, tensor in states.items() if not key.endswith(".iter")}
        for name, states in state["optim"]["state"].items()
    }
    dcp.save(state, checkpoint_id=folder / "ckpt")
    saved, counters = split(model, optimizer)
    job.train(model, optimizer, AFTER)
    unbroken, _ = split(model, optimizer)
    if dist.get_rank() == 0:
        torch.save((saved, counters, unbroken), folder / "live.pt")


def load(model, optimizer, folder):
    state = job.state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optim"])


def resume(folder, export):
    saved, counters, unbroken = torch.load(folder / "live.pt")
    assert len(counters) == len(job.TABLES)
    model, optimizer = job.build(job.ROWWISE_ADAGRAD)
    job.train(model, optimizer, [99])
    for states in optimizer.state_dict()["state"].values():
        for key in states:
            for *_, piece in job.local_boxes(states[key]) if key.endswith(".iter") else []:
                piece.fill_(77)  # so that a zero can come only from the checkpoint
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*\.iter"):
        load(model, optimizer, folder / "ckpt")
    load(model, optimizer, export)
    assert split(model, optimizer) == (saved, {path: [0] * len(copies) for path, copies in counters.items()})
    job.train(model, optimizer, AFTER)
    assert split(model, optimizer)[0] == unbroken


def test_missing_iter(ckptfs, tmp_path):
    cases.run_ranks(job.WORLD_SIZE, save, tmp_path)
    ckptfs.run("prime", tmp_path / "ckpt")
    cases.run_ranks(job.WORLD_SIZE, resume, tmp_path, ckptfs.mount(tmp_path / "ckpt") / "export/dcp")
