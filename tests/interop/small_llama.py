"""A real architecture at a toy size, and the check that transformers loads it from a folder."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

VOCABULARY = 37
PROMPT = torch.arange(10).reshape(2, 5)


def llama(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 34, "num_attention_heads": 6, "num_key_value_heads": 3}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes | options))


def from_pretrained(folder, **options):
    """The model, which must have taken every weight from the folder and left none there."""
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits(model):
    model.eval()
    return model(PROMPT).logits
