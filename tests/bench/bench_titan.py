"""The benchmark's input for mapping: a Llama and its AdamW states under torchtitan's names, on several ranks."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

WIDTH, HEADS, GROUPS, HEAD, FFN, LAYERS, VOCABULARY = 2048, 16, 4, 128, 5632, 3, 8192
CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": FFN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": GROUPS,
    "num_hidden_layers": LAYERS,
    "vocab_size": VOCABULARY,
}
RENAMED = {
    "tok_embeddings": ("model.embed_tokens", (VOCABULARY, WIDTH)),
    "norm": ("model.norm", (WIDTH,)),
    "lm_head": ("lm_head", (VOCABULARY, WIDTH)),
}
IN_LAYER = {
    "attention_norm": ("input_layernorm", (WIDTH,)),
    "attention.qkv_linear.wqkv": ("self_attn.qkv", ((HEADS + 2 * GROUPS) * HEAD, WIDTH)),
    "attention.wo": ("self_attn.o_proj", (WIDTH, WIDTH)),
    "ffn_norm": ("post_attention_layernorm", (WIDTH,)),
    "feed_forward.w13": ("mlp.gate_up", (2, FFN, WIDTH)),
    "feed_forward.w2": ("mlp.down_proj", (WIDTH, FFN)),
}


def turned(rows):
    return rows.reshape(-1, HEAD // 2, 2, WIDTH).transpose(1, 2).reshape(-1, WIDTH)


def in_hugging_face(name, tensor):
    if name.endswith("gate_up"):
        return {name.replace("gate_up", f"{part}_proj"): tensor[i] for i, part in enumerate(("gate", "up"))}
    if name.endswith("qkv"):
        q, k, v = tensor.view(GROUPS, -1, HEAD, WIDTH).split([HEADS // GROUPS, 1, 1], dim=1)
        parts = {"q": turned(q), "k": turned(k), "v": v.reshape(-1, WIDTH)}
        return {name.replace("qkv", f"{part}_proj"): rows for part, rows in parts.items()}
    return {name: tensor}


def save(write_truth):
    """In the truth, a path under Hugging Face's names starts with `hf:`."""
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    names = dict(RENAMED)
    for layer in range(LAYERS):
        names |= {
            f"layers.{layer}.{own}": (f"model.layers.{layer}.{hf}", shape) for own, (hf, shape) in IN_LAYER.items()
        }
    weights, states = {}, {}

    def tensors():
        for own, (hf, shape) in names.items():
            for key, path in (
                ("", "model/{}.weight"),
                *((key, f"optim/{{}}.weight/{key}") for key in ("exp_avg", "exp_avg_sq")),
            ):
                whole = torch.rand(shape)
                shard = distribute_tensor(whole, mesh, [Shard(len(shape) // 3)], src_data_rank=None)
                if key:
                    states.setdefault(f"{own}.weight", {})[key] = shard
                else:
                    weights[f"{own}.weight"] = shard
                yield path.format(own), whole
                yield from ((f"hf:{path.format(name)}", part) for name, part in in_hugging_face(hf, whole).items())

    write_truth(tensors())
    groups = [{"lr": 1e-3, "params": list(weights)}]
    dcp.save({"model": weights, "optimizer": {"state": states, "param_groups": groups}}, checkpoint_id="ckpt")
    if dist.get_rank() == 0:
        Path("hf").mkdir()
        Path("hf/config.json").write_text(json.dumps(CONFIG))
