"""The tree of a save has the values and groups of the live run, in every layout and under every kind of parallelism."""

import json

import megatron_cases
import pytest
import tree_checks
from megatron_cases import (
    megatron,
    with_gathered_buffers,
    with_grouped_order,
    with_prediction_layers,
    without_sequence_parallelism,
)
from three_trainers import DISTRIBUTED

LEGACY = "--ckpt-format torch"
TP2, PP2 = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
EP2, WHOLE = "--expert-model-parallel-size 2", "--expert-tensor-parallel-size 1"
BUCKETS = "--overlap-grad-reduce --ddp-bucket-size 500"
UNEVEN_ROUNDS = f"{PP2} --pipeline-model-parallel-layout E|tt|t|tL"
OWN_GROUPS = "--decoupled-lr 0.003 --decoupled-min-lr 0.001 --apply-wd-to-qk-layernorm"

SAVES = {
    "buckets": [megatron("qwen2", 4, f"{DISTRIBUTED} {PP2} {BUCKETS}")],
    "biases-tp-uneven": [megatron("qwen2", 4, f"{DISTRIBUTED} {TP2} {PP2} --decoder-first-pipeline-num-layers 1")],
    "uneven-rounds": [megatron("llama-tied", 2, f"{DISTRIBUTED} {UNEVEN_ROUNDS}")],
    "own-groups": [megatron("qwen3-tied", 2, f"{DISTRIBUTED} {OWN_GROUPS}")],
    "experts-among-dense": [megatron("mixtral", 2, DISTRIBUTED)],
    "experts-pp": [megatron("qwen3-moe", 4, f"{DISTRIBUTED} {EP2} {PP2}")],
    "experts-tp": [megatron("mixtral", 4, f"{DISTRIBUTED} {EP2} {TP2}"), without_sequence_parallelism],
    "experts-whole-tp": [megatron("mixtral", 2, f"{DISTRIBUTED} {EP2} {TP2} {WHOLE}"), without_sequence_parallelism],
    "prediction": [megatron("qwen2", 2, f"{DISTRIBUTED} {PP2} --mtp-num-layers 1"), with_prediction_layers],
    "experts-grouped": [megatron("mixtral", 2, f"{DISTRIBUTED} {EP2}"), with_grouped_order],
    "latent-shared-experts": [megatron("deepseek-v3", 4, f"{DISTRIBUTED} {EP2} {PP2}")],
    "gathered": [megatron("llama-tied", 4, f"{DISTRIBUTED} {PP2} {BUCKETS}"), with_gathered_buffers],
    "fully-reshardable": [megatron("mixtral", 2, f"{DISTRIBUTED} {EP2} --dist-ckpt-optim-fully-reshardable")],
    "not-distributed": [megatron("qwen2", 2, TP2)],
    "legacy-buckets": [megatron("qwen3-tied", 4, f"{LEGACY} {DISTRIBUTED} {PP2} {BUCKETS}")],
    "legacy-biases-tp-rounds": [megatron("qwen2", 4, f"{LEGACY} {DISTRIBUTED} {TP2} {UNEVEN_ROUNDS}")],
    "legacy-experts-tp": [megatron("mixtral", 4, f"{LEGACY} {DISTRIBUTED} {EP2} {TP2}"), without_sequence_parallelism],
    "legacy-latent-experts": [megatron("deepseek-v3", 4, f"{LEGACY} {DISTRIBUTED} {EP2} {PP2}")],
    "legacy-experts-not-distributed": [megatron("qwen3-moe", 2, f"{LEGACY} {EP2} {OWN_GROUPS}")],
}


@pytest.mark.parametrize("name", SAVES)
def test_the_tree_has_the_live_values_and_groups(name, ranks, ckptfs, tmp_path):
    job, *change = SAVES[name]
    tensors, groups = ranks.call(job.ranks, megatron_cases.save, job, tmp_path, *change)
    ranks.close()  # Each job leaves dozens of process groups, whose threads would keep the cores busy.
    save = tmp_path / "save"

    (step,) = ckptfs.mount(save).glob("iter_*")
    assert (step / "problems.txt").read_text() == ""
    tree_checks.assert_identical(tree_checks.read_tree(step), tensors)

    shown = json.loads((step / "param_groups.json").read_text())
    marks = megatron_cases.GROUP_MARKS
    assert {name: tuple(map(group.get, marks)) for group in shown for name in group["params"]} == groups
    ckptfs.run("check", save)
