"""A run of MaxText goes on in transformers with the losses that MaxText had. maxtext/ABOUT says how it was saved."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import tree_checks
from transformers import LlamaConfig, LlamaForCausalLM

SAVED_AT, END, HEAD = 4, 9, 8
SIZES = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "vocab_size": 32, "head_dim": HEAD}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
ROPES = {"scanned": {"rope_type": "default"}, "llama31-fused": {"rope_type": "llama3", **LLAMA3}}


class Case:
    def __init__(self, name, folder):
        self.checkpoint = Path(__file__).with_name("maxtext") / name
        job = json.loads(self.checkpoint.with_suffix(".json").read_text())
        self.tokens = torch.tensor(job["tokens"])
        self.losses = [job["losses"][str(step)] for step in range(SAVED_AT, END)]
        self.config = LlamaConfig(**SIZES, rope_parameters=ROPES[name] | {"rope_theta": 1e4})
        self.config.save_pretrained(folder / "assets")
        self.assets = ["--hf-assets", folder / "assets"]

    def loss(self, model):
        logits = model(self.tokens[:, :-1]).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), self.tokens[:, 1:].flatten())

    def train(self, model, optimizer, steps):
        losses = []
        for _ in range(steps):
            losses.append(self.loss(model))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return [loss.item() for loss in losses]

    def new_job(self, path):
        """The queries get the options that the conversion asks for."""
        model, factor = LlamaForCausalLM(self.config), HEAD**0.5
        queries = [(name, weight) for name, weight in model.named_parameters() if "q_proj" in name]
        others = [(name, weight) for name, weight in model.named_parameters() if "q_proj" not in name]
        own = {"params": queries, "lr": 0.01 * factor, "weight_decay": 0.1 / factor, "eps": 1e-8 / factor}
        optimizer = torch.optim.AdamW([{"params": others}, own], lr=0.01, betas=(0.9, 0.95), weight_decay=0.1)
        self.train(model, optimizer, 1)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
        return model, optimizer


@pytest.fixture(params=ROPES)
def case(request, tmp_path):
    return Case(request.param, tmp_path)


def test_the_weights_give_maxtexts_loss(ckptfs, case, tmp_path):
    ckptfs.run("convert", case.checkpoint, tmp_path / "out", "--to", "hf", *case.assets)
    assert case.loss(LlamaForCausalLM.from_pretrained(tmp_path / "out")).item() == pytest.approx(
        case.losses[0], rel=1e-5
    )


def test_the_run_goes_on_in_torch_and_comes_back(ckptfs, case, tmp_path):
    model, optimizer = case.new_job(tmp_path / "like.pt")
    words = ["convert", case.checkpoint, tmp_path / "out.pt", "--like", tmp_path / "like.pt", *case.assets]
    assert "rate is multiplied" in ckptfs.run(*words, status=2).stderr
    ckptfs.run(*words, "--inexact")
    saved = torch.load(tmp_path / "out.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    np.testing.assert_allclose(case.train(model, optimizer, END - SAVED_AT), case.losses, rtol=2e-5)

    ckptfs.run("convert", tmp_path / "out.pt", tmp_path / "back", "--like", case.checkpoint, *case.assets, "--inexact")
    counts = ("extra/items/step", "extra/items/opt_state/")
    back, first = (
        tree_checks.read_tree(ckptfs.mount(path), ("model/", "optim/", *counts))
        for path in (tmp_path / "back", case.checkpoint)
    )
    torch.testing.assert_close(back, first, rtol=1e-6, atol=0)


def test_the_view_has_adams_states(ckptfs, case):
    mount = ckptfs.mount(case.checkpoint, *case.assets)
    states = tree_checks.read_tree(mount / "views/arch=hf", "optim/model.layers.1.self_attn.q_proj.weight/")
    assert {path.split("/")[-1]: tuple(state.shape) for path, state in states.items()} == {
        "step": (),
        "exp_avg": (32, 24),
        "exp_avg_sq": (32, 24),
    }
