"""Checkpoints of random sizes, groups and world sizes equal what DeepSpeed's own converters make of them.

Set CKPTFS_SEED to draw other ones.
"""

import argparse
import os
import random

import forked_ranks
import pytest
import small_nets
import torch
import tree_checks
import zero_jobs
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

SEED = int(os.environ.get("CKPTFS_SEED", "0"))
TAG = "global_step2"


def random_groups(model, draw):
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    draw.shuffle(trainable)
    ends = [0, *sorted(draw.sample(range(1, len(trainable)), draw.randint(0, 3))), len(trainable)]
    return [{"params": trainable[a:b], "lr": draw.uniform(0.001, 0.02)} for a, b in zip(ends, ends[1:], strict=False)]


def save_random(folder, stage, seed):
    draw = random.Random(seed)
    sizes = small_nets.Sizes(*(draw.randint(2, 40) for _ in range(3)), draw.randint(1, 3), *draw.choices([0, 1], k=2))
    model = small_nets.Net(sizes)
    optimizer = torch.optim.AdamW(random_groups(model, draw))
    if stage == 3:
        options = {"sub_group_size": draw.choice([20, 300, 10**9])}
    else:
        options = {"parameter_alignment": draw.random() < 0.5}
    config = zero_jobs.zero(stage, **options) | draw.choice([{}, zero_jobs.BF16])
    engine = zero_jobs.start(model, optimizer, config)
    zero_jobs.train(
        engine, range(2), lambda step: engine(small_nets.batch(step, sizes.vocabulary, (engine.global_rank, 6)))
    )
    engine.save_checkpoint(folder)
    return zero_jobs.live(engine)


@pytest.fixture(
    scope="module",
    params=[(stage, 100 * SEED + 10 * stage + i) for stage in (1, 2, 3) for i in range(4)],
    ids=lambda param: "stage{}-seed{}".format(*param),
)
def saved(request, tmp_path_factory):
    stage, seed = request.param
    folder = tmp_path_factory.mktemp("zero")
    world_size = random.Random(f"world {seed}").randint(1, 5)
    return folder, forked_ranks.launch(world_size, save_random, folder, stage, seed)[0]


@pytest.fixture(scope="module")
def universal(saved, tmp_path_factory):
    out = tmp_path_factory.mktemp("converted") / "universal"
    workers = {"num_extract_workers": 1, "num_merge_workers": 1}
    flags = {"keep_temp_folder": False, "strict": True, "inject_missing_state": True}
    ds_to_universal.main(
        argparse.Namespace(input_folder=str(saved[0] / TAG), output_folder=str(out), **workers, **flags)
    )
    return out


def test_the_tree_holds_the_live_values(ckptfs, saved):
    folder, live = saved
    for checkpoint in (folder, folder / TAG):
        tree_checks.assert_identical(tree_checks.read_tree(ckptfs.mount(checkpoint)), live)


def test_the_masters_equal_zero_to_fp32(ckptfs, saved):
    expected = get_fp32_state_dict_from_zero_checkpoint(str(saved[0]))
    shown = tree_checks.read_tree(ckptfs.mount(saved[0]) / "views" / "weights=master", ("model/",))
    # The converter widens buffers, and at stage 1 it loses frozen parameters.
    assert {path.removeprefix("model/") for path in shown} - expected.keys() <= {"position"}
    found = {name: shown[f"model/{name}"].float() for name in expected}
    tree_checks.assert_identical(found, {name: tensor.float() for name, tensor in expected.items()})


def test_the_states_equal_ds_to_universal(ckptfs, saved, universal):
    expected = {}
    for moment in universal.glob("zero/*/exp_avg.pt"):
        for file in moment.parent.iterdir():
            value = torch.load(file, weights_only=False)
            expected[f"optim/{file.parent.name}/{file.stem}"] = value["param"] if isinstance(value, dict) else value
    shown = tree_checks.read_tree(ckptfs.mount(saved[0]), ("optim/",))
    # From stage 3 the converter writes flat tensors, and no steps.
    assert all(path.endswith("/step") for path in shown.keys() - expected.keys())
    found = {path: shown[path].flatten() for path in expected}
    tree_checks.assert_identical(found, {path: tensor.flatten() for path, tensor in expected.items()})


def test_the_converted_checkpoint_holds_the_live_states(ckptfs, saved, universal):
    shown = tree_checks.read_tree(ckptfs.mount(universal))
    assert shown.keys() == saved[1].keys()
    tree_checks.assert_identical(tree_checks.under("optim/", shown), tree_checks.under("optim/", saved[1]))
