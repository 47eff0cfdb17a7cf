"""`timeline` on real training: the first row names the accident, and a healthy run is called healthy.

The detector's constants were chosen on seeds from 100 up. CKPTFS_ACCIDENT_SEED gives another first seed than 0.
"""

import json
import os

import accident_jobs
import forked_ranks
import pytest
import torch
from accident_jobs import ACCIDENTS, MODELS, OPTIMIZERS, SCHEDULES, Job
from safetensors.torch import load_file

FIRST_SEED = int(os.environ.get("CKPTFS_ACCIDENT_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + 10)


def pick(table, number):
    return list(table)[number % len(table)]


def mistake(ckptfs, job, truth):
    """What is wrong with the timeline of a run, or None."""
    done = ckptfs.run("timeline", "--json", job.folder, status=None)
    rows = json.loads(done.stdout)
    if job.accident == "none":
        is_right = done.returncode == 0 and "looks healthy" in done.stderr and not any(row["score"] for row in rows)
    else:
        wanted = {"row": truth.row, "rank": truth.rank}
        is_right = (
            done.returncode == 1
            and rows[0]["path"].removeprefix("model/") in truth.names
            and rows[0]["step"].endswith(f"-{truth.step}")
            and all(number in (None, rows[0][key]) for key, number in wanted.items())
        )
    return None if is_right else (job, truth, rows[:3])


def jobs_for(folder, accident):
    return [Job(folder / str(seed), seed, accident, schedule=pick(SCHEDULES, seed)) for seed in SEEDS]


def require_no_mistake(ckptfs, jobs, truths):
    mistakes = [mistake(ckptfs, job, truth) for job, truth in zip(jobs, truths, strict=True)]
    assert not any(mistakes), "\n".join(str(each) for each in mistakes if each)


@pytest.mark.parametrize("accident", ACCIDENTS)
def test_under_the_trainer(ckptfs, tmp_path, accident):
    jobs = jobs_for(tmp_path, accident)
    require_no_mistake(ckptfs, jobs, [accident_jobs.under_trainer(job) for job in jobs])


@pytest.mark.parametrize("accident", ACCIDENTS)
def test_under_fsdp_with_dcp(ckptfs, tmp_path, accident):
    jobs = jobs_for(tmp_path, accident)
    require_no_mistake(ckptfs, jobs, forked_ranks.launch(2, accident_jobs.each_in_a_loop, jobs)[0])


@pytest.mark.parametrize("model", MODELS)
def test_other_models_and_optimizers_are_healthy(ckptfs, tmp_path, model):
    jobs = [
        Job(tmp_path / optimizer, seed, "none", model, optimizer, pick(SCHEDULES, seed + len(model)))
        for seed, optimizer in enumerate(OPTIMIZERS, FIRST_SEED)
    ]
    require_no_mistake(ckptfs, jobs, accident_jobs.each_in_a_loop(jobs))


def test_the_figures_are_those_that_torch_computes(ckptfs, tmp_path):
    accident_jobs.under_trainer(Job(tmp_path, FIRST_SEED, "none"))
    rows = json.loads(ckptfs.run("timeline", "--all", "--json", tmp_path).stdout)
    found = {row["path"]: row for row in rows if row["step"] == "checkpoint-20"}
    before, after = (load_file(tmp_path / f"checkpoint-{step}" / "model.safetensors") for step in (16, 20))

    def rms(tensor, **axes):
        return tensor.double().square().mean(**axes).sqrt()

    for name, weight in after.items():
        change = (weight - before[name]).reshape(len(weight), -1) / rms(before[name])
        wanted = [rms(weight), weight.abs().max(), rms(change), rms(change, dim=1).max()]
        got = [found[f"model/{name}"][key] for key in ("rms", "max_abs", "movement", "row_movement")]
        assert got == pytest.approx([figure.item() for figure in wanted], rel=1e-5)
    state = torch.load(tmp_path / "checkpoint-20" / "optimizer.pt")["state"][1]
    update = state["exp_avg"] / (1 - 0.9**20) / ((state["exp_avg_sq"] + 1e-16) / (1 - 0.999**20)).sqrt()
    wanted = rms(update).item()
    assert any(row["update"] == pytest.approx(wanted, rel=0.01) for row in found.values() if row["update"])
