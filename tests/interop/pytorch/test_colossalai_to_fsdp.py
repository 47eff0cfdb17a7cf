"""ColossalAI's checkpoints resume under FSDP2 on another world size.

ColossalAI does not run on the newest torch, so the sources are its fixtures, and the unbroken run is plain torch going
on from the same files, read by torch.load.
"""

import forked_ranks
import fsdp_jobs
import pytest
import small_nets
import torch
import tree_checks

# Case: a world size that is not the source's.
CASES = {"colossalai-ddp-sharded": 3, "colossalai-hybrid-pp2-tp2": 3, "colossalai-zero2-bf16": 2}
NEXT_STEPS = range(3)


def read_with_torch(case):
    """The weights, and the optimizer's state dict by position."""
    weights, states = {}, {}
    for file in case.rglob("pytorch_model-*.bin"):
        weights |= torch.load(file)
    for file in case.rglob("pytorch_optim-*.bin"):
        states |= torch.load(file)
    return weights, {"state": states, "param_groups": torch.load(next(case.rglob("pytorch_optim_group.bin")))}


def blank_model(case):
    weights, optimizer_state = read_with_torch(case)
    names = (case / "param-names.txt").read_text().split()
    trainable = {names[i] for i in optimizer_state["state"]}
    return small_nets.Bag({name: torch.zeros(weight.shape) for name, weight in weights.items()}, trainable)


def blank_optimizer(case, model):
    """Its options are torch's defaults, and must come from the checkpoint."""
    names = (case / "param-names.txt").read_text().split()
    groups = read_with_torch(case)[1]["param_groups"]
    return torch.optim.AdamW([{"params": [model.get_parameter(names[i]) for i in each["params"]]} for each in groups])


def unbroken_run(case):
    model = blank_model(case)
    optimizer = blank_optimizer(case, model)
    weights, optimizer_state = read_with_torch(case)
    model.load_state_dict(weights)
    optimizer.load_state_dict(optimizer_state)
    fsdp_jobs.train(model, optimizer, NEXT_STEPS, inputs=int)
    return fsdp_jobs.live(model, optimizer)


def save_blank(case, folder):
    model = fsdp_jobs.shard(blank_model(case))
    fsdp_jobs.save(model, blank_optimizer(case, model), folder)


def resume(case, folder):
    model = fsdp_jobs.shard(blank_model(case))
    optimizer = blank_optimizer(case, model)
    fsdp_jobs.load(model, optimizer, folder)
    loaded = fsdp_jobs.whole(fsdp_jobs.live(model, optimizer))
    fsdp_jobs.train(model, optimizer, NEXT_STEPS, inputs=int)
    return loaded, fsdp_jobs.whole(fsdp_jobs.live(model, optimizer))


@pytest.mark.parametrize(("name", "world_size"), CASES.items())
def test_resume(ckptfs, fixtures, tmp_path, name, world_size):
    case = fixtures / name
    rows = tree_checks.expected_rows(case)
    # Today's AdamW has group options that the source's lacked, and dcp.load wants every one.
    forked_ranks.launch(1, save_blank, case, tmp_path / "like")
    tree = ckptfs.mount(case / "ckpt", "--like", tmp_path / "like", *tree_checks.names_option(case))
    folder = tree / "views" / f"dim0={world_size}" / "export" / "dcp"
    loaded, resumed = forked_ranks.launch(world_size, resume, case, folder)[0]

    # The target keeps float32 weights, which hold bfloat16 ones exactly.
    as_saved = {path: tensor.to(getattr(torch, rows[path][0])) for path, tensor in loaded.items()}
    tree_checks.assert_described(as_saved, rows)
    tree_checks.assert_same_progress(resumed, unbroken_run(case), loaded, tolerance=1e-3)
