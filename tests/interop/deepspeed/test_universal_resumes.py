"""What `export/universal` tells DeepSpeed besides the values: cuts, schedulers, steps and each group's options."""

import types

import forked_ranks
import pytest
import small_nets
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import tree_checks
import zero_jobs
from torch.optim import lr_scheduler
from zero_jobs import UNIVERSAL, zero

WORDS = 13
# For each parameter: the axis that tensor parallelism cuts, and the sizes of the matrices along it.
CUTS = {
    "column": (0, [8]),
    "row": (1, [8]),
    "gated": (0, [4, 4]),
    "qkv": (0, [8, 4, 4]),
    "sideways": (1, [4, 4, 4]),
    "words": (0, [WORDS]),
}
RECORD = {
    "universal_checkpoint_version": 0.2,
    "parameter_with_row_parallelism_patterns": ["row"],
    "parameter_with_2_sub_params_cat_dim_0": ["gated"],
    "parameter_with_sub_params": [
        {"patterns": ["qkv"], "shape": ((8, 4, 4), -1), "partition_dim": 0},
        {"patterns": ["sideways"], "shape": (-1, 3), "partition_dim": 1},
    ],
    "vocabulary_parameter_patterns": ["words"],
    "original_vocab_size": WORDS,
}


def shard_of(name, whole):
    axis, sizes = CUTS[name]
    if name == "words":
        whole = torch.cat([whole, torch.zeros(-WORDS % dist.get_world_size(), 6)])
        sizes = [len(whole)]
    parts = [part.chunk(dist.get_world_size(), axis)[dist.get_rank()] for part in whole.split(sizes, axis)]
    return torch.cat(parts, axis)


def tensor_parallel_engine(names, seed, config):
    """Its parameters are cut among all ranks, as Megatron's are."""
    zero_jobs.join()
    rank, size = dist.get_rank(), dist.get_world_size()
    alone = [dist.new_group([each]) for each in range(size)][rank]
    mpu = types.SimpleNamespace()
    for kind, answers in {
        "model": (rank, size, dist.group.WORLD),
        "tensor_model": (rank, size, dist.group.WORLD),
        "data": (0, 1, alone),
    }.items():
        for question, answer in zip(("rank", "world_size", "group"), answers, strict=True):
            setattr(mpu, f"get_{kind}_parallel_{question}", lambda answer=answer: answer)
    torch.manual_seed(seed)
    wholes = {name: torch.randn(sum(CUTS[name][1]), 6).movedim(0, CUTS[name][0]) for name in names}
    model = small_nets.Bag({name: shard_of(name, whole) for name, whole in wholes.items()}, trainable=names)
    model.forward = lambda: sum(weight.pow(4).sum() for weight in model.parameters())
    return zero_jobs.start(model, torch.optim.AdamW(model.parameters()), zero(1) | config, mpu=mpu)


def train_in_parallel(names, folder=None, client_state=None):
    engine = tensor_parallel_engine(names, 0, {})
    zero_jobs.train(engine, range(2), lambda _: engine())
    if folder:
        engine.save_checkpoint(folder, client_state=client_state or {})
    zero_jobs.train(engine, range(2), lambda _: engine())
    return zero_jobs.live(engine)


def resume_in_parallel(names, folder):
    engine = tensor_parallel_engine(names, 1, UNIVERSAL)
    engine.load_checkpoint(str(folder))
    zero_jobs.train(engine, range(2), lambda _: engine())
    return zero_jobs.live(engine)


def assert_resumes_in_parallel(size, names, folder):
    unbroken = forked_ranks.launch(size, train_in_parallel, names)
    for rank, resumed in enumerate(forked_ranks.launch(size, resume_in_parallel, names, folder)):
        torch.testing.assert_close(resumed, unbroken[rank])


@pytest.mark.parametrize(("before", "after"), [(2, 4), (1, 2)])
def test_recorded_cuts(ckptfs, tmp_path, before, after):
    forked_ranks.launch(before, train_in_parallel, list(CUTS), tmp_path, {"universal_checkpoint_info": RECORD})
    once = ckptfs.mount(tmp_path) / "export" / "universal"
    # The second export has only the first one's files to go by.
    assert_resumes_in_parallel(after, list(CUTS), ckptfs.mount(once) / "export" / "universal")


def test_cuts_from_a_view(ckptfs, tmp_path):
    forked_ranks.launch(1, train_in_parallel, ["column", "row"], tmp_path)
    view = ckptfs.mount(tmp_path) / "views" / "tp=2,split=row:1"
    assert_resumes_in_parallel(2, ["column", "row"], view / "export" / "universal")


