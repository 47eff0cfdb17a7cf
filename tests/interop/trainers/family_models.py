"""Models whose saved names differ from their trained ones: a LoRA adapter, and a mixture of experts."""

import peft
import small_llama
import torch
import transformers

SIZES = {"hidden_size": 12, "intermediate_size": 6, "num_attention_heads": 2, "num_key_value_heads": 1}


def base():
    return small_llama.llama(initializer_range=0.2)


def lora(seed):
    model = base()
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "k_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def lora_with_head(seed):
    torch.manual_seed(seed)
    options = {"target_modules": ["q_proj", "v_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}
    return peft.get_peft_model(base(), peft.LoraConfig(r=3, lora_alpha=5, use_rslora=True, **options))


def mixtral(seed):
    torch.manual_seed(seed)
    config = transformers.MixtralConfig(
        vocab_size=small_llama.VOCABULARY, num_hidden_layers=1, num_local_experts=3, initializer_range=0.2, **SIZES
    )
    config._experts_implementation = "eager"
    return transformers.MixtralForCausalLM(config)
