"""Tensor, expert and pipeline parallelism, judged by the live engine."""

import itertools
import re

import forked_ranks
import pytest
import small_llama
import small_nets
import torch
import torch.distributed as dist
import tree_checks
import zero_jobs
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.utils import groups
from torch import nn
from transformers import Phi3Config, Phi3ForCausalLM
from zero_jobs import BF16, BF16_OPTIMIZER, zero

WIDTH = 6
EXPERTS = 4


def phi3():
    """Its qkv_proj and gate_up_proj are several matrices in one, and each is cut by itself."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": small_llama.VOCABULARY, "pad_token_id": 0, "eos_token_id": 1}
    model = Phi3ForCausalLM(Phi3Config(num_hidden_layers=2, **sizes, **tokens))
    # DeepSpeed refuses the plan that transformers has for this model. Without one it uses its own.
    model.config.base_model_tp_plan = model._tp_plan = Phi3ForCausalLM._tp_plan = None
    return model


def joined(model, name, shard):
    """Have the layer that owns a parameter gather a tensor that is cut like it."""
    layer = model.get_submodule(name.rpartition(".")[0])
    if shard.ndim == 0 or not hasattr(layer, "gather_params"):
        return shard
    stand_ins = [nn.Parameter(shard.clone()) if name.endswith(key) else None for key in (".weight", ".bias")]
    layer.gather_params(stand_ins)
    return next(each for each in stand_ins if each is not None).detach()


def save_autotp(folder, build, config):
    model = build()
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    adamw = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}}
    engine = zero_jobs.start(model, None, config | adamw | {"tensor_parallel": {"autotp_size": 2}})
    if isinstance(model, Phi3ForCausalLM):
        # Its attention splits qkv by this number, which DeepSpeed leaves as it was.
        model.config.num_attention_heads //= 2
    part = (groups.get_data_parallel_rank(), groups.get_data_parallel_world_size())
    batches = [small_nets.batch(step, small_llama.VOCABULARY, part) for step in range(2)]
    zero_jobs.train(engine, batches, lambda tokens: engine(tokens, labels=tokens).loss)
    engine.save_checkpoint(folder)
    shards = zero_jobs.live(engine)
    live = {path: joined(model, path.split("/")[1], shard) for path, shard in shards.items()}
    assert {name: live[f"model/{name}"].shape for name in shapes} == shapes
    assert any(live[path].shape != shard.shape for path, shard in shards.items())
    return live


@pytest.mark.parametrize(
    ("build", "world_size", "config"),
    [
        pytest.param(small_llama.llama, 4, zero(1) | BF16, id="uneven-zero1"),
        pytest.param(small_llama.llama, 4, zero(3) | BF16, id="uneven-zero3"),
        pytest.param(phi3, 2, zero(2) | BF16, id="fused-zero2"),
        pytest.param(phi3, 4, zero(1) | BF16_OPTIMIZER, id="fused-bf16-optimizer"),
    ],
)
def test_autotp(ckptfs, tmp_path, build, world_size, config):
    live = forked_ranks.launch(world_size, save_autotp, tmp_path, build, config)[0]
    tree_checks.assert_identical(tree_checks.read_tree(ckptfs.mount(tmp_path)), live)


class Mixture(nn.Module):
    def __init__(self, expert_parallel):
        super().__init__()
        torch.manual_seed(0)
        self.entry = nn.Linear(WIDTH, WIDTH)
        expert = nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, WIDTH))
        self.layers = nn.ModuleList(MoE(WIDTH, expert, EXPERTS, expert_parallel, use_rts=False) for _ in range(2))

    def forward(self, x):
        x = self.entry(x)
        for layer in self.layers:
            x = x + layer(x)[0]
        return x.float().square().mean()


def start_moe(expert_parallel, config, seed=1):
    zero_jobs.join()
    model = Mixture(expert_parallel)
    # Experts start as copies of one another, which would hide a mix-up.
    torch.manual_seed(seed + dist.get_rank())
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.5)
    parts = split_params_into_different_moe_groups_for_optimizer({"params": list(model.parameters()), "name": "dense"})
    return zero_jobs.start(model, torch.optim.AdamW(parts, lr=0.01), config)


def train_moe(engine, steps):
    def loss(step):
        torch.manual_seed(100 * step + dist.get_rank())
        return engine(torch.randn(2, 16, WIDTH).bfloat16())

    zero_jobs.train(engine, steps, loss)


def save_moe(folder, expert_parallel, config):
    engine = start_moe(expert_parallel, config)
    train_moe(engine, range(2))
    engine.save_checkpoint(folder)
    first = groups._get_expert_parallel_rank(f"ep_size_{expert_parallel}") * (EXPERTS // expert_parallel)

    def global_name(path):
        return re.sub(r"(?<=deepspeed_experts\.)\d+", lambda number: str(first + int(number[0])), path)

    return zero_jobs.merged({global_name(path): tensor for path, tensor in zero_jobs.live(engine).items()})


@pytest.mark.parametrize(
    ("expert_parallel", "config"),
    [
        pytest.param(2, zero(2) | BF16, id="ep2-zero2"),
        pytest.param(4, zero(1) | BF16, id="ep4-zero1"),
        pytest.param(2, zero(2) | BF16 | {"use_data_before_expert_parallelism": True}, id="ep2-data-first"),
    ],
)
def test_moe(ckptfs, tmp_path, expert_parallel, config):
    live = forked_ranks.launch(4, save_moe, tmp_path, expert_parallel, config)[0]
    tree_checks.assert_identical(tree_checks.read_tree(ckptfs.mount(tmp_path)), live)


def go_on_with_moe(expert_parallel, config, save_to=None, load_from=None):
    if load_from:
        engine = start_moe(expert_parallel, config | zero_jobs.UNIVERSAL, seed=50)
        engine.load_checkpoint(str(load_from))
    else:
        engine = start_moe(expert_parallel, config)
        train_moe(engine, range(2))
        engine.save_checkpoint(save_to)
    train_moe(engine, range(2, 4))
    return zero_jobs.live(engine)


@pytest.mark.parametrize(("world_size", "expert_parallel"), [(2, 1), (4, 2), (4, 4)])
def test_each_rank_resumes_with_its_own_experts(ckptfs, tmp_path, world_size, expert_parallel):
    job = (world_size, go_on_with_moe, expert_parallel, zero(2) | BF16)
    unbroken = forked_ranks.launch(*job, tmp_path)
    resumed = forked_ranks.launch(*job, None, ckptfs.mount(tmp_path) / "export" / "universal")
    for rank in range(world_size):
        tree_checks.assert_identical(resumed[rank], unbroken[rank], f"rank {rank}")


@pytest.mark.parametrize(("saved", "wanted"), [(1, 2), (2, 1)])
def test_another_ep_size_fails_until_the_group_is_renamed(ckptfs, tmp_path, saved, wanted):
    live = forked_ranks.launch(2, save_moe, tmp_path, saved, zero(2) | BF16)[0]
    tree = ckptfs.mount(tmp_path, "--allow-overwrite")
    job = (2, resave_moe, tree / "export" / "universal", wanted, tmp_path.with_name(f"{tmp_path.name}-again"))
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="AssertionError|deepspeed_experts"):
        forked_ranks.launch(*job)
    groups_file = tree / "param_groups.json"
    groups_file.write_text(groups_file.read_text().replace(f"ep_size_{saved}", f"ep_size_{wanted}"))
    forked_ranks.launch(*job)
    again = tree_checks.read_tree(ckptfs.mount(job[-1]), ("optim/",))
    tree_checks.assert_identical(again, {path: each for path, each in live.items() if path.startswith("optim/")})


def resave_moe(source, expert_parallel, folder):
    engine = start_moe(expert_parallel, zero(2) | BF16 | zero_jobs.UNIVERSAL, seed=50)
    engine.load_checkpoint(str(source))
    engine.save_checkpoint(folder)


def save_pipeline(folder, stages, config):
    zero_jobs.join()
    tied = TiedLayerSpec("ends", nn.Linear, WIDTH, WIDTH, bias=False)
    # More than ten layers, so that their files' numbers have two digits.
    layers = [tied, torch.tanh, *(LayerSpec(small_nets.Block, WIDTH, 5 + i) for i in range(9)), tied]
    model = PipelineModule(layers, stages, loss_fn=nn.MSELoss(), partition_method="uniform", seed_layers=True)
    engine = zero_jobs.start(model, small_nets.adamw(model), config | {"gradient_accumulation_steps": 2})
    torch.manual_seed(dist.get_rank())
    batches = (torch.randn(2, 1, WIDTH).bfloat16().unbind() for _ in itertools.count())
    for _ in range(2):
        engine.train_batch(batches)
    engine.save_checkpoint(folder)
    weights = {
        f"{model._local_start + i}.{key}": tensor
        for i, layer in enumerate(model.forward_funcs)
        if isinstance(layer, nn.Module)
        for key, tensor in layer.state_dict().items()
    }
    return zero_jobs.merged(tree_checks.by_path(weights, zero_jobs.states(engine)))


@pytest.mark.parametrize(
    ("stages", "config"),
    [
        pytest.param(2, zero(1) | BF16_OPTIMIZER, id="2x2-bf16-optimizer"),
        pytest.param(4, zero(1) | BF16, id="4x1-zero1"),
    ],
)
def test_pipeline(ckptfs, tmp_path, stages, config):
    live = forked_ranks.launch(4, save_pipeline, tmp_path, stages, config)[0]
    tree_checks.assert_identical(tree_checks.read_tree(ckptfs.mount(tmp_path)), live)