def two_groups(seed, second_rate=0.01):
    torch.manual_seed(seed)
    model = small_nets.Bag({name: torch.randn(3, 4) for name in "abc"}, trainable="abc")
    groups = [{"params": [("a", model.a), ("b", model.b)]}, {"params": [("c", model.c)], "lr": second_rate}]
    return model, torch.optim.AdamW(groups, lr=0.01)


SCHEDULERS = {
    "multi-step": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 5], gamma=0.5),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
}
WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 10, "warmup_max_lr": 0.1}}}


def scheduled_engine(seed, scheduler, config):
    model, optimizer = two_groups(seed, second_rate=0.03)
    for group in optimizer.param_groups:
        del group["param_names"]
    return zero_jobs.start(model, optimizer, config, lr_scheduler=scheduler and SCHEDULERS[scheduler](optimizer))


def rates_and_weights(engine, steps):
    rates = []
    for step in steps:
        rates.append(engine.get_lr())
        zero_jobs.train(engine, [step], engine)
    return rates, zero_jobs.weights(engine)


def run_scheduled(scheduler, config, folder=None):
    engine = scheduled_engine(0, scheduler, config)
    zero_jobs.train(engine, range(3), engine)
    if folder:
        engine.save_checkpoint(folder)
    return rates_and_weights(engine, range(3, 7))


def resume_scheduled(scheduler, config, folder):
    engine = scheduled_engine(1, scheduler, config | UNIVERSAL)
    engine.load_checkpoint(str(folder))
    return rates_and_weights(engine, range(3, 7))


@pytest.mark.parametrize("stage", [2, 3])
def test_each_group_goes_on_at_its_scheduled_rate(ckptfs, tmp_path, stage):
    rates, weights = forked_ranks.launch(1, run_scheduled, "multi-step", zero(2), tmp_path)[0]
    folder = ckptfs.mount(tmp_path) / "export" / "universal"
    resumed = forked_ranks.launch(1, resume_scheduled, "multi-step", zero(stage), folder)[0]
    assert resumed[0] == rates
    torch.testing.assert_close(resumed[1], weights)


def run_in_sub_groups(options, folder, resumes):
    """Return the weights after seven steps at stage 3, where each parameter is a sub-group."""
    model, _ = two_groups(seed=int(resumes))
    config = {"zero_optimization": {"stage": 3, "sub_group_size": 1}} | (UNIVERSAL if resumes else {})
    engine = zero_jobs.start(model, torch.optim.AdamW(model.parameters(), lr=0.01, **options), config)
    assert len(engine.optimizer.fp16_groups) == 3
    if resumes:
        engine.load_checkpoint(str(folder))
    else:
        zero_jobs.train(engine, range(3), engine)
        engine.save_checkpoint(folder)
    zero_jobs.train(engine, range(3, 7), engine)
    return zero_jobs.weights(engine)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=["plain", "foreach", "fused"])
def test_each_sub_group_counts_its_own_steps(ckptfs, tmp_path, options):
    weights = forked_ranks.launch(1, run_in_sub_groups, options, tmp_path, False)[0]
    folder = ckptfs.mount(tmp_path) / "export" / "universal"
    resumed = forked_ranks.launch(1, run_in_sub_groups, options, folder, True)[0]
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)


def step_plainly(model, optimizer, steps, scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def save_plainly(folder, model, optimizer, save=torch.save, **more):
    save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **more}, folder / "ckpt")
    return folder / "ckpt"


def save_dcp(state, path):
    dcp.save(state, checkpoint_id=path, no_dist=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("name", "save", "place"),
    [
        pytest.param("multi-step", torch.save, lambda state: {"scheduler": state}, id="torch"),
        pytest.param("multi-step", torch.save, lambda state: {"lr_schedulers": [state]}, id="listed"),
        pytest.param("lambda", save_dcp, lambda state: {"lr_scheduler": state}, id="dcp"),
        pytest.param("lambda", torch.save, lambda _: {}, id="not-saved"),
    ],
)
def test_the_scheduler_of_a_torch_run(ckptfs, tmp_path, name, save, place):
    model, optimizer = two_groups(0, second_rate=0.03)
    scheduler = SCHEDULERS[name](optimizer)
    step_plainly(model, optimizer, range(3), scheduler)
    path = save_plainly(tmp_path, model, optimizer, save, **place(scheduler.state_dict()))
    notes = ckptfs.run("export", path, "export/universal", tmp_path / "out").stderr
    assert ("scheduler" in notes) == (not place({}))
    step_plainly(model, optimizer, range(3, 7), scheduler)
    _, weights = forked_ranks.launch(1, resume_scheduled, name, zero(2), tmp_path / "out")[0]
    torch.testing.assert_close(weights, dict(model.state_dict()))


