"""Megatron-LM's own argument parser, train_step, save_checkpoint and load_checkpoint. All ranks call train()."""

import contextlib
import functools
import io
import os
import shlex
import sys
from unittest import mock

import megatron_on_cpu  # isort: skip
import outcomes
import shapes
import torch
import torch.distributed as dist
import trainer_jobs
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.rerun_state_machine import destroy_rerun_state_machine
from megatron.core.tensor_parallel.random import initialize_rng_tracker
from megatron.core.utils import get_model_config
from megatron.training import arguments, checkpointing, global_vars, initialize, training
from trainer_jobs import BATCH, LENGTH, STEPS, WARM_UP

# The run of trainer_jobs.py.
RECIPE = f"""--train-iters {STEPS} --lr-warmup-iters {WARM_UP} --lr 0.01 --min-lr 0 --lr-decay-style linear
    --weight-decay 0.1 --global-batch-size {BATCH} --hidden-dropout 0 --attention-dropout 0"""
# What no checkpoint tells, and what takes the place of the kernels for GPUs.
OF_EVERY_JOB = f"""--micro-batch-size 3 --seq-length {LENGTH} --tokenizer-type NullTokenizer --init-method-std 0.2
    --eval-iters 0 --eval-interval 100 --save-interval 100 --no-one-logger --rerun-mode disabled
    --moe-token-dispatcher-type alltoall --moe-router-load-balancing-type none
    --transformer-impl local --use-cpu-initialization --distributed-backend gloo --no-gradient-accumulation-fusion
    --no-masked-softmax-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion --no-rope-fusion
    --no-persist-layer-norm"""


def _deepseek_flags(config):
    return f""" --multi-latent-attention --qk-layernorm --rope-type rope --q-lora-rank {config.q_lora_rank}
        --kv-lora-rank {config.kv_lora_rank} --qk-head-dim {config.qk_nope_head_dim} --v-head-dim {config.v_head_dim}
        --qk-pos-emb-head-dim {config.qk_rope_head_dim} --moe-layer-freq [0,1] --moe-router-score-function sigmoid
        --moe-shared-expert-intermediate-size {config.n_shared_experts * config.moe_intermediate_size}
        --moe-router-topk-scaling-factor {config.routed_scaling_factor} --moe-router-enable-expert-bias
        --moe-router-bias-update-rate 0.05"""


def _model_flags(config):
    flags = f"""--num-layers {config.num_hidden_layers} --hidden-size {config.hidden_size} --swiglu
        --ffn-hidden-size {config.intermediate_size} --num-attention-heads {config.num_attention_heads}
        --vocab-size {config.vocab_size} --make-vocab-size-divisible-by 4 --max-position-embeddings {LENGTH}
        --normalization RMSNorm --norm-epsilon {config.rms_norm_eps} --disable-bias-linear
        --position-embedding-type rope --rotary-base {shapes.THETA:.0f}"""
    if config.model_type == "deepseek_v3":
        flags += _deepseek_flags(config)
    else:
        flags += f" --group-query-attention --num-query-groups {config.num_key_value_heads}"
        flags += f" --kv-channels {config.head_dim}"
    flags += "" if config.tie_word_embeddings else " --untie-embeddings-and-output-weights"
    flags += " --add-qkv-bias" if config.model_type == "qwen2" else ""
    flags += " --qk-layernorm" if config.model_type.startswith("qwen3") else ""
    flags += f" --window-size {config.sliding_window - 1},0" if config.model_type == "mistral" else ""
    if hasattr(config, "num_experts_per_tok"):
        flags += f""" --num-experts {config.num_local_experts} --moe-router-topk {config.num_experts_per_tok}
            --moe-ffn-hidden-size {getattr(config, "moe_intermediate_size", config.intermediate_size)}"""
    return flags


def _provide_model(pre_process=True, post_process=True, vp_stage=None, config=None, pg_collection=None):
    args = global_vars.get_args()
    config = config or arguments.core_transformer_config_from_args(args)
    layers = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, args.normalization, vp_stage=vp_stage)
    return GPTModel(
        config,
        layers,
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        vp_stage=vp_stage,
        pg_collection=pg_collection,
    )


@functools.cache
def _group_of(ranks):
    return dist.distributed_c10d.new_group(ranks and list(ranks))


def _shared_group(ranks=None, **_):
    """Each job asks for dozens of groups, whose threads would never end. Those with the same ranks can be one."""
    return _group_of(ranks and tuple(ranks))


