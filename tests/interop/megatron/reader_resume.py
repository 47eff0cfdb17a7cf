"""A transformers Llama under FSDP2 that goes on with a run of Megatron's. It is what torchrun's ranks import."""

import fsdp_jobs
import shapes
import small_nets
import torch
import torch.distributed as dist
import trainer_jobs
import transformers
from trainer_jobs import BATCH, SAVED_STEP, STEPS, WARM_UP

# Large enough for the headers to be a small part of what a rank reads.
FLAGS = "--hidden-size 320 --ffn-hidden-size 1024 --kv-channels 64 --init-method-std 0.02 --lr 0.001"


def config():
    sizes = shapes.SIZES | {"hidden_size": 320, "intermediate_size": 1024, "head_dim": 64}
    return transformers.AutoConfig.for_model("llama", **sizes)


def start():
    model = fsdp_jobs.shard(transformers.AutoModelForCausalLM.from_config(config()))
    return model, small_nets.adamw(model, lr=0.5)


def train_on(model, optimizer):
    """Megatron's schedule and clipping are written out, and all else comes from the checkpoint."""
    rows, losses = torch.stack([row["input_ids"] for row in trainer_jobs.rows()]), {}
    for step in range(SAVED_STEP, STEPS):
        tokens = rows[step * BATCH :][:BATCH].chunk(dist.get_world_size())[dist.get_rank()]
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] = 0.001 * min((step + 1) / WARM_UP, (STEPS - step - 1) / (STEPS - WARM_UP))
        dist.all_reduce(loss := loss.detach())
        losses[step + 1] = float(loss) / dist.get_world_size()
    return losses
