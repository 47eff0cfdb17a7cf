"""Under the real Trainer, LoRA and Mixtral runs move between plain, FSDP2 and ZeRO, and can be published."""

import functools

import family_models
import outcomes
import peft
import pytest
import small_llama
import torch
import trainer_jobs
from trainer_jobs import SAVED_STEP, Job

FAMILIES = ["lora", "mixtral"]
SHARDED = ["fsdp", "zero2", "zero3"]


@pytest.fixture(scope="module")
def train(ranks):
    def run(family, kind, **options):
        world_size = 1 if kind == "plain" else 2
        return ranks.call(world_size, trainer_jobs.train, Job(kind, **options), getattr(family_models, family))

    return functools.cache(run)


@pytest.fixture(scope="module")
def saved(train, tmp_path_factory):
    @functools.cache
    def save(family, kind, seed, step):
        folder = tmp_path_factory.mktemp(f"{family}-{kind}-at{step}-")
        outcome = train(family, kind, seed=seed, stop=step, save_in=folder)
        return folder / f"checkpoint-{step}", outcome.weights

    return save


@pytest.mark.parametrize(("source", "target"), [pair for k in SHARDED for pair in (("plain", k), (k, "plain"))])
@pytest.mark.parametrize("family", FAMILIES)
def test_like(ckptfs, train, saved, tmp_path, family, source, target):
    out = tmp_path / "out"
    ckptfs.run("convert", saved(family, source, 0, SAVED_STEP)[0], out, "--like", saved(family, target, 1, 1)[0])
    outcomes.assert_continues(train(family, target, seed=2, resume=out), train(family, "plain"), SAVED_STEP)


@pytest.mark.parametrize("source", ["plain", "zero3"])
def test_experts_to_trainer(ckptfs, train, saved, tmp_path, source):
    out = tmp_path / "out"
    checkpoint, weights = saved("mixtral", source, 0, SAVED_STEP)
    ckptfs.run("convert", checkpoint, out, "--to", "trainer")
    outcomes.assert_continues(train("mixtral", "plain", seed=2, resume=out), train("mixtral", "plain"), SAVED_STEP)
    torch.testing.assert_close(dict(small_llama.from_pretrained(out).state_dict()), weights, rtol=0, atol=0)


@pytest.mark.parametrize("source", ["plain", *SHARDED])
@pytest.mark.parametrize("family", FAMILIES)
def test_to_hf(ckptfs, saved, tmp_path, family, source):
    out = tmp_path / "out"
    checkpoint, weights = saved(family, source, 0, SAVED_STEP)
    # Under FSDP the Trainer saves no config.
    assets = ["--hf-assets", saved(family, "plain", 1, 1)[0]] if source == "fsdp" else []
    ckptfs.run("convert", checkpoint, out, "--to", "hf", *assets)
    if family == "lora":
        model = peft.PeftModel.from_pretrained(family_models.base(), out)
    else:
        model = small_llama.from_pretrained(out)
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)
