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


def load(shapes, stage, folder):
    model = small_nets.Bag({name: torch.zeros(shape) for name, shape in shapes.items()}, trainable=shapes)
    engine = zero_jobs.start(model, torch.optim.AdamW(model.parameters()), zero_jobs.zero(stage) | zero_jobs.UNIVERSAL)
    assert engine.load_checkpoint(str(folder))[0]
    return zero_jobs.states(engine)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_deepspeed_loads_the_expected_values(ckptfs, case, stage):
    rows = tree_checks.expected_rows(case)
    folder = ckptfs.mount(case / "ckpt", *tree_checks.names_option(case)) / "export" / "universal"
    found = {}
    for name, states in forked_ranks.launch(2, load, adam_parameters(case), stage, folder)[0].items():
        for key, tensor in states.items():
            path = f"optim/{name}/{key}"
            # The weight is the master where there is no other. DeepSpeed holds everything in float32.
            path = path if path in rows else f"model/{name}"
            found[path] = tensor.to(getattr(torch, rows[path][0]))
    tree_checks.assert_described(found, {path: rows[path] for path in found})
