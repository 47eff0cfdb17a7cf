"""Means against float64 arithmetic in torch, and LoRA against PEFT's merge_and_unload."""

import copy

import peft
import pytest
import safetensors.torch
import small_llama
import torch
import torch.distributed.checkpoint as dcp
import transformers
from merge_checks import assert_merged_alike, mean_in_float64, shaken, trained_adapter
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following .*_pattern keys")


def assert_nearest(found, exact):
    """No neighbour of a value is nearer to the exact one. A cast in torch would go through float32, and round twice."""
    assert found.keys() == exact.keys()
    for name, value in found.items():
        for direction in (-torch.inf, torch.inf):
            neighbour = value.nextafter(torch.full_like(value, direction))
            assert ((value.double() - exact[name]).abs() <= (neighbour.double() - exact[name]).abs()).all(), name


@pytest.mark.parametrize("last", range(3))
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_mean_across_formats(ckptfs, tmp_path, dtype, last):
    """One format saves one name of the tie, one marks the second, and one saves it again without a mark."""
    models = [shaken(small_llama.llama(tie_word_embeddings=True), seed) for seed in range(3)]
    models[1].bfloat16()
    paths = [tmp_path / "hf", tmp_path / "model.pt", tmp_path / "dcp"]
    models[0].save_pretrained(paths[0])
    torch.save(models[1].state_dict(), paths[1])
    dcp.save({"model": models[2].state_dict()}, checkpoint_id=paths[2])
    order, out = [(last + 1 + i) % 3 for i in range(3)], tmp_path / "out"
    options = ["--weights", "1,2,4", "--dtype", dtype, "--hf-assets", paths[0]]
    ckptfs.run("merge", *(paths[i] for i in order), "-o", out, *options)
    merged = small_llama.from_pretrained(out)
    assert merged.dtype == getattr(torch, dtype)
    assert merged.lm_head.weight is merged.model.embed_tokens.weight
    assert_nearest(merged.state_dict(), mean_in_float64([models[i] for i in order], [1, 2, 4]))


def test_complex_weights_are_averaged(ckptfs, tmp_path):
    values = [torch.randn(5, 300, dtype=torch.complex64) for _ in range(2)]
    for number, value in enumerate(values):
        torch.save({"model": {"poles": value}}, tmp_path / f"step-{number}.pt")
    ckptfs.run("merge", tmp_path, "--last", 2, "--path", "model/poles.pt", "-o", tmp_path / "out")
    assert torch.equal(torch.load(tmp_path / "out"), (values[0] + values[1]) / 2)


def llama(**options):
    return lambda: small_llama.llama(**options)


def gpt2(**options):
    config = transformers.GPT2Config(
        vocab_size=small_llama.VOCABULARY, n_embd=24, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, **options
    )
    return lambda: transformers.GPT2LMHeadModel(config)


