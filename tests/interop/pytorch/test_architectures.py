"""The ids in a real Trainer's checkpoint get their names from config.json, in every family that is known."""

import importlib
import json
import re
import subprocess
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
import tree_checks

TABLE = Path(__file__).parents[3] / "src/model/families.c"
FAMILIES = re.findall(r'\.model_type = "(\w+)"', TABLE.read_text())

# Nearly every matrix is square, so that shapes cannot make up for a wrong order.
SMALL = {
    **dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim"], 8),
    **dict.fromkeys(["max_position_embeddings", "type_vocab_size", "num_labels"], 8),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_experts_per_tok"], 1),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
    "num_hidden_layers": 2,
}
LATENT = dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 8)
EXPERTS = {
    "mixtral": {"num_local_experts": 11},
    "qwen3_moe": {"num_experts": 11, "mlp_only_layers": [0]},
    "deepseek_v3": {"n_routed_experts": 11, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1} | LATENT,
}
OPTIONAL_PARTS = dict.fromkeys(["attention_bias", "mlp_bias", "add_cross_attention", "is_decoder"], True)


def config_of(family, **options):
    return transformers.AutoConfig.for_model(family, **SMALL | EXPERTS.get(family, {}) | options)


def causal_lm(family, **options):
    return transformers.AutoModelForCausalLM.from_config(config_of(family, **options))


def classes_of(family):
    folder = family.removesuffix("_text")
    module = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    wanted = type(config_of(family))
    classes = [getattr(module, name) for name in module.__all__ if "PreTrainedModel" not in name]
    return [each for each in classes if getattr(each, "config_class", None) is wanted]


class Trainer(transformers.Trainer):
    """Gives every parameter a gradient of its own, whatever the model's head."""

    def compute_loss(self, model, *_, **__):
        return sum((weight * torch.randn_like(weight)).sum() for weight in model.parameters() if weight.requires_grad)


def train(model, run):
    """Return the checkpoint of one step, and the live states by their parameters' names."""
    arguments = transformers.TrainingArguments(
        str(run), max_steps=1, save_steps=1, weight_decay=0.1, use_cpu=True, report_to=[], remove_unused_columns=False
    )
    trainer = Trainer(model=model, args=arguments, train_dataset=[{"input_ids": [1]}])
    trainer.train()
    states = trainer.optimizer.state
    return run / "checkpoint-1", {name: states[weight] for name, weight in model.named_parameters() if weight in states}


def assert_named(ckptfs, checkpoint, states, *options):
    tree = ckptfs.mount(checkpoint, *options)
    named_by = {row["named_by"] for row in tree_checks.under("optim/", tree_checks.index(tree)).values()}
    assert named_by == {"architecture"}, f"{checkpoint}: {(tree / 'problems.txt').read_text()}"
    tree_checks.assert_identical(tree_checks.read_tree(tree, "optim/"), tree_checks.by_path({}, states), checkpoint)


def assert_unnamed(ckptfs, checkpoint, cause):
    tree = ckptfs.mount(checkpoint)
    assert all(folder.name.startswith("#") for folder in (tree / "optim").iterdir())
    assert cause in (tree / "problems.txt").read_text()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_class(ckptfs, tmp_path, family):
    assert classes_of(family)
    for each in classes_of(family):
        assert_named(ckptfs, *train(each(config_of(family)), tmp_path / each.__name__))


@pytest.mark.parametrize("family", FAMILIES)
def test_optional_parts_and_the_other_tie(ckptfs, tmp_path, family):
    model = causal_lm(family, tie_word_embeddings=not config_of(family).tie_word_embeddings, **OPTIONAL_PARTS)
    assert_named(ckptfs, *train(model, tmp_path))


def test_frozen_parameters(ckptfs, tmp_path):
    model = causal_lm("llama", vocab_size=9, num_hidden_layers=11)
    model.model.embed_tokens.requires_grad_(False)
    assert_named(ckptfs, *train(model, tmp_path / "embedding"))
    model.model.layers[0].requires_grad_(False)
    assert_unnamed(ckptfs, train(model, tmp_path / "layer")[0], "frozen")


@pytest.mark.parametrize("family", EXPERTS)
def test_experts_in_both_forms(ckptfs, tmp_path, family):
    def reform(form, source):
        (tmp_path / form).mkdir()
        words = [Path(ckptfs.program).parent / "tests/reform", form, source, tmp_path / "hf/config.json"]
        lines = subprocess.run(words, cwd=tmp_path / form, stdout=subprocess.PIPE, text=True, check=True).stdout
        return {
            name: tree_checks.from_raw((tmp_path / form / name).read_bytes(), torch.float32, json.loads(shape))
            for name, shape in map(str.split, lines.splitlines())
        }

    model = causal_lm(family, intermediate_size=6, moe_intermediate_size=5)
    model.save_pretrained(tmp_path / "hf")
    torch.save(model.state_dict(), tmp_path / "trained.pt")
    saved = safetensors.torch.load_file(tmp_path / "hf/model.safetensors")
    assert saved.keys() != model.state_dict().keys()
    tree_checks.assert_identical(reform("trained", tmp_path / "hf"), model.state_dict())
    tree_checks.assert_identical(reform("saved", tmp_path / "trained.pt"), saved)


def train_lora(model, run, adapter="default", **options):
    """As train() does, but the states have the names under which PEFT saves their weights."""
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, **options), adapter_name=adapter)
    for weight in model.parameters():
        torch.nn.init.normal_(weight)
    checkpoint, states = train(model, run)
    saved = safetensors.torch.load_file(next(checkpoint.rglob("adapter_model.safetensors")))
    names = {tree_checks.raw(weight): name for name, weight in saved.items()}
    return checkpoint, {names[tree_checks.raw(model.get_parameter(name))]: state for name, state in states.items()}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_dora": True}),
        ("qwen2", {"target_modules": ["v_proj", "q_proj", "embed_tokens"], "bias": "all"}),
        ("phi3", {"target_modules": "all-linear", "lora_bias": True, "modules_to_save": ["lm_head", "norm"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "modules_to_save": ["ln_f"], "adapter": "other"}),
    ],
)
def test_lora_with_its_base(ckptfs, tmp_path, family, options):
    # PEFT also saves the frozen embedding that it adapts, so only its shape can rule that out.
    model = causal_lm(family, vocab_size=9)
    model.config.save_pretrained(tmp_path / "base")
    checkpoint, states = train_lora(model, tmp_path / "run", **options)
    assert_unnamed(ckptfs, checkpoint, "--hf-assets")
    assert_named(ckptfs, checkpoint, states, "--hf-assets", tmp_path / "base")


def test_lora_by_its_shapes(ckptfs, tmp_path):
    """XGLM has Llama's names, but its v_proj comes before its q_proj."""
    targets = ["q_proj", "v_proj"]
    llama = causal_lm("llama", num_attention_heads=2, num_hidden_layers=11)
    assert_named(ckptfs, *train_lora(llama, tmp_path / "llama", target_modules=targets))
    xglm = causal_lm("xglm", ffn_dim=8)
    assert_unnamed(ckptfs, train_lora(xglm, tmp_path / "xglm", target_modules=targets)[0], "--hf-assets")
