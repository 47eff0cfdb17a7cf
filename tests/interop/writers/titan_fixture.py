"""Write the torchtitan case: its Llama 3, optimizer container and checkpoint manager, over FSDP2.

usage: python titan_fixture.py OUTDIR        in the environment `titan`
"""

import dataclasses
import functools
import os

import cases
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torchtitan.components.checkpointer.dcp import CheckpointManager
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer
from torchtitan.models.common import ComplexRoPE, Embedding, Linear, RMSNorm
from torchtitan.models.common.attention import InnerAttention
from torchtitan.models.common.config_utils import make_ffn_config, make_gqa_config
from torchtitan.models.llama3.model import Llama3Model, Llama3TransformerBlock

WORLD_SIZE = 2
STEPS = 3
VOCABULARY, WIDTH, HEADS, HIDDEN, TOKENS = 11, 12, 3, 7, 8


class CausalAttention(InnerAttention):
    """Stands in for torchtitan's attention kernels, which are written for GPUs. Like them, it has no parameters."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, query, key, value, **_):
        heads_first = (tensor.transpose(-3, -2) for tensor in (query, key, value))
        mixed = nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        return mixed.transpose(-3, -2)


class TrainState:
    """What torchtitan's training engine saves of itself."""

    def __init__(self):
        self.values = {"step": 0, "ntokens_seen": 0}

    def state_dict(self):
        return dict(self.values)

    def load_state_dict(self, state_dict):
        self.values = dict(state_dict)


def model_config():
    normal = {"weight": functools.partial(nn.init.normal_, std=0.3)}
    norm = RMSNorm.Config(normalized_shape=WIDTH, param_init={"weight": nn.init.ones_})
    block = Llama3TransformerBlock.Config(
        attention_norm=norm,
        ffn_norm=norm,
        attention=make_gqa_config(
            dim=WIDTH,
            n_heads=HEADS,
            n_kv_heads=1,
            wqkv_param_init=normal,
            wo_param_init=normal,
            inner_attention=CausalAttention.Config(),
            rope=ComplexRoPE.Config(dim=WIDTH // HEADS, max_context_length=TOKENS),
            enable_sp=False,
        ),
        feed_forward=make_ffn_config(
            dim=WIDTH, hidden_dim=HIDDEN, w13_param_init=normal, w2_param_init=normal, enable_sp=False
        ),
    )
    return Llama3Model.Config(
        max_context_length=TOKENS,
        dim=WIDTH,
        vocab_size=VOCABULARY,
        tok_embeddings=Embedding.Config(num_embeddings=VOCABULARY, embedding_dim=WIDTH, param_init=normal),
        layers=[block],
        norm=norm,
        lm_head=Linear.Config(in_features=WIDTH, out_features=VOCABULARY, param_init=normal),
    )


def build(folder, seed=0, lr=0.01):
    """The sharded model and a checkpoint manager for `folder`, whose `states` hold the rest of the trainer."""
    torch.manual_seed(seed)
    model = model_config().build()
    with torch.no_grad():
        model.init_states()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.layers.values(), model):
        fully_shard(module, mesh=mesh)
    optimizers = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=lr)]).build(model_parts=[model])
    manager = CheckpointManager.Config(folder=folder, interval=1, keep_latest_k=0).build(
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=LRSchedulersContainer.Config(warmup_steps=2).build(optimizers=optimizers, training_steps=10),
        ema=None,
        extra_states={"train_state": TrainState()},
        sd_adapter=None,
    )
    return model, manager


def train(model, manager, steps):
    """Take the steps numbered in `steps`; a batch depends only on the step and the rank."""
    optimizers, progress = manager.states["optimizer"], manager.states["train_state"].values
    for step in steps:
        generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
        tokens = torch.randint(VOCABULARY, (TOKENS + 1,), generator=generator)
        optimizers.zero_grad()
        nn.functional.cross_entropy(model(tokens[:-1], torch.arange(TOKENS)), tokens[1:]).backward()
        optimizers.step()
        manager.states["lr_scheduler"].step()
        progress["step"] += 1
        progress["ntokens_seen"] += TOKENS


def live_tensors(model, manager):
    """{path in the tree: whole tensor}, on every rank."""
    (optimizer,) = manager.states["optimizer"].optimizers
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        tensors |= {f"optim/{name}/{key}": tensor for key, tensor in optimizer.state[parameter].items()}
    return {path: t.full_tensor() if isinstance(t, DTensor) else t.clone() for path, t in tensors.items()}


def write_case():
    model, manager = build("run")
    train(model, manager, range(STEPS))
    tensors = live_tensors(model, manager)
    manager.save(STEPS)
    manager.close()
    if dist.get_rank() == 0:
        cases.write_expected(tensors)


def main():
    with cases.new_case(cases.output_folder() / "titan-real"):
        cases.run_ranks(WORLD_SIZE, write_case)
        os.rename(f"run/step-{STEPS}", "ckpt")
        os.rmdir("run")
        cases.write_about(
            ["torchtitan", "torch"],
            f"""ckpt/ is the folder step-{STEPS} that torchtitan's CheckpointManager wrote, from its Llama3Model (one
            layer), OptimizersContainer (AdamW) and LRSchedulersContainer; gloo, world size {WORLD_SIZE}. Model keys are
            at the top level; the optimizer's are flat, with a copy of the group's options for each parameter.""",
            """STAND-INS: torchtitan's trainer and attention kernels expect a GPU. The script has its own training loop
            and `train_state` (with the trainer's keys), calls fully_shard itself, and computes attention with
            scaled_dot_product_attention. There is no data loader state.""",
        )


if __name__ == "__main__":
    main()