TIED, BIASED = llama(tie_word_embeddings=True), llama(attention_bias=True)
PATTERNS = {
    "rank_pattern": {"layers.1.self_attn.q_proj": 5, "(k|v)_proj": 2, "proj": 9},
    "alpha_pattern": {"^model.layers.0.mlp.up_proj": 1, "up_proj": 40, "^q_proj": 99},
}
BOTH_ENDS = ["embed_tokens", "lm_head"]
# The base model, and the adapter's options. q_proj, o_proj and attn.c_proj are square.
ADAPTERS = {
    "plain": (llama(), {}),
    "rslora": (llama(), {"use_rslora": True}),
    "patterns": (llama(), {"target_modules": "all-linear", **PATTERNS}),
    "bfloat16": (lambda: small_llama.llama().bfloat16(), {"modules_to_save": ["norm"]}),
    "float16": (lambda: small_llama.llama().half(), {"target_modules": "all-linear"}),
    "embeddings": (llama(), {"target_modules": BOTH_ENDS}),
    "tied-embedding": (TIED, {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied-head": (TIED, {"target_modules": ["lm_head"]}),
    "tied-both": (TIED, {"target_modules": BOTH_ENDS}),
    "saved-head": (TIED, {"modules_to_save": ["lm_head"]}),
    "saved-embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "saved-both": (TIED, {"modules_to_save": BOTH_ENDS}),
    "saved-ensured": (TIED, {"modules_to_save": BOTH_ENDS, "ensure_weight_tying": True}),
    "biases": (BIASED, {"bias": "all"}),
    "lora-bias": (BIASED, {"lora_bias": True}),
    "conv1d": (gpt2(), {"target_modules": ["attn.c_proj"]}),
    "conv1d-and-linear": (gpt2(tie_word_embeddings=False), {"target_modules": ["c_attn", "c_proj", "lm_head"]}),
}


@pytest.mark.parametrize("case", ADAPTERS)
def test_lora(ckptfs, tmp_path, case):
    make, options = ADAPTERS[case]
    shaken(make(), 0).save_pretrained(tmp_path / "base")
    base = small_llama.from_pretrained(tmp_path / "base")
    trained_adapter(copy.deepcopy(base), tmp_path / "adapter", **options)
    ckptfs.run("merge", tmp_path / "base", "--lora", tmp_path / "adapter", "-o", tmp_path / "out")
    wanted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
    merged = small_llama.from_pretrained(tmp_path / "out")
    assert merged.config.tie_word_embeddings == wanted.config.tie_word_embeddings
    assert_merged_alike(merged.state_dict(), wanted.state_dict(), base)


def test_an_adapter_that_a_tie_shares_is_added_once(ckptfs, tmp_path):
    """merge_and_unload adds it for each name, and so does not give the model that was trained."""
    TIED().save_pretrained(tmp_path / "base")
    adapted = trained_adapter(TIED(), tmp_path / "adapter", target_modules=BOTH_ENDS, ensure_weight_tying=True)
    ckptfs.run("merge", tmp_path / "base", "--lora", tmp_path / "adapter", "-o", tmp_path / "out")
    merged = small_llama.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(small_llama.logits(merged), small_llama.logits(adapted))


@pytest.mark.parametrize("options", [{}, {"modules_to_save": BOTH_ENDS}, {"target_modules": ["embed_tokens"]}], ids=str)
def test_lora_with_more_tokens(ckptfs, tmp_path, options):
    TIED().save_pretrained(tmp_path / "base")
    base = small_llama.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(small_llama.VOCABULARY + 3)
    wanted = trained_adapter(base, tmp_path / "adapter", **options).merge_and_unload()
    ckptfs.run("merge", tmp_path / "base", "--lora", tmp_path / "adapter", "-o", tmp_path / "out")
    assert_merged_alike(small_llama.from_pretrained(tmp_path / "out").state_dict(), wanted.state_dict(), base)


def test_lora_with_a_new_head_on_a_bare_body(ckptfs, tmp_path):
    """The base's names lack the prefix `model.`, and it has no `score`."""
    small_llama.llama().model.save_pretrained(tmp_path / "base")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    base = load(tmp_path / "base", num_labels=3)
    wanted = trained_adapter(base, tmp_path / "adapter", task_type="SEQ_CLS").merge_and_unload()
    done = ckptfs.run("merge", tmp_path / "base", "--lora", tmp_path / "adapter", "-o", tmp_path / "out")
    assert "num_labels" in done.stderr
    assert_merged_alike(load(tmp_path / "out", num_labels=3).state_dict(), wanted.state_dict(), base)


def test_lora_of_a_bare_body(ckptfs, tmp_path):
    base = small_llama.llama()
    base.save_pretrained(tmp_path / "base")
    trained_adapter(base.model, tmp_path / "adapter").merge_and_unload()
    ckptfs.run("merge", tmp_path / "base", "--lora", tmp_path / "adapter", "-o", tmp_path / "out")
    assert_merged_alike(small_llama.from_pretrained(tmp_path / "out").state_dict(), base.state_dict(), base)


def test_lora_on_convolutions(ckptfs, tmp_path):
    layers = {"line": nn.Conv1d(3, 4, 5), "plane": nn.Conv2d(4, 4, (3, 2)), "point": nn.Conv2d(4, 6, 1)}
    base = nn.ModuleDict(layers)
    torch.save(base.state_dict(), tmp_path / "base.pt")
    wanted = trained_adapter(base, tmp_path / "adapter", target_modules=list(layers)).merge_and_unload()
    ckptfs.run("merge", tmp_path / "base.pt", "--lora", tmp_path / "adapter", "-o", tmp_path / "out")
    merged = safetensors.torch.load_file(tmp_path / "out" / "model.safetensors")
    assert_merged_alike(merged, wanted.state_dict(), layers["line"].weight)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (peft.LoraConfig(use_dora=True), "DoRA"),
        (peft.LoraConfig(init_lora_weights="pissa"), "pissa"),
        (peft.LoraConfig(trainable_token_indices=[1]), "trainable tokens"),
        (peft.IA3Config(), "IA3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_adapters_are_refused_by_name(ckptfs, tmp_path, config, name):
    small_llama.llama().save_pretrained(tmp_path / "base")
    peft.get_peft_model(small_llama.llama(), config).save_pretrained(tmp_path / "adapter")
    done = ckptfs.run("merge", tmp_path / "base", "--lora", tmp_path / "adapter", "-o", tmp_path / "out", status=2)
    assert name in done.stderr
