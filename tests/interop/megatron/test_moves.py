"""A run moves between Megatron, torchtitan and the Trainer, and goes on as it would have where it began."""

import re

import outcomes
import pytest
from three_trainers import DISTRIBUTED, Job, convert_for_megatron, printed_flags
from trainer_jobs import BATCH, SAVED_STEP, STEPS, WARM_UP

TP, PP, EP = (f"--{kind}-model-parallel-size 2" for kind in ("tensor", "pipeline", "expert"))
LOCAL = "--transformer-impl local"
STILL_BIAS = "--moe-router-bias-update-rate 0"  # transformers does not balance its experts.
SCHEDULE = f"--global-batch-size {BATCH} --train-iters {STEPS} --lr-warmup-iters {WARM_UP}"

LLAMA_TP = Job("megatron", "llama", 2, f"{DISTRIBUTED} {TP}")
TIED_PP = Job("megatron", "llama-tied", 2, f"{DISTRIBUTED} {PP}")
EXPERTS_EP = Job("megatron", "qwen3-moe", 2, f"{DISTRIBUTED} {EP}")
TITAN = Job("titan", "llama-titan", 2)


def _saved_step(*jobs):
    """torchtitan's warm-up is a step ahead of the others', so its runs move once that is over."""
    return WARM_UP if any(job.trainer == "titan" for job in jobs) else SAVED_STEP


def _assert_continues(runs, source, job, out, step):
    if job.trainer == "titan":
        out = out.rename(out.with_name(f"step-{step}"))
    outcomes.assert_continues(runs.run(job.but(seed=2, resume=out)), runs.truth(source), step)


def _assets(runs, *jobs):
    """Under FSDP, the Trainer saves no config.json either."""
    return runs.assets(jobs[0]) if all(job.trainer in ("titan", "fsdp") for job in jobs) else []


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (LLAMA_TP, Job("plain", "llama")),
        (TIED_PP, Job("fsdp", "llama-tied", 2)),
        (EXPERTS_EP, Job("fsdp", "qwen3-moe", 2)),
        (Job("megatron", "qwen2", 2, TP), Job("zero2", "qwen2", 2)),
        (Job("megatron", "mixtral"), Job("plain", "mixtral")),
        (EXPERTS_EP, Job("titan", "qwen3-moe")),
        (Job("megatron", "deepseek-v3", 1, STILL_BIAS), Job("fsdp", "deepseek-v3", 2)),
        (Job("plain", "deepseek-v3"), Job("titan", "deepseek-v3")),
        (TITAN, Job("fsdp", "llama-titan", 2)),
        (Job("titan", "qwen3-tied"), Job("plain", "qwen3-tied")),
        (Job("titan", "qwen3-moe"), Job("plain", "qwen3-moe")),
        (Job("plain", "llama-titan"), TITAN),
        (Job("plain", "qwen3-tied"), Job("titan", "qwen3-tied")),
        (Job("fsdp", "qwen3-moe", 2), Job("titan", "qwen3-moe")),
        (Job("plain", "llama"), LLAMA_TP),
        (Job("fsdp", "llama-tied", 2), TIED_PP),
        (Job("plain", "qwen3-moe"), EXPERTS_EP),
        (Job("plain", "mixtral"), Job("megatron", "mixtral")),
        (Job("titan", "qwen3-tied"), Job("megatron", "qwen3-tied")),
        (LLAMA_TP, Job("megatron", "llama", 2, f"{DISTRIBUTED} {PP} --lr 0.02 --lr-decay-style cosine")),
        (Job("plain", "llama"), Job("megatron", "llama", 1, f"{DISTRIBUTED} --ckpt-format torch")),
        (Job("plain", "mixtral"), Job("megatron", "mixtral", 1, "--ckpt-format torch")),
    ],
    ids=str,
)
def test_like(ckptfs, runs, tmp_path, source, target):
    step, out = _saved_step(source, target), tmp_path / "out"
    template = runs.checkpoint(target.but(seed=1), 1)
    done = ckptfs.run("convert", runs.checkpoint(source, step), out, "--like", template, *_assets(runs, source, target))
    if target.trainer == "megatron":
        target = target.but(flags=f"{target.flags} {printed_flags(done)}")
    _assert_continues(runs, source, target, out, step)


@pytest.mark.parametrize(
    ("source", "kind", "target"),
    [
        (LLAMA_TP, "trainer", Job("plain", "llama")),
        (EXPERTS_EP, "trainer", Job("plain", "qwen3-moe")),
        (TIED_PP, "trainer-fsdp", Job("fsdp", "llama-tied", 2)),
        (TITAN, "trainer", Job("plain", "llama-titan")),
    ],
    ids=str,
)
def test_to_trainer(ckptfs, runs, tmp_path, source, kind, target):
    step, out = _saved_step(source), tmp_path / "out"
    options = ["--to", kind, "--world-size", target.ranks, *_assets(runs, source)]
    ckptfs.run("convert", runs.checkpoint(source, step), out, *options)
    _assert_continues(runs, source, target, out, step)