def test_a_new_scheduler_starts_at_the_saved_step(ckptfs, tmp_path):
    model, optimizer = two_groups(0)
    step_plainly(model, optimizer, range(3))
    folder = ckptfs.mount(save_plainly(tmp_path, model, optimizer)) / "export" / "universal"
    rates, _ = forked_ranks.launch(1, resume_scheduled, None, zero(2) | WARMUP, folder)[0]
    # The first step has the saved rate.
    assert rates[1:] == forked_ranks.launch(1, run_scheduled, None, zero(2) | WARMUP)[0][0][1:]


def test_two_schedulers_are_left_to_the_script(ckptfs, tmp_path):
    model, optimizer = two_groups(0)
    states = [make(optimizer).state_dict() for make in SCHEDULERS.values()]
    step_plainly(model, optimizer, range(3))
    path = save_plainly(tmp_path, model, optimizer, scheduler=states[0], other_scheduler=states[1])
    assert "load_lr_scheduler_states=False" in ckptfs.run("export", path, "export/universal", tmp_path / "out").stderr
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="KeyError: 'lr_scheduler'"):
        forked_ranks.launch(1, resume_scheduled, "lambda", zero(2), tmp_path / "out")


def loaded_steps(stage, folder):
    engine = scheduled_engine(1, None, zero(stage) | UNIVERSAL)
    engine.load_checkpoint(str(folder))
    return [int(state["step"]) for state in engine.optimizer.optimizer.state.values()]


def save_with_late_start(folder, late, steps_of_late):
    model, optimizer = two_groups(0)
    getattr(model, late).requires_grad_(False)
    step_plainly(model, optimizer, range(5 - steps_of_late))
    getattr(model, late).requires_grad_(True)
    step_plainly(model, optimizer, range(steps_of_late))
    return save_plainly(folder, model, optimizer)


def test_a_primed_parameter_takes_the_step_of_its_group(ckptfs, tmp_path):
    path = save_with_late_start(tmp_path, "a", 0)
    ckptfs.run("prime", path)
    assert "primed parameters, such as a," in ckptfs.run("export", path, "export/universal", tmp_path / "out").stderr
    for stage in (2, 3):
        assert forked_ranks.launch(1, loaded_steps, stage, tmp_path / "out")[0] == [5, 5]


@pytest.mark.parametrize("reset", [False, True], ids=["late", "reset"])
def test_steps_that_differ_within_a_group(ckptfs, tmp_path, reset):
    path = save_with_late_start(tmp_path, "a", 5 if reset else 2)
    if reset:
        (ckptfs.mount(path, "--allow-overwrite") / "optim" / "a" / "step.bin").write_bytes(bytes(4))
    assert "optim/a/step" in ckptfs.run("export", path, "export/universal", tmp_path / "out", status=2).stderr
    ckptfs.run("export", "--inexact", path, "export/universal", tmp_path / "out")
    assert forked_ranks.launch(1, loaded_steps, 2, tmp_path / "out")[0] == [5, 5]


def test_steps_that_differ_between_groups(ckptfs, tmp_path):
    path = save_with_late_start(tmp_path, "c", 2)
    notes = ckptfs.run("export", path, "export/universal", tmp_path / "out").stderr
    assert forked_ranks.launch(1, loaded_steps, 2, tmp_path / "out")[0] == [5, 2]
    if "up to 0.20.3" not in notes:
        assert forked_ranks.launch(1, loaded_steps, 3, tmp_path / "out")[0] == [5, 2]
        return
    assert "does not load at stage 3" in notes
    with pytest.raises(torch.multiprocessing.ProcessRaisedException):
        forked_ranks.launch(1, loaded_steps, 3, tmp_path / "out")
    ckptfs.run("export", "--inexact", path, "export/universal", tmp_path / "inexact")
    assert forked_ranks.launch(1, loaded_steps, 3, tmp_path / "inexact")[0] == [5, 5]


def run_or_load(config, save_to=None, load_from=None):
    engine = scheduled_engine(1 if load_from else 0, None, config)
    if load_from:
        engine.load_checkpoint(str(load_from))
    else:
        zero_jobs.train(engine, range(3), engine)
        engine.save_checkpoint(save_to)
    return zero_jobs.live(engine)


def test_a_checkpoint_without_groups_loads_whole(ckptfs, tmp_path):
    live = forked_ranks.launch(1, run_or_load, zero(2, elastic_checkpoint=True), tmp_path)[0]
    folder = ckptfs.mount(tmp_path) / "export" / "universal"
    tree_checks.assert_identical(forked_ranks.launch(1, run_or_load, zero(2) | UNIVERSAL, None, folder)[0], live)
