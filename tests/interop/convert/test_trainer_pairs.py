"""A run of the real Trainer, converted for another kind of job on other ranks, goes on as if it had never stopped."""

import functools
import json
import shutil

import outcomes
import pytest
import torch
import trainer_jobs
from trainer_jobs import SAVED_STEP, Job

KINDS = ("plain", "fsdp", "fsdpfull", "zero2", "zero3")
SOURCE_RANKS, TARGET_RANKS = 2, 3
# Three sets of initial weights: the run's own, the template's, and those of the job that resumes.
TEMPLATE_SEED, RESUME_SEED = 1, 2


@pytest.fixture(scope="session")
def truth(ranks):
    return ranks.call(1, trainer_jobs.train, Job("plain"))


def saver(ranks, tmp_path_factory, world_size, seed, step):
    """A function from a kind to its checkpoint, which is made when first asked for."""

    @functools.cache
    def checkpoint(kind):
        folder = tmp_path_factory.mktemp(f"{kind}-w{world_size}-")
        ranks.call(world_size, trainer_jobs.train, Job(kind, seed, stop=step, save_in=folder))
        return folder / f"checkpoint-{step}"

    return checkpoint


@pytest.fixture(scope="session")
def source(ranks, tmp_path_factory):
    return saver(ranks, tmp_path_factory, SOURCE_RANKS, seed=0, step=SAVED_STEP)


@pytest.fixture(scope="session")
def template(ranks, tmp_path_factory):
    return saver(ranks, tmp_path_factory, TARGET_RANKS, seed=TEMPLATE_SEED, step=1)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def resume(ranks, kind, checkpoint, world_size=TARGET_RANKS):
    return ranks.call(world_size, trainer_jobs.train, Job(kind, RESUME_SEED, resume=checkpoint))


def files(folder):
    """DeepSpeed's tag is named for the step, and DCP may spread its data over any number of files."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".distcp")
    return {"/".join("TAG" if part.startswith("global_step") else part for part in path.parts) for path in paths}


@pytest.mark.parametrize("target", KINDS)
@pytest.mark.parametrize("kind", KINDS)
def test_like(ckptfs, ranks, truth, source, template, out, kind, target):
    ckptfs.run("convert", source(kind), out, "--like", template(target))
    outcomes.assert_continues(resume(ranks, target, out), truth, SAVED_STEP)
    assert files(out) >= files(template(target))
    state = json.loads((out / "trainer_state.json").read_text())
    assert state["log_history"] == json.loads((source(kind) / "trainer_state.json").read_text())["log_history"]


@pytest.mark.parametrize(
    ("options", "target"),
    [
        (["trainer"], "plain"),
        (["trainer-fsdp", "--world-size", TARGET_RANKS], "fsdp"),
        (["universal"], "zero2-universal"),
        (["universal"], "zero3-universal"),
    ],
    ids=["trainer", "trainer-fsdp", "universal-zero2", "universal-zero3"],
)
@pytest.mark.parametrize("kind", ["plain", "fsdp", "zero2", "zero3"])
def test_to(ckptfs, ranks, truth, source, out, kind, options, target):
    ckptfs.run("convert", source(kind), out, "--to", *options)
    outcomes.assert_continues(resume(ranks, target, out), truth, SAVED_STEP)


def test_resume_from_a_mount(ckptfs, ranks, truth, source, template):
    tree = ckptfs.mount(source("fsdp"), "--like", template("zero3"))
    outcomes.assert_continues(resume(ranks, "zero3", tree / "export" / "resume"), truth, SAVED_STEP)


# The controls use no ckptfs. They show that the tests above can pass, and that they can fail.


@pytest.mark.parametrize("kind", KINDS)
def test_control_unbroken_runs_agree(ranks, truth, kind):
    outcomes.assert_continues(ranks.call(TARGET_RANKS, trainer_jobs.train, Job(kind)), truth, 0)


@pytest.mark.parametrize(
    ("kind", "world_size"),
    [*((kind, SOURCE_RANKS) for kind in KINDS), ("plain", TARGET_RANKS), ("fsdp", TARGET_RANKS)],
)
def test_control_native_resume(ranks, truth, source, kind, world_size):
    outcomes.assert_continues(resume(ranks, kind, source(kind), world_size), truth, SAVED_STEP)


def fresh_optimizer(optimizer, scheduler):
    optimizer["state"].clear()


def restarted_schedule(optimizer, scheduler):
    scheduler["last_epoch"] = 0


def restarted_step_count(optimizer, scheduler):
    for state in optimizer["state"].values():
        state["step"].fill_(1)


def swapped_states(optimizer, scheduler):
    """Those of the first layer's key and value projections."""
    state = optimizer["state"]
    assert state[2]["exp_avg"].shape == state[3]["exp_avg"].shape
    state[2], state[3] = state[3], state[2]


def lost_decay(optimizer, scheduler):
    optimizer["param_groups"][0]["weight_decay"] = 0.0


@pytest.mark.parametrize(
    "spoil", [fresh_optimizer, restarted_schedule, restarted_step_count, swapped_states, lost_decay]
)
def test_control_a_spoiled_checkpoint_shows(ranks, truth, source, out, spoil):
    shutil.copytree(source("plain"), out)
    saved = {path: torch.load(path) for path in (out / "optimizer.pt", out / "scheduler.pt")}
    spoil(*saved.values())
    for path, content in saved.items():
        torch.save(content, path)
    assert outcomes.loss_error(resume(ranks, "plain", out), truth) > 3 * outcomes.TOLERANCE
