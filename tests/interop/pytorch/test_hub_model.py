"""A published model, mounted where it lies in the Hugging Face cache: a folder of symbolic links."""

from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import small_llama
import torch
import tree_checks


@pytest.fixture(scope="module")
def snapshot():
    for name in ("config.json", "model.safetensors"):
        file = huggingface_hub.hf_hub_download("distilbert/distilgpt2", name)
    return Path(file).parent


def test_distilgpt2_matches(ckptfs, snapshot):
    weights = safetensors.torch.load_file(snapshot / "model.safetensors")
    tree_checks.assert_identical(tree_checks.read_tree(ckptfs.mount(snapshot)), tree_checks.by_path(weights, {}))


def test_distilgpt2_gives_the_same_logits_from_the_export(ckptfs, snapshot):
    exported = small_llama.from_pretrained(ckptfs.mount(snapshot) / "export" / "hf")
    assert torch.equal(small_llama.logits(exported), small_llama.logits(small_llama.from_pretrained(snapshot)))