@pytest.mark.parametrize(
    ("source", "size", "known"),
    [
        (Job("plain", "llama"), 4, f"{TP} {PP}"),
        (Job("plain", "mistral"), 2, f"{PP} --num-layers-per-virtual-pipeline-stage 1"),
        (Job("zero2", "llama-tied", 2), 2, PP),
        (Job("zero3", "qwen2", 2), 2, ""),
        (Job("plain", "mixtral"), 1, ""),
        (Job("fsdp", "qwen3-moe", 2), 2, f"{EP} {SCHEDULE}"),
        (Job("plain", "deepseek-v3"), 2, f"{EP} {STILL_BIAS}"),
        (TITAN, 2, f"{TP} {SCHEDULE}"),
    ],
    ids=lambda each: str(each) if not isinstance(each, str) else "",
)
def test_to_megatron(ckptfs, runs, tmp_path, source, size, known):
    """Megatron gets no argument about the model or the run but the known ones and those that `convert` prints."""
    step, out = _saved_step(source), tmp_path / "out"
    flags = convert_for_megatron(ckptfs, runs.checkpoint(source, step), out, f"{LOCAL} {known}", *_assets(runs, source))
    _assert_continues(runs, source, Job("megatron", source.model, size, flags, is_bare=True), out, step)


@pytest.mark.parametrize(
    ("source", "size", "layout"),
    [
        (LLAMA_TP, 2, PP),
        (TIED_PP, 2, TP),
        (EXPERTS_EP, 1, "--expert-model-parallel-size 1 --moe-layer-freq [1,1]"),
        (Job("megatron", "mixtral", 1, "--ckpt-format torch"), 2, EP),
    ],
    ids=str,
)
def test_to_other_parallelism(ckptfs, runs, tmp_path, source, size, layout):
    """Megatron itself cannot load its default layout, or the legacy one, under other parallelism."""
    out = tmp_path / "out"
    flags = convert_for_megatron(ckptfs, runs.checkpoint(source, SAVED_STEP), out, layout)
    job = Job("megatron", source.model, size, f"{DISTRIBUTED} {flags}")
    _assert_continues(runs, source, job, out, SAVED_STEP)


@pytest.mark.parametrize("optimizer", [DISTRIBUTED, ""], ids=["distributed", "plain"])
def test_bfloat16_through_the_trainer(ckptfs, runs, tmp_path, optimizer):
    """The masters survive as the Trainer's weights, so the run goes on to the very same losses."""
    job = Job("megatron", "llama", 2, f"{optimizer} {TP} --bf16")
    ckptfs.run("convert", runs.checkpoint(job, SAVED_STEP), tmp_path / "there", "--to", "trainer", "--world-size", 1)
    ckptfs.run("convert", tmp_path / "there", tmp_path / "back", "--like", runs.checkpoint(job.but(seed=1), 1))
    losses = runs.run(job.but(seed=2, resume=tmp_path / "back")).losses
    assert losses == {step: loss for step, loss in runs.truth(job).losses.items() if step > SAVED_STEP}


@pytest.mark.parametrize(
    ("source", "other"),
    [
        (Job("plain", "llama"), LLAMA_TP),
        (Job("plain", "qwen3-moe"), EXPERTS_EP),
        (Job("plain", "llama-titan"), TITAN),
        (TITAN, Job("plain", "llama-titan")),
        (TIED_PP, Job("fsdp", "llama-tied", 2)),
        (EXPERTS_EP, Job("titan", "qwen3-moe")),
    ],
    ids=str,
)
def test_there_and_back(ckptfs, runs, tmp_path, source, other):
    """Every byte of every weight and state comes back.

    The view leaves out Megatron's padding, and takes apart the experts that the Trainer gets fused.
    """
    original, assets = runs.checkpoint(source, WARM_UP), runs.assets(source) * (source.trainer == "titan")
    for start, end, job in ((original, "there", other), (tmp_path / "there", "back", source)):
        ckptfs.run("convert", start, tmp_path / end, "--like", runs.checkpoint(job.but(seed=1), 1), *assets)
    view = ["--as", "arch=hf"] if source.trainer == "megatron" or "moe" in source.model else []
    sums = []
    for folder in (original, tmp_path / "back"):
        folder = next(folder.glob("iter_*"), folder)
        sums.append(sorted(ckptfs.run("sum", folder, "model/*", "optim/*", *view).stdout.splitlines()))
    assert sums[0] == sums[1]
    assert sum("exp_avg_sq" in line for line in sums[0]) > 10


@pytest.mark.parametrize(
    ("source", "known", "reason"),
    [
        (TITAN, "", "add --megatron-args '--global-batch-size N'"),
        (TITAN.but(flags="decay-norms"), SCHEDULE, "has weight decay 0.1 in the source, and Megatron would give it 0"),
        (TITAN, f"{SCHEDULE} --lr-warmup-iters 2", r"has the rate 0.01, and the new job's schedule \(.*\) gives 0.005"),
        (Job("plain", "llama"), "--rotary-base 500", "needs `rotary_base` 100, and the new job has 500"),
    ],
    ids=["batch", "decay", "schedule", "rope"],
)
def test_refusals(ckptfs, runs, tmp_path, source, known, reason):
    options = ["--to", "megatron", "--megatron-args", known, *_assets(runs, source)]
    done = ckptfs.run("convert", runs.checkpoint(source, WARM_UP), tmp_path / "out", *options, status=2)
    assert re.search(reason, done.stderr), done.stderr
    assert not (tmp_path / "out").exists()


def test_other_schedule_in_the_trainer(ckptfs, runs, tmp_path):
    source = runs.checkpoint(Job("megatron", "llama", 1, "--lr-decay-style cosine"), SAVED_STEP)
    template = runs.checkpoint(Job("plain", "llama", seed=1), 1)
    done = ckptfs.run("convert", source, tmp_path / "out", "--like", template, status=2)
    assert re.search("the source's schedule is cosine.* the template's is linear", done.stderr), done.stderr
