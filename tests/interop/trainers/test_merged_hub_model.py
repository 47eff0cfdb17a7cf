"""Merges of a published model, whose layers are Conv1D."""

import json
from pathlib import Path

import huggingface_hub
import pytest
import small_llama
import torch
from merge_checks import assert_merged_alike, mean_in_float64, shaken, trained_adapter


@pytest.fixture(scope="module")
def distilgpt2():
    for name in ("config.json", "model.safetensors"):
        file = huggingface_hub.hf_hub_download("distilbert/distilgpt2", name)
    return Path(file).parent


def test_lora_on_a_pretrained_model(ckptfs, tmp_path, distilgpt2):
    base = small_llama.from_pretrained(distilgpt2)
    adapted = trained_adapter(base, tmp_path / "adapter", r=16, target_modules=["c_attn", "c_proj", "c_fc"])
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["fan_in_fan_out"]
    ckptfs.run("merge", distilgpt2, "--lora", tmp_path / "adapter", "-o", tmp_path / "out")
    merged = small_llama.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(small_llama.logits(merged), small_llama.logits(adapted), rtol=1e-4, atol=1e-3)
    assert_merged_alike(merged.state_dict(), adapted.merge_and_unload().state_dict(), base)


def test_a_mean_of_a_pretrained_model_loads_from_the_mount(ckptfs, tmp_path, distilgpt2):
    first = small_llama.from_pretrained(distilgpt2)
    models = [first, *(shaken(first, seed, 0.001) for seed in (1, 2))]
    for step, model in zip((50, 100, 150), models, strict=True):
        model.save_pretrained(tmp_path / f"step-{step}")
    merged = small_llama.from_pretrained(ckptfs.mount(tmp_path) / "mean=last3" / "export" / "hf")
    wanted = mean_in_float64(models, [1, 1, 1])
    assert all(torch.equal(value, wanted[name].float()) for name, value in merged.state_dict().items())