@contextlib.contextmanager
def _started(job):
    """Gives Megatron's `args`, and undoes what it leaves in its process."""
    run = "" if job.is_bare else f"{RECIPE} {_model_flags(shapes.config(job.model))}"
    words = shlex.split(f"{run} {OF_EVERY_JOB} --seed {job.seed + 1} {job.flags}")
    words += ["--save", str(job.save_in)] if job.save_in else []
    words += ["--load", str(job.resume), "--exit-on-missing-checkpoint"] if job.resume else []
    with contextlib.ExitStack() as stack:
        stack.enter_context(megatron_on_cpu.cuda_on_cpu())
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(mock.patch.object(sys, "argv", ["pretrain_gpt.py", *words]))
        stack.enter_context(mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="1"))
        stack.enter_context(mock.patch.multiple(dist, new_group=_shared_group, destroy_process_group=mock.Mock()))
        stack.callback(global_vars.unset_global_variables)
        stack.callback(destroy_rerun_state_machine)
        stack.callback(parallel_state.destroy_model_parallel)
        args = arguments.parse_and_validate_args()
        with mock.patch.object(torch.cuda, "device_count", lambda: 1):
            initialize._initialize_distributed(None, None, None)
        initialize.initialize_rerun_state_machine(mode=initialize.RerunMode.DISABLED)
        initialize._set_random_seed(args.seed)
        initialize_rng_tracker(inference_rng_tracker=True, force_reset=True)
        yield args


def _forward(tokens, model):
    """The logits on the last stage, and the hidden states on the others. The attention makes its own causal mask."""
    return model(tokens, torch.arange(LENGTH).expand_as(tokens), None, runtime_gather_output=True)


def _loss(tokens, logits):
    """The padding is kept out of the softmax, so that the model is the one that transformers has."""
    logits = logits[:, :-1, : shapes.SIZES["vocab_size"]].float()
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    return loss, {"loss": torch.stack([loss.detach().clone(), torch.tensor(1.0)])}


def _training_step(batches, model):
    tokens = next(batches)
    return _forward(tokens, model), functools.partial(_loss, tokens)


def _micro_batches(args):
    """Like Megatron's sampler, it goes by `consumed_train_samples`."""
    rows = torch.stack([row["input_ids"] for row in trainer_jobs.rows()])[args.consumed_train_samples :][:BATCH]
    own = rows.chunk(args.data_parallel_size)[parallel_state.get_data_parallel_rank()]
    return iter(own.split(args.micro_batch_size))


def _from_last_rank(value):
    values = [value]
    dist.broadcast_object_list(values, dist.get_world_size() - 1)
    return values[0]


@torch.no_grad()
def _logits(chunks):
    def step(_, model):
        return _forward(shapes.PROBE, model), lambda logits, non_loss_data: logits

    count = parallel_state.get_pipeline_model_parallel_world_size()
    outputs = get_forward_backward_func()(
        forward_step_func=step,
        data_iterator=[None] * len(chunks) if len(chunks) > 1 else None,
        model=chunks,
        num_microbatches=count,
        seq_length=LENGTH,
        micro_batch_size=1,
        forward_only=True,
        collect_non_loss_data=True,
    )
    return _from_last_rank(outputs[0][..., : shapes.SIZES["vocab_size"]].float() if outputs else None)


def train(job):
    with _started(job) as args, mock.patch.object(checkpointing, "_CHECKPOINT_VERSION", None):
        args.model_type = ModelType.encoder_or_decoder
        chunks, optimizer, scheduler = training.setup_model_and_optimizer(args.model_type, _provide_model)
        config, losses = get_model_config(chunks[0]), {}
        config.finalize_model_grads_func, config.grad_scale_func = finalize_model_grads, optimizer.scale_loss
        for step in range(args.iteration, job.stop):
            args.curr_iteration = step
            batches = [_micro_batches(args) for _ in chunks] if len(chunks) > 1 else _micro_batches(args)
            reported, *_ = training.train_step(
                _training_step, batches, chunks, optimizer, scheduler, config, get_forward_backward_func(), step
            )
            args.consumed_train_samples += args.global_batch_size
            losses[step + 1] = float(_from_last_rank(reported.get("loss")))
        if job.save_in:
            checkpointing.save_checkpoint(job.stop, chunks, optimizer, scheduler, 0)
            dist.barrier()
        return outcomes.Outcome(losses, {"logits": _logits(chunks)})
