"""Merges of what the real Trainer saves under FSDP2 and ZeRO."""

import family_models
import peft
import pytest
import small_llama
import torch
import trainer_jobs
from trainer_jobs import Job


def save(ranks, folder, kind, step, *make_model):
    job = Job(kind, stop=step, save_in=folder)
    outcome = ranks.call(1 if kind == "plain" else 2, trainer_jobs.train, job, *make_model)
    return folder / f"checkpoint-{step}", outcome.weights


@pytest.mark.parametrize("make_model", [[], [family_models.mixtral]], ids=["tied", "mixtral"])
def test_mean_of_every_layout(ckptfs, ranks, tmp_path, make_model):
    kinds = ["fsdp", "zero3", "zero2", "plain"]
    states = [save(ranks, tmp_path / "run", kind, step, *make_model)[1] for step, kind in enumerate(kinds, 2)]
    ckptfs.run("merge", tmp_path / "run", "--last", 4, "--ema", 0.5, "-o", tmp_path / "out")
    shares = [1, 2, 4, 8]
    wanted = {
        name: (sum(share * state[name].double() for share, state in zip(shares, states, strict=True)) / 15).float()
        for name in states[0]
    }
    found = small_llama.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(dict(found), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["fsdp", "zero2", "zero3"])
def test_adapter_in_a_sharded_checkpoint(ckptfs, ranks, tmp_path, kind):
    checkpoint, weights = save(ranks, tmp_path / "run", kind, 3, family_models.lora_with_head)
    family_models.base().save_pretrained(tmp_path / "base")
    adapted = family_models.lora_with_head(0)
    adapted.load_state_dict(weights)
    options = []
    if kind == "fsdp":  # The Trainer then saves no config.
        adapted.peft_config["default"].save_pretrained(tmp_path)
        options = ["--lora-config", tmp_path / peft.utils.CONFIG_NAME]
    else:  # Only ZeRO's own files are left to have the adapter.
        (checkpoint / peft.utils.SAFETENSORS_WEIGHTS_NAME).unlink(missing_ok=True)
    ckptfs.run("merge", tmp_path / "base", "--lora", checkpoint, "-o", tmp_path / "out", *options)
    found = small_llama.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(dict(found), dict(adapted.merge_and_unload().state_dict()), rtol=1e-7, atol=1e-7)
