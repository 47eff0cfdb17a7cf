"""A checkpoint from before the first step is primed, loads as a universal one, and steps like a fresh engine."""

import json
import os

import cases
import torch
import torch.distributed as dist
from torch import nn

CONFIGS = {
    "bf16-optimizer": {"zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}},
    "zero2": {"zero_optimization": {"stage": 2}},
    "zero3": {"zero_optimization": {"stage": 3}},
}


def build(name, seed, **extra):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo will do, and needs no compiler
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 13), nn.Tanh(), nn.Linear(13, 3))
    groups = [{"params": list(model[0].parameters())}, {"params": list(model[2].parameters()), "lr": 0.03}]
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    config = {"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": True}, **CONFIGS[name], **extra}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    assert (type(engine.optimizer).__name__ == "BF16_Optimizer") == (name == "bf16-optimizer")
    return engine


def train(engine):
    """Take three steps, and return the losses and the digests of the masters and of this rank's flat states."""
    from deepspeed.utils import safe_get_full_fp32_param

    outcome = {}
    for step in range(3):
        x = torch.randn(4, 5, generator=torch.Generator().manual_seed(100 * step + dist.get_rank()))
        loss = engine(x.bfloat16()).square().mean()
        engine.backward(loss)
        engine.step()
        outcome[f"loss {step}"] = loss.item()
    for name, parameter in engine.module.named_parameters():
        outcome[name] = cases.digest(safe_get_full_fp32_param(parameter))
    adam = engine.optimizer.optimizer.state
    assert adam
    for number, states in enumerate(adam.values()):
        outcome |= {f"{number}/{key}": cases.digest(value) for key, value in states.items()}
    return outcome


def save(folder):
    for name in CONFIGS:
        build(name, seed=0).save_checkpoint(folder / name)


def resume(mounts):
    for name, mount in mounts.items():
        engine = build(name, seed=1, checkpoint={"load_universal": True})
        loaded, _ = engine.load_checkpoint(str(mount / "export/universal"))
        assert loaded, name
        assert train(engine) == train(build(name, seed=0)), name


def test_three_ranks_to_two(ckptfs, tmp_path):
    cases.run_ranks(3, save, tmp_path)
    for name in CONFIGS:
        missing = json.loads(ckptfs.run("ls", "--missing", "--json", tmp_path / name).stdout)
        assert {row["path"] for row in missing} == {
            f"optim/{layer}.{kind}/{key}"
            for layer in (0, 2)
            for kind in ("weight", "bias")
            for key in ("step", "exp_avg", "exp_avg_sq")
        }
        ckptfs.run("prime", tmp_path / name)
    cases.run_ranks(2, resume, {name: ckptfs.mount(tmp_path / name) for name in CONFIGS})
