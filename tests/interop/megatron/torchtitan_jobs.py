"""torchtitan's models, optimizers, scheduler and checkpoint manager, on the run of trainer_jobs.py.

All ranks call train(). The layers are those of torchtitan's own builders, with three stand-ins for what needs a GPU.
"""

import contextlib
import dataclasses
import functools
from unittest import mock

import outcomes
import shapes
import titan_fixture
import torch
import torch.distributed as dist
import trainer_jobs
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpointer.dcp import CheckpointManager
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer
from torchtitan.models.common import ComplexRoPE, CosSinRoPE, Embedding, Linear, RMSNorm, Sigmoid
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.deepseek_v3 import flavors as deepseek
from torchtitan.models.llama3 import flavors as llama
from torchtitan.models.qwen3 import flavors as qwen
from trainer_jobs import BATCH, LENGTH, STEPS, WARM_UP


class RowAttention(titan_fixture.CausalAttention):
    """torchtitan packs the rows of a batch into one sequence, and keeps their attention apart."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(titan_fixture.CausalAttention.Config):
        pass

    def forward(self, query, key, value, **_):
        return super().forward(*(each.unflatten(0, (-1, LENGTH)) for each in (query, key, value))).flatten(0, 1)


def _grouped_product(_, *, input_RI, weight_EOI, offsets_E):
    rows = input_RI.tensor_split(offsets_E[:-1].tolist())
    return torch.cat([part @ weight.T for part, weight in zip(rows, weight_EOI, strict=True)])


@contextlib.contextmanager
def _in_float32():
    """The experts would be computed in bfloat16, by a kernel for GPUs."""
    with mock.patch.object(GroupedLinear, "_grouped_mm", _grouped_product):
        with mock.patch.object(torch.Tensor, "bfloat16", lambda tensor: tensor):
            yield


def _deepseek_layers(config, common):
    rope = ComplexRoPE.Config(dim=config.qk_rope_head_dim, max_context_length=LENGTH, theta=shapes.THETA)
    same = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    return deepseek._build_dsv3_layers(
        **common,
        **{name: getattr(config, name) for name in same},
        n_dense_layers=config.first_k_dense_replace,
        mscale=1.0,
        dense_hidden_dim=config.intermediate_size,
        moe_hidden_dim=config.moe_intermediate_size,
        num_experts=config.n_routed_experts,
        num_shared_experts=config.n_shared_experts,
        router_top_k=config.num_experts_per_tok,
        router_score_func=Sigmoid.Config(),
        router_route_scale=config.routed_scaling_factor,
        router_route_norm=True,
        rope=rope,
        attention_config_factory=lambda _: RowAttention.Config(),
        enable_ep=False,
    )


def _family(config):
    """The model's class, and the configs of its layers."""
    common = dict(n_layers=config.num_hidden_layers, dim=config.hidden_size, n_heads=config.num_attention_heads)
    common |= dict(attn_backend="", enable_sp=False)
    if config.model_type == "deepseek_v3":
        return deepseek.DeepSeekV3Model, _deepseek_layers(config, common)
    common["n_kv_heads"] = config.num_key_value_heads
    rope = dict(dim=config.head_dim, max_context_length=LENGTH, theta=shapes.THETA)
    if config.model_type == "llama":
        rope = ComplexRoPE.Config(**rope)
        return llama.Llama3Model, llama._build_llama3_layers(**common, hidden_dim=config.intermediate_size, rope=rope)
    common |= dict(head_dim=config.head_dim, rope=CosSinRoPE.Config(**rope))
    if config.model_type == "qwen3":
        return qwen.Qwen3Model, qwen._build_qwen3_layers(**common, hidden_dim=config.intermediate_size)
    experts = dict(num_experts=config.num_local_experts, top_k=config.num_experts_per_tok, enable_ep=False)
    layers = qwen._build_qwen3_moe_layers(**common, **experts, moe_hidden_dim=config.moe_intermediate_size)
    for layer in layers:
        layer.feed_forward.router.aux_loss = None
    return qwen.Qwen3Model, layers


def _model(name, seed):
    config, init = shapes.config(name), {"weight": nn.init.normal_}
    with contextlib.ExitStack() as stack:
        for flavors in (llama, qwen):
            stack.enter_context(mock.patch.object(flavors, "get_attention_config", lambda _: RowAttention.Config()))
        kind, layers = _family(config)
    width, words = config.hidden_size, config.vocab_size
    model = kind.Config(
        max_context_length=LENGTH,
        dim=width,
        vocab_size=words,
        enable_weight_tying=config.tie_word_embeddings,
        tok_embeddings=Embedding.Config(num_embeddings=words, embedding_dim=width, param_init=init),
        layers=layers,
        norm=RMSNorm.Config(normalized_shape=width, eps=config.rms_norm_eps, param_init=init),
        lm_head=Linear.Config(in_features=width, out_features=words, param_init=init),
    ).build()
    torch.manual_seed(seed)
    with torch.no_grad():
        model.init_states()
        for key, weight in model.state_dict().items():
            weight.normal_(float("norm" in key), config.initializer_range)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.layers.values(), model):
        fully_shard(module, mesh=mesh)
    return model


def _manager(model, job):
    """Like the Trainer and Megatron, the run does not decay its norms, unless its flags say so."""
    adamw = functools.partial(AdamW.Config, lr=0.01, betas=(0.9, 0.999))
    kinds = [adamw(pattern="norm", weight_decay=0.1 if "decay-norms" in job.flags else 0.0), adamw(pattern=".*")]
    optimizers = OptimizersContainer.Config(optimizers=kinds).build(model_parts=[model])
    schedule = LRSchedulersContainer.Config(warmup_steps=WARM_UP)
    folder = job.save_in or (job.resume and job.resume.parent) or "unused"
    return CheckpointManager.Config(folder=str(folder), interval=1, keep_latest_k=0).build(
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedule.build(optimizers=optimizers, training_steps=STEPS),
        ema=None,
        extra_states={"train_state": titan_fixture.TrainState()},
        sd_adapter=None,
    )


def _forward(model, rows):
    return model(rows.flatten(), torch.arange(LENGTH).repeat(len(rows))).unflatten(0, rows.shape)


def _step(model, manager, step):
    rows = torch.stack([row["input_ids"] for row in trainer_jobs.rows()])[step * BATCH :][:BATCH]
    rows = rows.chunk(dist.get_world_size())[dist.get_rank()]
    manager.states["optimizer"].zero_grad()
    loss = nn.functional.cross_entropy(_forward(model, rows)[:, :-1].flatten(0, 1), rows[:, 1:].flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    manager.states["optimizer"].step()
    manager.states["lr_scheduler"].step()
    loss = loss.detach() / dist.get_world_size()
    dist.all_reduce(loss)
    return loss.item()


@_in_float32()
def train(job):
    model = _model(job.model, job.seed)
    manager, losses = _manager(model, job), {}
    if job.resume:
        assert manager.load(), f"torchtitan finds no checkpoint beside {job.resume}"
    progress = manager.states["train_state"].values
    for step in range(progress["step"], job.stop):
        losses[step + 1] = _step(model, manager, step)
        progress["step"] += 1
        progress["ntokens_seen"] += BATCH * LENGTH
    if job.save_in:
        manager.save(job.stop)
    manager.close()
    with torch.no_grad():
        return outcomes.Outcome(losses, {"logits": _forward(model, shapes.PROBE)})
