"""transformers gives the logits of the live Megatron or torchtitan model, and Megatron those of a published model."""

import pytest
import shapes
import small_llama
import torch
from three_trainers import DISTRIBUTED, Job, convert_for_megatron
from trainer_jobs import SAVED_STEP

TRAINED = [
    Job("megatron", "llama", 2, f"{DISTRIBUTED} --tensor-model-parallel-size 2"),
    Job("megatron", "llama-tied", 2, f"{DISTRIBUTED} --pipeline-model-parallel-size 2"),
    Job("megatron", "mistral"),
    Job("megatron", "qwen2", 2, "--tensor-model-parallel-size 2"),
    Job("megatron", "qwen3-tied"),
    Job("megatron", "mixtral"),
    Job("megatron", "qwen3-moe", 2, f"{DISTRIBUTED} --expert-model-parallel-size 2"),
    Job("megatron", "deepseek-v3", 2, f"{DISTRIBUTED} --expert-model-parallel-size 2"),
    Job("titan", "llama-titan", 2),
    Job("titan", "qwen3-tied"),
    Job("titan", "qwen3-moe"),
    Job("titan", "deepseek-v3"),
]


@torch.no_grad()
def _assert_same_logits(model, outcome):
    torch.testing.assert_close(model(shapes.PROBE).logits, outcome.weights["logits"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("job", TRAINED, ids=str)
def test_to_hf(ckptfs, runs, tmp_path, job):
    """Megatron's config.json is made from its arguments."""
    live, checkpoint = runs.saved(job, SAVED_STEP)
    ckptfs.run("convert", checkpoint, tmp_path / "out", "--to", "hf", *runs.assets(job) * (job.trainer == "titan"))
    _assert_same_logits(small_llama.from_pretrained(tmp_path / "out", experts_implementation="eager"), live)


@pytest.mark.parametrize("name", shapes.MODELS)
def test_from_hf(ckptfs, runs, tmp_path, name):
    """Megatron builds its model from the printed arguments alone, and those give the model's config.json back."""
    model = shapes.build(name, seed=3)
    with torch.no_grad():
        for weight in model.state_dict().values():
            weight += 0.1 * torch.randn_like(weight)  # The norms would all be equal, and the biases zero.
    model.save_pretrained(tmp_path / "published")
    known = "--transformer-impl local --global-batch-size 12 --train-iters 8 --lr 0.01"
    flags = convert_for_megatron(ckptfs, tmp_path / "published", tmp_path / "out", known)
    live = runs.run(Job("megatron", name, 1, flags, stop=0, resume=tmp_path / "out", is_bare=True))
    _assert_same_logits(model, live)
    ckptfs.run("convert", tmp_path / "out", tmp_path / "back", "--to", "hf")
    _assert_same_logits(small_llama.from_pretrained(tmp_path / "back", experts_implementation="eager"), live)
