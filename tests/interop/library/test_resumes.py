"""Under torchrun, FSDP2 on three ranks resumes through Reader from other saves, and goes on like the unbroken run."""

import functools
import sys
from pathlib import Path

import forked_ranks
import fsdp_jobs
import pytest
import reader_job
import small_nets
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import tree_checks
from torch.distributed.tensor import Shard

sys.path.append(str(Path(__file__).parents[1] / "deepspeed"))
import zero_jobs

RANKS = 3
BEFORE, AFTER = range(2), range(2, 5)
# Large enough for the headers to be a small part of what is read. Three ranks cut no axis evenly.
SIZES = small_nets.Sizes(vocabulary=4000, width=256, hidden=1024)
batch = functools.partial(small_nets.batch, vocabulary=SIZES.vocabulary)


def net(seed=0):
    """Large embeddings would saturate the softmax, and leave some gradients nothing but rounding."""
    model = small_nets.Net(SIZES, seed)
    model.embed.weight.data /= 16
    return model


def start(seed=1, lr=0.5, **options):
    """By default, with other weights and another learning rate: both must come from the checkpoint."""
    model = fsdp_jobs.shard(net(seed), **options)
    return model, small_nets.adamw(model, lr)


def train_on(model, optimizer):
    fsdp_jobs.train(model, optimizer, AFTER, batch)


def run_fsdp(folder, axis):
    run = start(0, 0.001, shard_placement_fn=lambda weight: Shard(min(axis, weight.ndim - 1)))
    fsdp_jobs.train(*run, BEFORE, batch)
    fsdp_jobs.save(*run, folder)
    saved = reader_job.trained_state(*run)
    train_on(*run)
    return saved, reader_job.trained_state(*run)


def run_zero3(folder):
    def state():
        states = zero_jobs.states(engine)
        return tree_checks.by_path({name: each.pop("fp32") for name, each in states.items()}, states)

    model = net()
    engine = zero_jobs.start(model, small_nets.adamw(model, 0.001), zero_jobs.zero(3))
    zero_jobs.train(engine, BEFORE)
    engine.save_checkpoint(folder)
    saved = state()
    zero_jobs.train(engine, AFTER)
    return saved, state()


SOURCES = {"dcp-rows": (4, run_fsdp, 0), "dcp-columns": (2, run_fsdp, 1), "zero3": (2, run_zero3)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """{source: (what the unbroken run gave, what each resumed rank gave)}. One torchrun serves all of them."""
    folder = tmp_path_factory.mktemp("resumes")
    unbroken = {
        name: forked_ranks.launch(ranks, run, folder / name, *more)[0] for name, (ranks, run, *more) in SOURCES.items()
    }
    results = reader_job.under_torchrun(
        RANKS, {name: (start, train_on, {"path": folder / name}) for name in SOURCES}, folder
    )
    return {name: (unbroken[name], [each[name] for each in results]) for name in SOURCES}


@pytest.mark.parametrize("name", SOURCES)
def test_resume(runs, name):
    (saved, unbroken), results = runs[name]
    for rank, result in enumerate(results):
        print(f"{name}: rank {rank} read {result['shares']:.3f} times its share")
        assert 1 <= result["shares"] <= 1.1
        tree_checks.assert_identical(result["loaded"], saved, f"rank {rank}")
        tree_checks.assert_same_progress(result["trained"], unbroken, saved, tolerance=1e-2)


def save_own_values(folder):
    rank = dist.get_rank()
    state = {"model": {"x": torch.ones(2)}, "rng": torch.full((4,), rank), "position": 10 * rank}
    dcp.save(state, checkpoint_id=folder, use_collectives=False)


def load_own_values(folder, view):
    import ckptfs.torch

    state = {"rng": torch.full((4,), -1), "position": -1}
    try:
        dcp.load(state, storage_reader=ckptfs.torch.Reader(folder / "ckpt", view, state=folder / "state"))
    except dcp.CheckpointException as error:
        return "Missing key" in str(error)
    return state["rng"][0].item(), state["position"]


def test_each_rank_gets_the_values_that_it_saved(tmp_path):
    forked_ranks.launch(2, save_own_values, tmp_path / "ckpt")
    assert forked_ranks.launch(2, load_own_values, tmp_path, None) == [(0, 0), (1, 10)]
    assert forked_ranks.launch(3, load_own_values, tmp_path, "dim0=3") == [(0, 0), (1, 10), (0, 0)]
    assert forked_ranks.launch(3, load_own_values, tmp_path, None) == [True] * 3
