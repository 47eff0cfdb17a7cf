"""DeepSpeed loads `export/universal` of every fixture that holds Adam's whole state."""

import json
from pathlib import Path

import forked_ranks
import pytest
import small_nets
import torch
import tree_checks
import zero_jobs


def adam_parameters(case):
    """{fqn: shape} of the parameters with Adam's moments and a step."""
    rows = tree_checks.expected_rows(case)
    names = {path.split("/")[1] for path in rows if path.startswith("optim/")}
    complete = [
        name for name in sorted(names) if all(f"optim/{name}/{key}" in rows for key in (*zero_jobs.MOMENTS, "step"))
    ]
    return {name: json.loads(rows[f"optim/{name}/exp_avg"][1]) for name in complete}


CASES = [
    file.parent
    for file in sorted(Path(__file__).parents[2].glob("fixtures/*/expected.tsv"))
    if adam_parameters(file.parent) and "missing" not in file.parent.name
]
# These are refused, for this reason, unless the user asks for them all the same.
INEXACT = {"torch-lightning-averaging": "an average of the weights", "torch-torchao-adamw8bit": "not a dense tensor"}


def load(shapes, stage, folder):
    model = small_nets.Bag({name: torch.zeros(shape) for name, shape in shapes.items()}, trainable=shapes)
    # DeepSpeed wants as many groups as were saved. The first takes the parameters that no group lists.
    saved = json.loads((folder.parents[1] / "param_groups.json").read_text())
    group_of = {name: number for number, group in enumerate(saved) for name in group["params"]}
    groups = [{"params": []} for _ in saved or [None]]
    for name, parameter in model.named_parameters():
        groups[group_of.get(name, 0)]["params"].append(parameter)
    engine = zero_jobs.start(model, torch.optim.AdamW(groups), zero_jobs.zero(stage) | zero_jobs.UNIVERSAL)
    assert engine.load_checkpoint(str(folder))[0]
    return tree_checks.by_path({}, zero_jobs.states(engine))


def load_at_both_stages(shapes, folder):
    """Stages 1 and 2 share a loader; stage 3 has another."""
    return {stage: load(shapes, stage, folder) for stage in (2, 3)}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_deepspeed_loads_the_expected_values(ckptfs, case):
    rows = tree_checks.expected_rows(case)
    has_experts = any("deepspeed_experts" in path for path in rows)
    options = ["--inexact", "--allow-overwrite"] if has_experts else []
    if case.name in INEXACT:
        arguments = (case / "ckpt", "export/universal", ckptfs.scratch / "refused")
        assert INEXACT[case.name] in ckptfs.run("export", *arguments, status=2).stderr
        options.append("--inexact")
    tree = ckptfs.mount(case / "ckpt", *tree_checks.names_option(case), *options)
    if has_experts:
        # The stand-in model is no MoE, and wants a folder for each expert. test_model_parallel.py resumes real ones.
        groups = tree / "param_groups.json"
        groups.write_text(groups.read_text().replace("ep_size_", "experts_"))
    folder = tree / "export" / "universal"
    # One rank is enough: each reads whole files, and test_cross_resumes.py has several.
    for stage, loaded in forked_ranks.launch(1, load_at_both_stages, adam_parameters(case), folder)[0].items():
        found = {}
        for path, tensor in loaded.items():
            # The weight is the master where there is no other. DeepSpeed holds everything in float32.
            path = path if path in rows else f"model/{path.split('/')[1]}"
            found[path] = tensor.to(getattr(torch, rows[path][0]))
        tree_checks.assert_described(found, {path: rows[path] for path in found}, f"stage {stage}")
