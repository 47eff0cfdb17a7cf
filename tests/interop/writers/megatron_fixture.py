"""Write the Megatron-Core case: a tensor-parallel bfloat16 GPT and its optimizer, in the torch_dist format.

usage: python megatron_fixture.py OUTDIR        in the environment `megatron`
"""

import contextlib
import os
from unittest import mock

import cases
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel.random import initialize_rng_tracker
from megatron.core.transformer import TransformerConfig
from torch.overrides import TorchFunctionMode

WORLD_SIZE = 2
STEPS = 3
VOCABULARY, TOKENS, BATCH = 14, 5, 3


class CudaMeansCpu(TorchFunctionMode):
    """Makes on the CPU the tensors that are asked for on "cuda", and gives them CUDA's type names."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        if function is torch.Tensor.cuda:
            return args[0]
        result = function(*args, **kwargs)
        if function is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result


@contextlib.contextmanager
def megatron_on_cpu():
    """Tensor parallelism over the default process group. Megatron names CUDA throughout; the CPU stands in for it."""
    with CudaMeansCpu(), mock.patch.multiple(torch.cuda, current_device=lambda: "cpu", synchronize=lambda: None):
        parallel_state.initialize_model_parallel(tensor_model_parallel_size=dist.get_world_size())
        initialize_rng_tracker(inference_rng_tracker=True)  # Keeps no CUDA generators; without dropout none is needed.
        yield
        parallel_state.destroy_model_parallel()


def build():
    """The model, in Megatron's data-parallel wrapper, and its optimizer. Call it inside megatron_on_cpu()."""
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=6,
        ffn_hidden_size=10,
        num_attention_heads=2,
        normalization="RMSNorm",
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=0.3,
        tensor_model_parallel_size=dist.get_world_size(),
        use_cpu_initialization=True,
        bf16=True,
        params_dtype=torch.bfloat16,
    )
    layer = get_gpt_layer_local_spec(normalization="RMSNorm")
    gpt = GPTModel(config, layer, vocab_size=VOCABULARY, max_sequence_length=TOKENS).bfloat16()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), gpt)
    options = OptimizerConfig(optimizer="adam", lr=0.01, bf16=True, params_dtype=torch.bfloat16, clip_grad=0.0)
    return model, get_megatron_optimizer(options, [model])


def train(model, optimizer, steps):
    """Take the steps numbered in `steps`; a batch depends only on the step."""
    positions = torch.arange(TOKENS).expand(BATCH, TOKENS)
    future = torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool).triu(1)
    for step in steps:
        tokens = torch.randint(VOCABULARY, (BATCH, TOKENS + 1), generator=torch.Generator().manual_seed(step))
        model.zero_grad_buffer()
        optimizer.zero_grad()
        model(tokens[:, :-1], positions, future, labels=tokens[:, 1:]).mean().backward()
        model.finish_grad_sync()
        updated, _, _ = optimizer.step()
        assert updated


def sharded_state_dict(model, optimizer, is_loading=False):
    weights = model.module.sharded_state_dict()
    return {"model": weights, "optimizer": optimizer.sharded_state_dict(weights, is_loading=is_loading)}


def live_tensors(model, optimizer):
    """{path in the tree: whole tensor}, on every rank. Megatron gives each parameter's saved key and offsets."""
    places = model.module.sharded_state_dict()
    boxes = {}
    for name, parameter in model.module.named_parameters():
        place = places[name]
        moments = optimizer.optimizer.state[parameter.main_param]
        pieces = {
            f"model/{place.key}": parameter,
            f"optim/{place.key}/fp32": parameter.main_param,
            f"optim/{place.key}/exp_avg": moments["exp_avg"],
            f"optim/{place.key}/exp_avg_sq": moments["exp_avg_sq"],
        }
        for path, piece in pieces.items():
            stacked = piece.reshape((1,) * place.prepend_axis_num + piece.shape)
            boxes.setdefault(path, []).append((place.global_shape, place.global_offset, stacked))
        boxes[f"optim/{place.key}/step"] = [((), (), moments["step"].long())]
    return cases.assemble(boxes)


def write_case():
    with megatron_on_cpu():
        model, optimizer = build()
        train(model, optimizer, range(STEPS))
        tensors = live_tensors(model, optimizer)
        dist_checkpointing.save({**sharded_state_dict(model, optimizer), "iteration": STEPS}, "ckpt")
    if dist.get_rank() == 0:
        cases.write_expected(tensors)


def main():
    with cases.new_case(cases.output_folder() / "megatron-torch-dist"):
        os.mkdir("ckpt")
        cases.run_ranks(WORLD_SIZE, write_case)
        cases.write_about(
            ["megatron-core", "torch"],
            f"""Megatron-Core's GPTModel (two layers, bfloat16) and its mixed-precision Adam (not the distributed
            optimizer), saved by dist_checkpointing.save as torch_dist after {STEPS} steps; gloo, tensor parallel over
            {WORLD_SIZE} ranks. Layers are stacked on a leading axis. `optimizer.state.S.F` is optim/F/S, and
            `fp32_param` is `fp32`. The one step count, which is in common.pt, is each parameter's `step`.""",
            """STAND-IN: Megatron needs CUDA, so the script redirects its "cuda" tensors to the CPU. Transformer Engine
            and Apex are absent: the layers are Megatron's local ones, and the inner optimizer is torch's.""",
        )


if __name__ == "__main__":
    main()
